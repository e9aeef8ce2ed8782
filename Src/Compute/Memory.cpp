module;

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "Common/Format.h"
#include "Compute/OverCap.h"

module Keel.Compute;

namespace keel {
namespace {

std::size_t& liveBytes(MemoryUse& use, MemoryKind kind) {
    return *std::array{&use.deviceBytes, &use.pinnedBytes, &use.hostBytes, &use.managedBytes}[static_cast<int>(kind)];
}

const char* adjectiveFor(MemoryKind kind) {
    return std::array{"", "pinned host ", "host ", "managed "}[static_cast<int>(kind)];
}

}  // namespace

std::string formatBytes(std::size_t bytes) {
    if (bytes < 1024) return formatted("{} B", bytes);
    constexpr std::array units{"KiB", "MiB", "GiB", "TiB"};
    double size = static_cast<double>(bytes) / 1024;
    std::size_t unit = 0;
    for (; size >= 1024 && unit + 1 < units.size(); ++unit) size /= 1024;
    return formatted("{:.{}f} {}", size, size < 10 ? 2 : 1, units[unit]);
}

OutOfMemory::OutOfMemory(DeviceId device, MemoryKind kind, std::size_t wantedBytes, std::size_t freeBytes,
                         std::string_view limit)
    : OutOfMemory(formatted("out of {}memory on {}: wanted {} ({} bytes), and {} ({} bytes) is free{}{}",
                            adjectiveFor(kind), toString(device), formatBytes(wantedBytes), wantedBytes,
                            formatBytes(freeBytes), freeBytes, limit.empty() ? "" : " ", limit),
                  wantedBytes, freeBytes) {}

OutOfMemory::OutOfMemory(const std::string& message, std::size_t wantedBytes, std::size_t freeBytes)
    : std::runtime_error(message), wantedBytes_(wantedBytes), freeBytes_(freeBytes) {}

void detail::MemoryCap::take(DeviceId device, MemoryKind kind, std::size_t bytes) {
    std::size_t used = used_;
    while (bytes <= bytes_ - used) {
        if (used_.compare_exchange_weak(used, used + bytes)) return;
    }
    const std::string limit =
        formatted("under a cap of {} bytes, which needs to be at least {} bytes", bytes_, used + bytes);
    const bool isOnGpu = device.type == DeviceType::Cuda && (kind == MemoryKind::Device || kind == MemoryKind::Managed);
    throwOverCap(OutOfMemory{device, kind, bytes, bytes_ - used, limit}, {isOnGpu});
}

void detail::Allocator::setCaps(DeviceId device, const detail::MemoryCaps& caps) {
    const std::scoped_lock lock{mutex_};
    if (caps_.device || caps_.host) throw std::logic_error("the context's memory is already capped");
    const std::size_t onDevice = use_.deviceBytes + use_.managedBytes;
    if (caps.device) caps.device->take(device, MemoryKind::Device, onDevice);
    try {
        if (caps.host) caps.host->take(device, MemoryKind::Host, use_.pinnedBytes + use_.hostBytes);
    } catch (const OutOfMemory&) {
        if (caps.device) caps.device->used_ -= onDevice;
        throw;
    }
    cappedDevice_ = device;
    caps_ = caps;
}

detail::MemoryCap* detail::Allocator::capOn(MemoryKind kind) const noexcept {
    return (kind == MemoryKind::Device || kind == MemoryKind::Managed ? caps_.device : caps_.host).get();
}

std::size_t detail::Allocator::roomUnderCap(MemoryKind kind) const noexcept {
    const detail::MemoryCap* const cap = capOn(kind);
    return cap != nullptr ? cap->freeBytes() : SIZE_MAX;
}

MemoryUse detail::Allocator::getUse() const {
    const std::scoped_lock lock{mutex_};
    return use_;
}

Buffer::Buffer(std::shared_ptr<detail::Allocator> allocator, MemoryKind kind, std::size_t bytes)
    : allocator_(std::move(allocator)), bytes_(bytes), kind_(kind) {
    if (bytes == 0) return;
    detail::MemoryCap* const cap = allocator_->capOn(kind);
    if (cap != nullptr) cap->take(allocator_->cappedDevice_, kind, bytes);
    try {
        data_ = static_cast<std::byte*>(allocator_->acquire(kind, bytes));
    } catch (...) {
        if (cap != nullptr) cap->used_ -= bytes;
        throw;
    }
    const std::scoped_lock lock{allocator_->mutex_};
    MemoryUse& use = allocator_->use_;
    liveBytes(use, kind) += bytes;
    use.peakDeviceBytes = std::max(use.peakDeviceBytes, use.deviceBytes);
    ++use.allocations;
}

Buffer::Buffer(Buffer&& other) noexcept {
    swap(other);
}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
    Buffer{std::move(other)}.swap(*this);
    return *this;
}

Buffer::~Buffer() {
    if (data_ == nullptr) return;
    allocator_->release(kind_, data_, bytes_);
    if (detail::MemoryCap* const cap = allocator_->capOn(kind_)) cap->used_ -= bytes_;
    const std::scoped_lock lock{allocator_->mutex_};
    liveBytes(allocator_->use_, kind_) -= bytes_;
}

void Buffer::swap(Buffer& other) noexcept {
    std::swap(allocator_, other.allocator_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    std::swap(kind_, other.kind_);
}

}  // namespace keel
