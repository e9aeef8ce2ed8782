module;

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>

#include "Compute/MemoryKind.h"

export module Keel.Compute:ScratchPool;

import :IExecutionContext;
import :Memory;

export namespace keel {

struct PoolUse {
    std::size_t heldBytes = 0;    ///< All that the pool has allocated.
    std::size_t peakBytes = 0;    ///< The most that it has held.
    std::size_t lentBytes = 0;    ///< In live scratchpads.
    std::size_t allocations = 0;  ///< Blocks allocated, including those since freed.
};

/// A caching allocator of the blocks for dynamic scratchpads. Thread-safe, so contexts on one device can share it.
///
/// A released block goes to another scratchpad only once the work enqueued before its release has finished. Device
/// memory that stays on one context needs no such wait, because that context's queue keeps the order.
class ScratchPool {
public:
    /// Blocks count towards the memory use of this context, which the pool may outlive.
    explicit ScratchPool(const IExecutionContext& context);
    ScratchPool(const ScratchPool&) = delete;
    ScratchPool& operator=(const ScratchPool&) = delete;
    ~ScratchPool();

    DeviceId getDeviceId() const noexcept;
    PoolUse getUse(MemoryKind kind) const;

    /// Adds blocks now, so that scratchpads of up to that size need not allocate later.
    void preallocate(MemoryKind kind, std::size_t blockBytes, std::size_t blocks = 1);
    /// Frees the blocks that are known to be idle. After their contexts have synchronized, that is all that are not
    /// lent.
    void trim();
    /// From now on the pool never grows past this size. A request that does not fit waits for released blocks, and
    /// throws OutOfMemory if those are not enough.
    void setCap(MemoryKind kind, std::size_t bytes);

private:
    friend class DynamicScratchpad;
    friend class IExecutionContext;

    struct Block {
        Buffer buffer;
        std::uint64_t fence = 0;  ///< It is idle once this many of its context's fences have been passed.
    };
    /// Blocks move between lists by splicing, which cannot fail.
    using Blocks = std::list<Block>;
    using BlocksByKind = std::array<Blocks, memoryKinds>;

    /// Appends a block of at least `needed` bytes. One that has to be allocated gets `wanted` if there is room.
    void lend(IExecutionContext& context, MemoryKind kind, std::size_t needed, std::size_t wanted, Blocks& to);
    void takeBack(IExecutionContext& context, BlocksByKind& blocks) noexcept;
    /// The context's queue is empty. If it is leaving, it is forgotten too.
    void settle(const IExecutionContext& context, bool leaving) noexcept;

    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace keel
