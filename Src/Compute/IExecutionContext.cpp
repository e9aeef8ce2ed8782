module;

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"

module Keel.Compute;

namespace keel {
namespace {

// Pieces of this size already fill the bus, and pinning is slow.
constexpr std::size_t largestUploadPiece = std::size_t{8} << 20;
// Lets many small uploads queue up before one has to wait.
constexpr std::size_t smallestPinnedHalf = std::size_t{64} << 10;

}  // namespace

IExecutionContext::IExecutionContext(DeviceId device, DeviceSpec spec, std::shared_ptr<detail::Allocator> allocator)
    : device_(device), spec_(std::move(spec)), allocator_(std::move(allocator)), scratch_(std::make_shared<Buffer>()) {
    runsAhead = device.type != DeviceType::Cpu;
}

IExecutionContext::~IExecutionContext() = default;

void IExecutionContext::synchronize() {
    requireNotCapturing("waiting", "end the capture first");
    waitForQueue();
    if (scratchPool_) scratchPool_->settle(*this, false);
    if (membership_) membership_->requireWholeGroup();
}

void IExecutionContext::join(Rank rank, std::unique_ptr<detail::Membership> membership) {
    if (membership_) throw std::logic_error{"this context is already one rank of a group"};
    spec_.rank = rank;
    membership_ = std::move(membership);
}

void IExecutionContext::enqueue(const char* /*range*/, const std::function<void()>& work) {
    work();
}

void IExecutionContext::requireNotCapturing(std::string_view what, std::string_view instead) const {
    if (isCapturing()) throw std::logic_error(formatted("{} cannot be part of a capture: {}", what, instead));
}

std::vector<double> IExecutionContext::timeSteps(std::size_t steps,
                                                 const std::function<void(std::size_t)>& enqueueStep) {
    std::vector<double> seconds(steps);
    synchronize();
    for (std::size_t step = 0; step < steps; ++step) {
        const auto start = std::chrono::steady_clock::now();
        enqueueStep(step);
        synchronize();
        seconds[step] = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    return seconds;
}

Buffer IExecutionContext::allocate(std::size_t bytes, MemoryKind kind) {
    return {allocator_, kind, bytes};
}

MemoryUse IExecutionContext::getMemoryUse() const {
    return allocator_->getUse();
}

void IExecutionContext::capMemory(const detail::MemoryCaps& caps) {
    allocator_->setCaps(device_, caps);
}

void IExecutionContext::reserveScratch(std::size_t bytes) {
    if (bytes != scratch_->size()) {
        if (scratch_.use_count() > 1) {
            throw std::logic_error(
                formatted("cannot reserve {} bytes of scratch: a live network uses the {} "
                          "reserved now. Reserve for all of a context's networks first",
                          bytes, scratch_->size()));
        }
        scratchReserved_ = false;
        replace(*scratch_, bytes, MemoryKind::Device);
    }
    scratchReserved_ = true;
}

void* IExecutionContext::getDeviceScratchBuffer(std::size_t bytes) {
    if (bytes > scratch_->size()) {
        if (scratchReserved_ || scratch_.use_count() > 1) {
            throw std::logic_error(
                formatted("{} bytes of scratch were requested, but {} are reserved", bytes, scratch_->size()));
        }
        replace(*scratch_, bytes, MemoryKind::Device);
    }
    return scratch_->data();
}

std::shared_ptr<const Buffer> IExecutionContext::holdScratch(std::size_t bytes) {
    if (scratchReserved_ || scratch_.use_count() > 1) {
        getDeviceScratchBuffer(bytes);
    } else if (bytes != scratch_->size()) {
        // This reservation ends with its last holder, so that a later, larger network still fits.
        replace(*scratch_, bytes, MemoryKind::Device);
    }
    return scratch_;
}

const std::shared_ptr<ScratchPool>& IExecutionContext::getScratchPool() {
    if (!scratchPool_) scratchPool_ = std::make_shared<ScratchPool>(*this);
    return scratchPool_;
}

void IExecutionContext::setScratchPool(std::shared_ptr<ScratchPool> pool) {
    if (pool && pool->getDeviceId() != device_) {
        throw std::invalid_argument(
            formatted("a scratch pool for {} cannot serve {}", toString(pool->getDeviceId()), toString(device_)));
    }
    if (liveScratchpads_ > 0) throw std::logic_error("the scratch pool cannot change while a scratchpad is live");
    synchronize();
    if (scratchPool_) scratchPool_->settle(*this, true);
    scratchPool_ = std::move(pool);
}

void* IExecutionContext::getPinnedStagingBuffer(std::size_t bytes) {
    if (bytes > pinned_.size()) {
        replace(pinned_, bytes, MemoryKind::Pinned);
    } else if (halfUsed_ > 0) {
        synchronize();
    }
    halfUsed_ = 0;
    pinnedLent_ = true;
    return pinned_.data();
}

void* IExecutionContext::getLoadStagingBuffer(std::size_t bytes) {
    if (bytes > getLoadStagingLimitBytes()) {
        throw std::invalid_argument(formatted("{} bytes of load staging were requested, past the limit of {}", bytes,
                                              getLoadStagingLimitBytes()));
    }
    if (bytes > loadStaging_.size()) replace(loadStaging_, bytes, MemoryKind::Device);
    return loadStaging_.data();
}

void IExecutionContext::releaseLoadStaging() noexcept {
    if (loadStaging_.size() == 0) return;
    synchronizeQuietly();
    loadStaging_ = {};
}

void IExecutionContext::upload(void* to, std::span<const std::byte> from) {
    upload(to, from.size(), [from](std::size_t offset, std::span<std::byte> piece) {
        std::memcpy(piece.data(), from.data() + offset, piece.size());
    });
}

void IExecutionContext::upload(void* to, std::size_t bytes, const UploadSource& source) {
    auto* const destination = static_cast<std::byte*>(to);
    if (bytes == 0) return;
    if (device_.type == DeviceType::Cpu) return source(0, {destination, bytes});

    requireNotCapturing("an upload", "write the data before each replay, or bind the input to your own memory");
    if (pinned_.size() < 2 * smallestPinnedHalf) getPinnedStagingBuffer(detail::pinnedStagingFor(spec_, bytes));
    for (std::size_t offset = 0; offset < bytes;) {
        const std::span<std::byte> piece = claimPinned(bytes - offset);
        source(offset, piece);
        copy(destination + offset, piece.data(), piece.size());
        offset += piece.size();
    }
}

void IExecutionContext::download(std::span<std::byte> to, const void* from) {
    requireNotCapturing("a download", "end the capture first");
    copy(to.data(), from, to.size());
    synchronize();
}

detail::ContextInternals& detail::internalsOf(IExecutionContext& context) noexcept {
    return context;
}

std::size_t detail::pinnedStagingFor(const DeviceSpec& target, std::size_t uploadBytes) noexcept {
    if (target.type == DeviceType::Cpu) return 0;
    return 2 * std::clamp(roundUp(uploadBytes, bufferAlignment), smallestPinnedHalf, largestUploadPiece);
}

void IExecutionContext::setActivationObserver(ActivationObserver observer) {
    observer_ = std::move(observer);
}

void IExecutionContext::releaseBuffers() noexcept {
    synchronizeQuietly();
    membership_.reset();
    if (scratchPool_) scratchPool_->settle(*this, true);
    scratchPool_.reset();
    halfDrained_ = {};
    pinned_ = {};
    loadStaging_ = {};
    scratch_.reset();
}

void IExecutionContext::requireFloating(const TensorView& tensor) {
    if (!isFloating(tensor.type)) {
        throw std::invalid_argument(formatted("a random fill needs a floating type, not {}", toString(tensor.type)));
    }
}

void IExecutionContext::replace(Buffer& buffer, std::size_t bytes, MemoryKind kind) {
    if (buffer.size() > 0) synchronize();
    buffer = {};
    buffer = allocate(bytes, kind);
}

std::span<std::byte> IExecutionContext::claimPinned(std::size_t bytes) {
    if (std::exchange(pinnedLent_, false)) synchronize();

    const std::size_t halfBytes = pinned_.size() / 2;
    bytes = std::min(bytes, halfBytes);
    if (halfUsed_ + bytes > halfBytes) {
        if (!halfDrained_[half_]) halfDrained_[half_] = makeFence();
        halfDrained_[half_]->place();
        if (halfDrained_[1 - half_]) halfDrained_[1 - half_]->wait();
        half_ = 1 - half_;
        halfUsed_ = 0;
    }
    const std::span piece{pinned_.data() + half_ * halfBytes + halfUsed_, bytes};
    halfUsed_ += roundUp(bytes, bufferAlignment);
    return piece;
}

void IExecutionContext::synchronizeQuietly() noexcept {
    try {
        synchronize();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a failed queue has stopped, which is enough.
    }
}

}  // namespace keel
