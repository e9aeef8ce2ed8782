#include "Devices/Cuda/Capture.h"

#include <exception>
#include <utility>

namespace keel {
namespace {

// A graph runs on the multiprocessors of the context that it was captured in, whichever stream replays it. So a
// caller's own green context takes the capture, or there is none.
//
// Otherwise Keel's does. When another thread synchronizes the device, CUDA cancels the captures on its streams, and
// driver 580 crashes if one is just beginning. That does not reach the streams of a green context.
OwnedStream makeCaptureStream(int device, cudaStream_t replaying, GreenLease* lease) {
    if (CUgreenCtx callers = greenContextOf(replaying)) return makeGreenStream(device, callers);
    OwnedStream stream = lease != nullptr ? makeGreenStream(device, lease->get()) : nullptr;
    return stream ? std::move(stream) : makeStream(device);
}

}  // namespace

OwnedGraph capture(int device, cudaStream_t replaying, GreenLease* lease,
                   const std::function<void(cudaStream_t)>& work) {
    const OwnedStream stream = makeCaptureStream(device, replaying, lease);
    if (!stream) return nullptr;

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
