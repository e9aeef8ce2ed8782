#include "Ranks/Nccl/SideStream.h"

#include <algorithm>

namespace keel {

SideStream::SideStream(int device) {
    // A collective's few blocks must not queue behind a large grid, while its peers spin.
    int highest = 0;
    checkCuda(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "creating a stream");
    cudaStream_t stream = nullptr;
    checkCuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "creating a stream");
    stream_ = {stream, {device}};

    const auto makeEvent = [device] {
        cudaEvent_t event = nullptr;
        checkCuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
        return Event{event, {device}};
    };
    forked_ = makeEvent();
    for (Mark& mark : marks_) mark.passed = makeEvent();
}

cudaStream_t SideStream::fork(cudaStream_t main) {
    checkCuda(cudaEventRecord(forked_.get(), main), "recording an event");
    checkCuda(cudaStreamWaitEvent(stream_.get(), forked_.get()), "forking a stream");
    return stream_.get();
}

void SideStream::mark(const void* result) {
    Mark& mark = marks_[made_++ % marks_.size()];
    mark.result = result;
    ++unjoined_;
    checkCuda(cudaEventRecord(mark.passed.get(), stream_.get()), "recording an event");
}

void SideStream::join(cudaStream_t main, const void* result) {
    std::size_t age = 0;
    while (age + 1 < std::min(made_, marks_.size()) && markBeforeLatest(age).result != result) ++age;
    if (age >= unjoined_) return;  // It came before one that has been joined.
    checkCuda(cudaStreamWaitEvent(main, markBeforeLatest(age).passed.get()), "joining a stream");
    unjoined_ = age;
}

void SideStream::drain(cudaStream_t main) {
    if (unjoined_ > 0) join(main, markBeforeLatest(0).result);
}

}  // namespace keel
