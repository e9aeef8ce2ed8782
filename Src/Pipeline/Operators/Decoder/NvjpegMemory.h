#pragma once

#include <nvjpeg.h>

#include <algorithm>
#include <bit>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "Devices/Cuda/Runtime.h"
#include "Pipeline/OperatorType.h"

namespace keel::pipeline {

/// Serves nvJPEG's allocations from an operator's lasting memory. Thread-safe. The hardware's own buffers are the
/// driver's, and do not pass through here.
class NvjpegMemory {
public:
    explicit NvjpegMemory(LastingAllocator allocator) : allocator_(std::move(allocator)) {}

    nvjpegDevAllocatorV2_t device{allocate<MemoryKind::Device>, release, this};
    nvjpegPinnedAllocatorV2_t pinned{allocate<MemoryKind::Pinned>, release, this};

    /// Throws, once, what an allocation could not throw through nvJPEG.
    void rethrowFailure() {
        const std::scoped_lock lock{mutex_};
        if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    }

private:
    /// nvJPEG frees and allocates many small blocks whenever a batch's size changes, so these are kept.
    static constexpr std::size_t largestKept = 1 << 20;

    struct Block {
        MemoryKind kind;
        std::size_t bytes;
        std::shared_ptr<void> memory;
        bool isInUse = true;
    };

    template <MemoryKind Kind>
    static int allocate(void* self, void** address, std::size_t bytes, cudaStream_t) noexcept {
        NvjpegMemory& memory = *static_cast<NvjpegMemory*>(self);
        const std::scoped_lock lock{memory.mutex_};
        *address = nullptr;
        try {
            *address =
                memory.take(Kind, bytes <= largestKept ? std::bit_ceil(std::max(bytes, bufferAlignment)) : bytes);
            return cudaSuccess;
        } catch (...) {
            memory.failure_ = std::current_exception();
            return cudaErrorMemoryAllocation;
        }
    }

    static int release(void* self, void* address, std::size_t, cudaStream_t stream) noexcept {
        // nvJPEG frees in stream order.
        if (cudaStreamSynchronize(stream) != cudaSuccess) cudaGetLastError();
        NvjpegMemory& memory = *static_cast<NvjpegMemory*>(self);
        const std::scoped_lock lock{memory.mutex_};
        for (Block& block : memory.blocks_) block.isInUse &= block.memory.get() != address;
        std::erase_if(memory.blocks_, [](const Block& block) { return !block.isInUse && block.bytes > largestKept; });
        return cudaSuccess;
    }

    void* take(MemoryKind kind, std::size_t bytes) {
        for (Block& block : blocks_) {
            if (block.kind == kind && block.bytes == bytes && !std::exchange(block.isInUse, true)) {
                return block.memory.get();
            }
        }
        blocks_.push_back({kind, bytes, allocator_(kind, bytes)});
        return blocks_.back().memory.get();
    }

    LastingAllocator allocator_;
    std::mutex mutex_;
    std::vector<Block> blocks_;
    std::exception_ptr failure_;
};

}  // namespace keel::pipeline
