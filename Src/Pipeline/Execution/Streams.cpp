#include "Pipeline/Execution/Streams.h"

#include <cstddef>
#include <cstring>
#include <stdexcept>

#include "Common/Format.h"

#if KEEL_HAS_CUDA
#include "Devices/Cuda/Runtime.h"
#endif

namespace keel::pipeline {

#if KEEL_HAS_CUDA

struct StreamMark::Event {
    Owned<cudaEvent_t, cudaEventDestroy> handle;
};

namespace {

/// After a failure that leaves the stream's work without a mark.
void drain(CUstream_st* stream) noexcept {
    if (cudaStreamSynchronize(stream) != cudaSuccess) cudaGetLastError();
}

/// Returns false if CUDA rejects the ranges.
bool copyOnStream(void* to, const void* from, std::size_t bytes, CUstream_st* stream) {
    const cudaError_t status = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
    if (status != cudaErrorInvalidValue) checkCuda(status, "copying a batch");
    if (status != cudaSuccess) cudaGetLastError();
    return status == cudaSuccess;
}

}  // namespace

StreamMark::StreamMark(CUstream_st* stream) try : event_(std::make_shared<Event>()) {
    int device = 0;
    cudaEvent_t event = nullptr;
    checkCuda(cudaGetDevice(&device), "asking for the current GPU");
    checkCuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    event_->handle = {event, {device}};
    checkCuda(cudaEventRecord(event, stream), "recording an event");
} catch (...) {
    drain(stream);
    throw;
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

#else

namespace {

[[noreturn]] void failWithoutCuda() {
    throw std::runtime_error("this build of Keel has no CUDA");
}

bool copyOnStream(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, CUstream_st* /*stream*/) {
    failWithoutCuda();
}

void drain(CUstream_st* /*stream*/) noexcept {}

}  // namespace

StreamMark::StreamMark(CUstream_st* /*stream*/) {
    failWithoutCuda();
}
void StreamMark::wait() const {
    failWithoutCuda();
}
bool StreamMark::isPassed() const {
    failWithoutCuda();
}
void StreamMark::holdUp(CUstream_st* /*stream*/) const {
    failWithoutCuda();
}

std::shared_ptr<void> selectGpu(std::optional<int> gpu) {
    if (gpu) failWithoutCuda();
    return nullptr;
}

CUstream_st* streamOfThisThread() {
    failWithoutCuda();
}

#endif

void waitQuietly(std::span<const StreamMark> marks) noexcept {
    try {
        for (const StreamMark& mark : marks) mark.wait();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a lost device touches nothing any more.
    }
}

void copyBatch(const TensorListView& to, const TensorListView& from, std::optional<CUstream_st*> stream) try {
    const auto copy = [&](std::size_t sample, std::size_t bytes) {
        if (bytes == 0 || to[sample].data == nullptr) return true;
        if (stream) return copyOnStream(to[sample].data, from[sample].data, bytes, *stream);
        std::memcpy(to[sample].data, from[sample].data, bytes);
        return true;
    };
    // Samples can be neighbours and yet lie in separate allocations, which one copy may not span.
    const bool isOneRange = from.size() > 0 && to.isContiguous() && from.isContiguous() && to[0].data != nullptr;
    if (isOneRange && copy(0, from.bytes())) return;
    for (std::size_t sample = 0; sample < from.size(); ++sample) {
        if (copy(sample, from[sample].bytes())) continue;
        throw std::invalid_argument(formatted(
            "sample {} cannot be copied: its {} bytes do not lie within one allocation", sample, from[sample].bytes()));
    }
} catch (...) {
    if (stream) drain(*stream);
    throw;
}

}  // namespace keel::pipeline
