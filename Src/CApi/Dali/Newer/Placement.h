/// All that tensor lists ask of CUDA. In a build without it, whatever needs a GPU throws.
#pragma once

#include <dali/dali.h>

#include <cstddef>
#include <memory>
#include <optional>

namespace keel::capi {

using Stream = std::optional<cudaStream_t>;

inline Stream streamAt(const cudaStream_t* stream) noexcept {
    return stream != nullptr ? Stream{*stream} : std::nullopt;
}

inline bool isOnGpu(const daliBufferPlacement_t& placement) noexcept {
    return placement.device_type == DALI_STORAGE_GPU;
}

/// Gives ordinary host memory DALI's number for no device.
daliBufferPlacement_t checked(daliBufferPlacement_t placement);
std::shared_ptr<void> allocateIn(const daliBufferPlacement_t& placement, std::size_t bytes);
/// On the GPU of memory that is on one, or pinned.
std::shared_ptr<CUevent_st> makeEvent(const daliBufferPlacement_t& placement);

/// Makes a stream wait, or without one the host.
void waitFor(cudaEvent_t event, Stream waiter);
void waitFor(cudaStream_t stream, int device, Stream waiter);
/// Between any two kinds of memory.
void enqueueCopy(void* to, const void* from, std::size_t bytes, cudaStream_t stream);

}  // namespace keel::capi
