/// The memory that the branches of a stage's conditionals share.
module;

#include <cstddef>
#include <vector>

module Keel.Pipeline:BranchMemory;

import Keel.Compute;

namespace keel::pipeline {

/// A branch may get any share of a batch, so buffers of their own would each creep towards the size of a whole one.
/// Here a value has a part of one block, from its maker to its last reader. A stage's work runs in order, so the next
/// value may have that part as soon as the reader is enqueued.
class BranchMemory {
public:
    BranchMemory(IExecutionContext& context, MemoryKind kind, bool isCapped) noexcept
        : context_(context), kind_(kind), isCapped_(isCapped) {}

    MemoryKind kind() const noexcept { return kind_; }

    /// Takes back all parts, and grows the block if the last batch did not fit.
    void beginBatch();
    /// The block cannot move during a batch, so a value that does not fit gets a buffer for that long.
    std::byte* lend(std::size_t value, std::size_t bytes);
    void takeBack(std::size_t value);
    /// Nothing may still be using it.
    void free() noexcept;

private:
    struct Part {
        std::size_t value;
        std::size_t begin;
        std::size_t end;
        Buffer overflow;
    };

    IExecutionContext& context_;
    MemoryKind kind_;
    bool isCapped_;
    Buffer block_;
    std::size_t neededBytes_ = 0;
    std::vector<Part> parts_;  ///< In the order of their places.
};

}  // namespace keel::pipeline
