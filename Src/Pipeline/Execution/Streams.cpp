#include "Pipeline/Execution/Streams.h"

#include <cstddef>
#include <cstring>
#include <stdexcept>

#if KEEL_HAS_CUDA
#include "Devices/Cuda/Runtime.h"
#endif

namespace keel::pipeline {

#if KEEL_HAS_CUDA

struct StreamMark::Event {
    Owned<cudaEvent_t, cudaEventDestroy> handle;
};

StreamMark::StreamMark(CUstream_st* stream) : event_(std::make_shared<Event>()) {
    int device = 0;
    cudaEvent_t event = nullptr;
    checkCuda(cudaGetDevice(&device), "asking for the current GPU");
    checkCuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    event_->handle = {event, {device}};
    checkCuda(cudaEventRecord(event, stream), "recording an event");
}

void StreamMark::wait() const {
    if (cudaIsUnloading()) return;
    const DeviceScope scope{event_->handle.get_deleter().device};
    checkCuda(cudaEventSynchronize(event_->handle.get()), "waiting for an event");
}

bool StreamMark::isPassed() const {
    const DeviceScope scope{event_->handle.get_deleter().device};
    const cudaError_t status = cudaEventQuery(event_->handle.get());
    if (status != cudaErrorNotReady) checkCuda(status, "asking after an event");
    return status == cudaSuccess;
}

void StreamMark::holdUp(CUstream_st* stream) const {
    checkCuda(cudaStreamWaitEvent(stream, event_->handle.get()), "ordering one stream after another");
}

std::shared_ptr<void> selectGpu(std::optional<int> gpu) {
    return gpu ? std::make_shared<DeviceScope>(*gpu) : nullptr;
}

CUstream_st* streamOfThisThread() {
    return cudaStreamPerThread;
}

namespace {

void copyOnStream(void* to, const void* from, std::size_t bytes, CUstream_st* stream) {
    checkCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying a batch");
}

}  // namespace

#else

namespace {

[[noreturn]] void refuseGpu() {
    throw std::runtime_error("this build of Keel has no CUDA");
}

void copyOnStream(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, CUstream_st* /*stream*/) {
    refuseGpu();
}

}  // namespace

StreamMark::StreamMark(CUstream_st* /*stream*/) {
    refuseGpu();
}
void StreamMark::wait() const {
    refuseGpu();
}
bool StreamMark::isPassed() const {
    refuseGpu();
}
void StreamMark::holdUp(CUstream_st* /*stream*/) const {
    refuseGpu();
}

std::shared_ptr<void> selectGpu(std::optional<int> gpu) {
    if (gpu) refuseGpu();
    return nullptr;
}

CUstream_st* streamOfThisThread() {
    refuseGpu();
}

#endif

void waitQuietly(std::span<const StreamMark> marks) noexcept {
    try {
        for (const StreamMark& mark : marks) mark.wait();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a lost device touches nothing any more.
    }
}

void copyBatch(const TensorListView& to, const TensorListView& from, std::optional<CUstream_st*> stream) {
    const auto copy = [&](std::size_t sample, std::size_t bytes) {
        if (bytes == 0 || to[sample].data == nullptr) return;
        if (stream) return copyOnStream(to[sample].data, from[sample].data, bytes, *stream);
        std::memcpy(to[sample].data, from[sample].data, bytes);
    };
    if (from.size() > 0 && to.isContiguous() && from.isContiguous() && to[0].data != nullptr)
        return copy(0, from.bytes());
    for (std::size_t sample = 0; sample < from.size(); ++sample) copy(sample, from[sample].bytes());
}

}  // namespace keel::pipeline
