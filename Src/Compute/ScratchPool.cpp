// Placing a fence costs more than all the rest of a release, so one fence covers a run of releases. A fence is placed
// only by the thread that is using its context; any thread may ask whether it has been passed.

module;

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <limits>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include "Compute/MemoryKind.h"

module Keel.Compute;

namespace keel {
namespace {

// A fence follows at the latest after this many releases, or once they hold this many bytes.
constexpr int releasesPerFence = 16;
constexpr std::size_t bytesPerFence = std::size_t{4} << 20;
constexpr std::size_t uncapped = std::numeric_limits<std::size_t>::max();

constexpr std::size_t indexOf(MemoryKind kind) {
    return static_cast<std::size_t>(kind);
}

}  // namespace

struct ScratchPool::State {
    /// The blocks that one context has released, oldest first, and its fences.
    struct Lane {
        const IExecutionContext* context = nullptr;
        BlocksByKind released;
        std::list<std::shared_ptr<Fence>> placed;
        std::list<std::shared_ptr<Fence>> spare;
        std::uint64_t passed = 0;
        int unfencedReleases = 0;
        std::size_t unfencedBytes = 0;

        std::uint64_t nextFence() const { return passed + placed.size() + 1; }

        void placeFence(IExecutionContext& owner) {
            if (unfencedReleases == 0 || owner.isCapturing()) return;
            if (spare.empty()) poll();  // A lane whose blocks are always reused at once is polled nowhere else.
            if (spare.empty()) spare.push_back(owner.makeFence());
            spare.front()->place();
            placed.splice(placed.end(), spare, spare.begin());
            unfencedReleases = 0;
            unfencedBytes = 0;
        }

        void poll() {
            for (; !placed.empty() && placed.front()->isPassed(); ++passed)
                spare.splice(spare.end(), placed, placed.begin());
        }

        void passAll() noexcept {
            passed = nextFence();
            spare.splice(spare.end(), placed);
            unfencedReleases = 0;
            unfencedBytes = 0;
        }
    };

    Lane& laneOf(const IExecutionContext& context) {
        const auto found = std::ranges::find(lanes, &context, &Lane::context);
        return found != lanes.end() ? *found : lanes.emplace_back(&context);
    }

    bool reuse(Lane& own, MemoryKind kind, std::size_t bytes, Blocks& to) {
        const auto takeFrom = [&](Lane& lane) {
            Blocks& blocks = lane.released[indexOf(kind)];
            const bool keepsOrder = kind == MemoryKind::Device && &lane == &own;
            for (auto block = blocks.begin(); block != blocks.end() && (keepsOrder || block->fence <= lane.passed);
                 ++block) {
                if (block->buffer.size() < bytes) continue;
                to.splice(to.end(), blocks, block);
                return true;
            }
            return false;
        };
        return takeFrom(own) || std::ranges::any_of(lanes, takeFrom);
    }

    std::size_t roomUnderOwnCap(MemoryKind kind) const {
        return caps[indexOf(kind)] - std::min(caps[indexOf(kind)], uses[indexOf(kind)].heldBytes);
    }
    std::size_t roomFor(MemoryKind kind) const {
        return std::min(roomUnderOwnCap(kind), allocator->roomUnderCap(kind));
    }

    void grow(MemoryKind kind, std::size_t bytes, Blocks& to) {
        if (bytes > roomUnderOwnCap(kind))
            throw OutOfMemory(device, kind, bytes, roomUnderOwnCap(kind), "under the scratch pool's cap");
        to.push_back({Buffer{allocator, kind, bytes}});
        PoolUse& use = uses[indexOf(kind)];
        use.peakBytes = std::max(use.peakBytes, use.heldBytes += bytes);
        ++use.allocations;
    }

    void freeIdle(MemoryKind kind) {
        for (Lane& lane : lanes) {
            Blocks& blocks = lane.released[indexOf(kind)];
            for (; !blocks.empty() && blocks.front().fence <= lane.passed; blocks.pop_front()) {
                uses[indexOf(kind)].heldBytes -= blocks.front().buffer.size();
            }
        }
    }

    /// A fence that some released block of this kind is waiting for.
    std::shared_ptr<Fence> awaitedFence(MemoryKind kind) const {
        for (const Lane& lane : lanes) {
            if (!lane.released[indexOf(kind)].empty() && !lane.placed.empty()) return lane.placed.front();
        }
        return nullptr;
    }

    /// The first lane has no context, and holds the blocks that wait for nothing.
    Blocks& idle(MemoryKind kind) { return lanes.front().released[indexOf(kind)]; }

