/// The buffers of one operator's output.
module;

#include <atomic>
#include <cstddef>

#include "Pipeline/BatchOperator.h"

module Keel.Pipeline:Storage;

import Keel.Compute;
import :Pipeline;

namespace keel::pipeline {

/// Sizes and counts the buffers that hold one value's batches. Thread-safe.
class Storage {
public:
    /// Under a cap, every byte of slack could be what another buffer lacks.
    Storage(IExecutionContext& context, MemoryKind kind, bool isCapped) noexcept
        : context_(context), kind_(kind), isCapped_(isCapped) {}

    /// Returns a view of this shape in the buffer. If that must grow, nothing may still be using it.
    TensorListView fit(Buffer& buffer, OutputDescription description);
    /// The same in memory that is not this storage's to count.
    TensorListView place(void* data, OutputDescription description);
    /// Stops counting a buffer, and leaves an empty one in its place.
    Buffer take(Buffer& buffer) noexcept;
    void free(Buffer& buffer) noexcept { take(buffer); }
    bool isCapped() const noexcept { return isCapped_; }
    OperatorMemory::Output use() const noexcept { return {largestBatch_, largestSample_, held_}; }

private:
    IExecutionContext& context_;
    MemoryKind kind_;
    bool isCapped_;
    std::atomic<std::size_t> largestBatch_{0};
    std::atomic<std::size_t> largestSample_{0};
    std::atomic<std::size_t> usualSize_{0};
    std::atomic<std::size_t> held_{0};
};

std::size_t bytesOf(const OutputDescription& description) noexcept;
void raiseTo(std::atomic<std::size_t>& mark, std::size_t value) noexcept;

}  // namespace keel::pipeline
