#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string_view>

#include "CApi/Dali/Newer/Placement.h"

// This imports, so it comes last.
#include "CApi/Dali/Newer/Results.h"

namespace keel::capi {
namespace {

constexpr int noDevice = -99999;

bool needsGpu(const daliBufferPlacement_t& placement) {
    return isOnGpu(placement) || placement.pinned != 0;
}

#if KEEL_HAS_CUDA

void check(cudaError_t status, std::string_view action) {
    if (status == cudaSuccess) return;
    cudaGetLastError();
    throw DaliError{status == cudaErrorMemoryAllocation ? DALI_ERROR_OUT_OF_MEMORY : DALI_ERROR_CUDA_ERROR,
                    formatted("{}: {}", action, cudaGetErrorString(status))};
}

/// A negative device is the current one.
template <class Call>
void callOn(int device, std::string_view action, const Call& call) {
    const int callers = currentGpu();
    if (device >= 0) check(cudaSetDevice(device), action);
    const cudaError_t status = call();
    cudaSetDevice(callers);
    check(status, action);
}

std::shared_ptr<void> allocateWithCuda(const daliBufferPlacement_t& placement, std::size_t bytes) {
    void* data = nullptr;
    callOn(placement.device_id, formatted("allocating {}", formatBytes(bytes)),
           [&] { return isOnGpu(placement) ? cudaMalloc(&data, bytes) : cudaMallocHost(&data, bytes); });
    // Both wait for the GPU, so no enqueued work outlives the memory.
    return {data, isOnGpu(placement) ? cudaFree : cudaFreeHost};
}

std::shared_ptr<CUevent_st> makeEventOn(int device) {
    cudaEvent_t event = nullptr;
    callOn(device, "making an event", [&] { return cudaEventCreateWithFlags(&event, cudaEventDisableTiming); });
    return {event, cudaEventDestroy};
}

}  // namespace

void waitFor(cudaEvent_t event, Stream waiter) {
    check(waiter ? cudaStreamWaitEvent(*waiter, event) : cudaEventSynchronize(event), "waiting for an event");
}

void waitFor(cudaStream_t stream, int device, Stream waiter) {
    if (waiter == stream) return;
    if (!waiter) return check(cudaStreamSynchronize(stream), "waiting for a stream");
    const std::shared_ptr<CUevent_st> event = makeEventOn(device);
    check(cudaEventRecord(event.get(), stream), "recording an event");
    waitFor(event.get(), waiter);
}

void enqueueCopy(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying");
}

#else

[[noreturn]] void lackCuda() {
    throw DaliError{DALI_ERROR_CUDA_ERROR, "this needs a GPU, but this build of Keel has no CUDA"};
}

std::shared_ptr<void> allocateWithCuda(const daliBufferPlacement_t& /*placement*/, std::size_t /*bytes*/) {
    lackCuda();
}

std::shared_ptr<CUevent_st> makeEventOn(int /*device*/) {
    lackCuda();
}

}  // namespace

void waitFor(cudaEvent_t /*event*/, Stream /*waiter*/) {
    lackCuda();
}

void waitFor(cudaStream_t /*stream*/, int /*device*/, Stream /*waiter*/) {
    lackCuda();
}

void enqueueCopy(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, cudaStream_t /*stream*/) {
    lackCuda();
}

#endif

daliBufferPlacement_t checked(daliBufferPlacement_t placement) {
    if (!isOnGpu(placement) && placement.device_type != DALI_STORAGE_CPU) {
        throw std::invalid_argument(formatted("{} is not a kind of storage", +placement.device_type));
    }
    if (!needsGpu(placement)) placement.device_id = noDevice;
    return placement;
}

std::shared_ptr<void> allocateIn(const daliBufferPlacement_t& placement, std::size_t bytes) {
    if (needsGpu(placement)) return allocateWithCuda(placement, bytes);
    return std::make_unique_for_overwrite<std::byte[]>(bytes);
}

std::shared_ptr<CUevent_st> makeEvent(const daliBufferPlacement_t& placement) {
    if (!needsGpu(placement)) throw std::logic_error("only memory that is on a GPU or pinned can have an event");
    return makeEventOn(placement.device_id);
}

}  // namespace keel::capi
