#pragma once

#include <memory>
#include <optional>
#include <span>

#include "Compute/TensorListView.h"

struct CUstream_st;

// All that the executor asks of CUDA. In a build without it, whatever needs a stream throws std::runtime_error.
namespace keel::pipeline {

/// A CUDA event, recorded on a stream when the mark is made. Copies refer to the same event. Thread-safe.
class StreamMark {
public:
    /// The stream's device must be current. If no mark can be made it waits for the stream before it throws, since
    /// nothing else would keep the memory that the stream uses from being reused.
    explicit StreamMark(CUstream_st* stream);

    void wait() const;
    bool isPassed() const;
    /// Makes the work that is enqueued on a stream from now on wait for the mark (cudaStreamWaitEvent).
    void holdUp(CUstream_st* stream) const;

private:
    struct Event;
    std::shared_ptr<Event> event_;
};

/// For destructors, which must not free what a stream still uses and cannot report its failure.
void waitQuietly(std::span<const StreamMark> marks) noexcept;

/// Makes a GPU current while it lasts, if it is given one.
std::shared_ptr<void> selectGpu(std::optional<int> gpu);

/// For callers who name no stream. It follows their work on the default stream, and waits for no other.
CUstream_st* streamOfThisThread();

/// Copies a batch to another of its shape, skipping samples whose address is null. With a stream either may be on the
/// GPU. Without one, both are on the host. If it throws, no part of the copy is still enqueued.
void copyBatch(const TensorListView& to, const TensorListView& from, std::optional<CUstream_st*> stream);

}  // namespace keel::pipeline
