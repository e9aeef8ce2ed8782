module;

#include <array>
#include <cstddef>
#include <memory>
#include <memory_resource>
#include <span>

#include "Compute/Scratchpad.h"

export module Keel.Compute:Scratchpads;

import :IExecutionContext;
import :Memory;
import :ScratchPool;

export namespace keel {

/// A scratchpad that grows from its context's pool, without ever moving what it has handed out. Its end never waits.
/// Keep it a short-lived local: nothing is released before that.
///
/// Host memory is released at once, so the stream must not use it. The other kinds are released in stream order.
class DynamicScratchpad final : public Scratchpad {
public:
    /// Throws std::logic_error during a capture, whose replays would use memory that has long been released.
    explicit DynamicScratchpad(IExecutionContext& context);
    ~DynamicScratchpad();

private:
    void* allocateBytes(MemoryKind kind, std::size_t bytes, std::size_t alignment) override;
    void send(void* to, const void* staged, std::size_t bytes) override;

    IExecutionContext& context_;
    ScratchPool& pool_;
    ScratchPool::BlocksByKind blocks_;
    std::array<std::span<std::byte>, memoryKinds> unused_;
};

/// A scratchpad in device memory that is already reserved, for kernels in a planned network or under capture. It never
/// allocates on the device: running out is a std::logic_error, and so is asking for pinned or managed memory.
///
/// What toGpu sends becomes part of the enqueued work itself, so a replay sends the same bytes again.
class ReservedScratchpad final : public Scratchpad {
public:
    /// In the whole of the context's scratch.
    explicit ReservedScratchpad(IExecutionContext& context);
    /// In other device memory, such as a node's scratch slot.
    ReservedScratchpad(IExecutionContext& context, std::span<std::byte> memory);

    /// Alignment included. After a trial run, it is the size to reserve.
    std::size_t usedBytes() const noexcept { return capacity_ - unused_.size(); }

private:
    void* allocateBytes(MemoryKind kind, std::size_t bytes, std::size_t alignment) override;
    void send(void* to, const void* staged, std::size_t bytes) override;

    IExecutionContext& context_;
    std::shared_ptr<const Buffer> heldScratch_;
    std::span<std::byte> unused_;
    std::size_t capacity_;
    std::pmr::monotonic_buffer_resource host_;
};

}  // namespace keel
