module;

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>

#include "Compute/MemoryKind.h"

export module Keel.Compute:Memory;

import :Device;

export namespace keel {

/// "1.50 GiB", "12.0 MiB", "300 B".
std::string formatBytes(std::size_t bytes);

/// A failed allocation. The context stays usable.
class OutOfMemory : public std::runtime_error {
public:
    OutOfMemory(DeviceId device, MemoryKind kind, std::size_t wantedBytes, std::size_t freeBytes,
                std::string_view limit = {});
    /// The sizes are zero if the driver or a library ran out, since they do not say what they wanted.
    explicit OutOfMemory(const std::string& message, std::size_t wantedBytes = 0, std::size_t freeBytes = 0);

    std::size_t wantedBytes() const noexcept { return wantedBytes_; }
    std::size_t freeBytes() const noexcept { return freeBytes_; }

private:
    std::size_t wantedBytes_;
    std::size_t freeBytes_;
};

/// What has passed through an allocator, in the bytes that were requested.
struct MemoryUse {
    std::size_t deviceBytes = 0;
    std::size_t peakDeviceBytes = 0;
    std::size_t pinnedBytes = 0;
    std::size_t hostBytes = 0;
    std::size_t managedBytes = 0;
    std::size_t allocations = 0;  ///< Of any kind, including those since freed.
};

class Buffer;
class IExecutionContext;
class ScratchPool;

namespace detail {

/// A hard limit on the bytes that one or more contexts hold. Thread-safe.
class MemoryCap {
public:
    explicit MemoryCap(std::size_t bytes) noexcept : bytes_(bytes) {}

    std::size_t usedBytes() const noexcept { return used_; }
    std::size_t freeBytes() const noexcept { return bytes_ - used_; }

private:
    friend class Allocator;
    friend class keel::Buffer;

    /// Throws OutOfMemory, giving the cap that would have been enough.
    void take(DeviceId device, MemoryKind kind, std::size_t bytes);

    std::size_t bytes_;
    std::atomic<std::size_t> used_{0};
};

/// A null cap is no limit. One cap may serve as both.
struct MemoryCaps {
    std::shared_ptr<MemoryCap> device;  ///< On device and managed memory.
    std::shared_ptr<MemoryCap> host;    ///< On pinned and ordinary memory.
};

/// The one way from Keel to a device's memory. It counts what it hands out. Thread-safe.
class Allocator {
public:
    Allocator() = default;
    Allocator(const Allocator&) = delete;
    Allocator& operator=(const Allocator&) = delete;
    virtual ~Allocator() = default;

    MemoryUse getUse() const;

private:
    friend class keel::Buffer;
    friend class keel::IExecutionContext;
    friend class keel::ScratchPool;

    void setCaps(DeviceId device, const MemoryCaps& caps);
    MemoryCap* capOn(MemoryKind kind) const noexcept;
    std::size_t roomUnderCap(MemoryKind kind) const noexcept;

    /// Returns memory aligned to bufferAlignment, or throws OutOfMemory. Never asked for zero bytes.
    virtual void* acquire(MemoryKind kind, std::size_t bytes) = 0;
    virtual void release(MemoryKind kind, void* data, std::size_t bytes) noexcept = 0;

    mutable std::mutex mutex_;
    MemoryUse use_;
    DeviceId cappedDevice_;
    MemoryCaps caps_;
};

}  // namespace detail

/// Owns one allocation. Freeing is not a fence: finish the work that uses a buffer before destroying it.
class Buffer {
public:
    Buffer() = default;
    /// Zero bytes allocates nothing.
    Buffer(std::shared_ptr<detail::Allocator> allocator, MemoryKind kind, std::size_t bytes);
    Buffer(Buffer&& other) noexcept;
    Buffer& operator=(Buffer&& other) noexcept;
    ~Buffer();

    std::byte* data() const noexcept { return data_; }
    std::size_t size() const noexcept { return bytes_; }

private:
    void swap(Buffer& other) noexcept;

    std::shared_ptr<detail::Allocator> allocator_;
    std::byte* data_ = nullptr;
    std::size_t bytes_ = 0;
    MemoryKind kind_ = MemoryKind::Device;
};

}  // namespace keel
