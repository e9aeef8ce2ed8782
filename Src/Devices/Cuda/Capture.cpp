// When another thread synchronizes the device, CUDA cancels the captures on its streams, and driver 580 crashes if one
// is just beginning. That does not reach the streams of a green context. So Keel captures in one that has the whole
// device. The graph can then be replayed on any stream.

#include "Devices/Cuda/Capture.h"

#include <exception>
#include <map>
#include <mutex>

#include "Devices/Cuda/Driver.h"

namespace keel {
namespace {

constexpr unsigned greenVersion = 12050;

/// A green context shares the memory of its device's primary context, and of no other.
bool primaryIsCurrent(int device) {
    unsigned flags = 0;
    int isActive = 0;
    CUcontext primary = nullptr;
    KEEL_DRIVER(cuDevicePrimaryCtxGetState, 12000)(device, &flags, &isActive);
    if (isActive == 0 || KEEL_DRIVER(cuDevicePrimaryCtxRetain, 12000)(&primary, device) != CUDA_SUCCESS) return false;
    KEEL_DRIVER(cuDevicePrimaryCtxRelease, 12000)(device);
    CUcontext current = nullptr;
    return KEEL_DRIVER(cuCtxGetCurrent, 12000)(&current) == CUDA_SUCCESS && current == primary;
}

/// Over the whole device. Null if there can be none.
CUgreenCtx makeGreenContext(int device) {
    int driver = 0;
    checkCuda(cudaDriverGetVersion(&driver), "finding the driver");
    CUdevResource all{};
    CUdevResourceDesc described = nullptr;
    CUgreenCtx green = nullptr;
    const bool isMade =
        driver >= int{greenVersion} && primaryIsCurrent(device) &&
        KEEL_DRIVER(cuDeviceGetDevResource, greenVersion)(device, &all, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS &&
        KEEL_DRIVER(cuDevResourceGenerateDesc, greenVersion)(&described, &all, 1) == CUDA_SUCCESS &&
        KEEL_DRIVER(cuGreenCtxCreate, greenVersion)(&green, described, device, CU_GREEN_CTX_DEFAULT_STREAM) ==
            CUDA_SUCCESS;
    return isMade ? green : nullptr;
}

/// The driver keeps 4 MiB of each one that is destroyed, so a process has one for each CUDA context, for good.
CUgreenCtx sharedGreenContext(int device) {
    static std::mutex mutex;
    static auto& byContext = *new std::map<unsigned long long, CUgreenCtx>;
    unsigned long long id = 0;  // Unlike a handle, it is never used again for another context.
    KEEL_DRIVER(cuCtxGetId, 12000)(nullptr, &id);
    const std::scoped_lock lock{mutex};
    CUgreenCtx& green = byContext[id];
    if (green == nullptr) green = makeGreenContext(device);
    return green;
}

/// Null if there can be none.
OwnedStream makeGreenStream(int device) {
    CUstream stream = nullptr;
    if (CUgreenCtx green = sharedGreenContext(device)) {
        KEEL_DRIVER(cuGreenCtxStreamCreate, greenVersion)(&stream, green, CU_STREAM_NON_BLOCKING, 0);
    }
    return {stream, {device}};
}

}  // namespace

OwnedGraph capture(int device, const std::function<void(cudaStream_t)>& work) {
    OwnedStream stream = makeGreenStream(device);
    if (!stream) stream = makeStream(device);

    // The thread-local mode leaves other threads free to allocate meanwhile.
    checkCuda(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal), "starting a capture");
    std::exception_ptr failure;
    try {
        work(stream.get());
    } catch (...) {
        failure = std::current_exception();
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream.get(), &captured);
    OwnedGraph graph{captured, {device}};
    if (status == cudaErrorStreamCaptureInvalidated) {
        cudaGetLastError();
        return nullptr;
    }
    checkCuda(status, "ending a capture");
    if (failure) std::rethrow_exception(failure);
    return graph;
}

}  // namespace keel