    DeviceId device;
    std::shared_ptr<detail::Allocator> allocator;
    std::mutex mutex;
    std::list<Lane> lanes = std::list<Lane>(1);
    std::array<PoolUse, memoryKinds> uses{};
    std::array<std::size_t, memoryKinds> caps{uncapped, uncapped, uncapped, uncapped};
    bool isCapped = false;
};

ScratchPool::ScratchPool(const IExecutionContext& context)
    : state_(new State{context.getDeviceId(), context.allocator_}) {}

ScratchPool::~ScratchPool() = default;

DeviceId ScratchPool::getDeviceId() const noexcept {
    return state_->device;
}

PoolUse ScratchPool::getUse(MemoryKind kind) const {
    const std::scoped_lock lock{state_->mutex};
    return state_->uses[indexOf(kind)];
}

void ScratchPool::preallocate(MemoryKind kind, std::size_t blockBytes, std::size_t blocks) {
    const std::scoped_lock lock{state_->mutex};
    for (std::size_t i = 0; i < blocks && blockBytes > 0; ++i) state_->grow(kind, blockBytes, state_->idle(kind));
}

void ScratchPool::trim() {
    const std::scoped_lock lock{state_->mutex};
    for (State::Lane& lane : state_->lanes) lane.poll();
    for (std::size_t kind = 0; kind < memoryKinds; ++kind) state_->freeIdle(static_cast<MemoryKind>(kind));
}

void ScratchPool::setCap(MemoryKind kind, std::size_t bytes) {
    const std::scoped_lock lock{state_->mutex};
    state_->caps[indexOf(kind)] = bytes;
    state_->isCapped = true;
    if (state_->uses[indexOf(kind)].heldBytes > bytes) state_->freeIdle(kind);
}

void ScratchPool::lend(IExecutionContext& context, MemoryKind kind, std::size_t needed, std::size_t wanted,
                       Blocks& to) {
    State& pool = *state_;
    std::unique_lock lock{pool.mutex};
    State::Lane& own = pool.laneOf(context);
    while (!pool.reuse(own, kind, needed, to)) {
        for (State::Lane& lane : pool.lanes) lane.poll();
        if (pool.reuse(own, kind, needed, to)) break;
        own.placeFence(context);

        if (pool.roomFor(kind) < needed) pool.freeIdle(kind);  // They are all too small.
        const std::shared_ptr<Fence> awaited = pool.roomFor(kind) < needed ? pool.awaitedFence(kind) : nullptr;
        if (!awaited) {
            pool.grow(kind, std::max(needed, std::min(wanted, pool.roomFor(kind))), to);
            break;
        }
        lock.unlock();  // Releases on other threads must not wait with us.
        awaited->wait();
        lock.lock();
    }
    pool.uses[indexOf(kind)].lentBytes += to.back().buffer.size();
}

void ScratchPool::takeBack(IExecutionContext& context, BlocksByKind& blocks) noexcept {
    State& pool = *state_;
    const std::scoped_lock lock{pool.mutex};
    State::Lane& lane = pool.laneOf(context);
    for (std::size_t kind = 0; kind < memoryKinds; ++kind) {
        const bool hostOnly = kind == indexOf(MemoryKind::Host);
        for (Block& block : blocks[kind]) {
            pool.uses[kind].lentBytes -= block.buffer.size();
            block.fence = hostOnly ? 0 : lane.nextFence();
            lane.unfencedBytes += hostOnly ? 0 : block.buffer.size();
        }
        lane.released[kind].splice(lane.released[kind].end(), blocks[kind]);
    }
    // Under a cap another context may have to wait for these blocks, and it cannot place the fence itself.
    if (++lane.unfencedReleases < releasesPerFence && lane.unfencedBytes < bytesPerFence && !pool.isCapped) return;
    try {
        lane.placeFence(context);
    } catch (const std::exception&) {  // The blocks stay held until a later fence, or until the context synchronizes.
    }
}

void ScratchPool::settle(const IExecutionContext& context, bool leaving) noexcept {
    State& pool = *state_;
    const std::scoped_lock lock{pool.mutex};
    const auto lane = std::ranges::find(pool.lanes, &context, &State::Lane::context);
    if (lane == pool.lanes.end()) return;
    lane->passAll();
    if (!leaving) return;
    for (std::size_t kind = 0; kind < memoryKinds; ++kind) {
        for (Block& block : lane->released[kind]) block.fence = 0;
        Blocks& idle = pool.idle(static_cast<MemoryKind>(kind));
        idle.splice(idle.end(), lane->released[kind]);
    }
    pool.lanes.erase(lane);
}

}  // namespace keel
