// Stream order and the pool's accounts, on a context whose queue the test runs by hand.

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

#include "Support/Checks.h"

import Keel.Test.HeldContext;

using namespace keel;
using namespace keel::test;

namespace {

constexpr std::size_t kibibyte = 1024;

void* allocateOnce(IExecutionContext& context, MemoryKind kind, std::size_t bytes = 64 * kibibyte) {
    return DynamicScratchpad{context}.allocate(kind, bytes, 1);
}

}  // namespace

TEST_CASE("Pinned memory is not handed out again while a held queue may read it", "[scratchpad]") {
    HeldContext first;
    HeldContext second;
    second.setScratchPool(first.getScratchPool());
    second.waits = 0;
    const std::vector<char> sent(64 * kibibyte, 42);
    std::vector<char> received(sent.size());
    const void* staged = nullptr;
    const void* onDevice = nullptr;
    {
        DynamicScratchpad scratchpad{first};
        staged = scratchpad.toPinned(sent);
        onDevice = scratchpad.toGpu(sent);
        first.copy(received.data(), onDevice, sent.size());
    }
    for (int round = 0; round < 40; ++round) {
        void* const pinned = allocateOnce(round % 2 == 0 ? first : second, MemoryKind::Pinned, 128 * kibibyte);
        REQUIRE(pinned != staged);
        std::memset(pinned, 0, 128 * kibibyte);
    }
    CHECK(allocateOnce(second, MemoryKind::Device) != onDevice);
    CHECK(allocateOnce(first, MemoryKind::Device) == onDevice);
    CHECK(first.waits + second.waits == 0);

    first.synchronize();
    CHECK(received == sent);
    CHECK(allocateOnce(first, MemoryKind::Pinned) == staged);
}

TEST_CASE("No scratchpad ever disturbs memory that a queue has yet to read", "[scratchpad]") {
    std::mt19937 random{GENERATE(1U, 2U, 3U, 4U)};
    const bool capped = GENERATE(false, true);
    int corrupted = 0;
    int misaligned = 0;
    std::array<std::optional<HeldContext>, 3> contexts;
    std::array<std::optional<DynamicScratchpad>, 6> scratchpads;
    const std::shared_ptr<ScratchPool> pool = contexts[0].emplace().getScratchPool();
    for (auto& context : contexts) context.emplace().setScratchPool(pool);
    constexpr std::array kinds{MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Managed};
    for (const MemoryKind kind : kinds) {
        if (capped) pool->setCap(kind, 2048 * kibibyte);
    }

    for (int step = 0; step < 6000; ++step) {
        const std::size_t slot = random() % scratchpads.size();
        HeldContext& context = *contexts[slot / 2];
        if (const auto action = random() % 100; action < 50) {
            if (!scratchpads[slot]) scratchpads[slot].emplace(context);
            const MemoryKind kind = kinds[random() % kinds.size()];
            const std::size_t bytes = 1 + random() % (std::size_t{1} << random() % 19);
            const std::size_t alignment = std::size_t{1} << random() % 13;
            const auto mark = static_cast<std::uint8_t>(step);
            try {
                auto* const data = static_cast<std::uint8_t*>(scratchpads[slot]->allocate(kind, bytes, alignment));
                misaligned += reinterpret_cast<std::uintptr_t>(data) % alignment != 0 ? 1 : 0;
                // The queue writes device memory, and the host writes the other kinds at once.
                if (kind == MemoryKind::Device) context.fillBytes(data, mark, bytes);
                if (kind != MemoryKind::Device) std::memset(data, mark, bytes);
                context.hold([&corrupted, data, bytes, mark] {
                    corrupted += std::count(data, data + bytes, mark) != static_cast<std::ptrdiff_t>(bytes) ? 1 : 0;
                });
            } catch (const OutOfMemory&) {
                REQUIRE(capped);
            }
        } else if (action < 80) {
            const int waits = context.waits;
            scratchpads[slot].reset();
            REQUIRE(context.waits == waits);
        } else if (action < 97) {
            context.runUpTo(context.finished() + random() % 12);
        } else if (action < 98) {
            pool->trim();
        } else if (action < 99) {
            context.synchronize();
        } else if (!scratchpads[slot] && !scratchpads[slot ^ 1]) {
            contexts[slot / 2].emplace().setScratchPool(pool);
        }
    }
    for (auto& scratchpad : scratchpads) scratchpad.reset();
    for (auto& context : contexts) context->synchronize();
    pool->trim();
    CHECK(corrupted == 0);
    CHECK(misaligned == 0);
    for (const MemoryKind kind : kinds) {
        CHECK(pool->getUse(kind).heldBytes + pool->getUse(kind).lentBytes == 0);
        if (capped) CHECK(pool->getUse(kind).peakBytes <= 2048 * kibibyte);
    }
}

TEST_CASE("A pool settles at a high-water mark", "[scratchpad]") {
    HeldContext context;
    const auto allocationsAfter = [&](int rounds) {
        for (int round = 0; round < rounds; ++round) {
            DynamicScratchpad{context}.toGpu(std::vector<char>(1000 + round % 100 * 10'000));
            context.runUpTo(context.enqueued() - std::min<std::size_t>(context.enqueued(), 3));
        }
        return context.getMemoryUse().allocations;
    };
    const std::size_t settled = allocationsAfter(500);
    CHECK(allocationsAfter(500) == settled);
    CHECK(context.waits == 0);
}

TEST_CASE("A pool can be preallocated, trimmed and capped", "[scratchpad]") {
    HeldContext context;
    ScratchPool& pool = *context.getScratchPool();
    constexpr MemoryKind pinned = MemoryKind::Pinned;
    pool.preallocate(pinned, 1000 * kibibyte);
    pool.setCap(pinned, 1000 * kibibyte);
    {
        DynamicScratchpad scratchpad{context};
        scratchpad.toGpu(std::vector<char>(900 * kibibyte));
        pool.trim();
        CHECK(pool.getUse(pinned).lentBytes == 1000 * kibibyte);
        CHECK_REFUSED(scratchpad.allocatePinned<char>(200 * kibibyte), OutOfMemory, "under the scratch pool's cap");
    }
    pool.trim();
    CHECK(pool.getUse(pinned).heldBytes == 1000 * kibibyte);
    CHECK(context.waits == 0);

    allocateOnce(context, pinned);
    CHECK(context.waits == 1);
    CHECK(pool.getUse(pinned).allocations == 1);
    pool.trim();
    CHECK(context.getMemoryUse().pinnedBytes == 0);
}

TEST_CASE("A scratchpad survives the failure of each allocation in turn", "[scratchpad]") {
    const auto allocator = std::make_shared<FailingAllocator>();
    for (int failing = 0; failing < 3; ++failing) {
        HeldContext context{allocator};
        const auto work = [&] {
            DynamicScratchpad scratchpad{context};
            return scratchpad.toGpu(std::span{scratchpad.toHost(std::array{7}), 1});
        };
        allocator->untilFailure = failing;
        CHECK_THROWS_AS(work(), OutOfMemory);
        const int* const sent = work();
        context.synchronize();
        CHECK(*sent == 7);
    }
    const MemoryUse left = allocator->getUse();
    CHECK(left.deviceBytes + left.pinnedBytes + left.hostBytes == 0);
}

TEST_CASE("What a replay would get wrong is refused during a capture", "[scratchpad]") {
    HeldContext context;
    DynamicScratchpad earlier{context};
    std::array<std::byte, 4> bytes{};
    context.capturing = true;
    CHECK_REFUSED(DynamicScratchpad{context}, std::logic_error, "use a ReservedScratchpad");
    CHECK_THROWS_AS(earlier.toGpu(bytes), std::logic_error);
    CHECK_THROWS_AS(context.upload(bytes.data(), bytes), std::logic_error);
    CHECK_THROWS_AS(context.download(bytes, bytes.data()), std::logic_error);
    CHECK_THROWS_AS(context.synchronize(), std::logic_error);
    CHECK(context.enqueued() == 0);
    context.capturing = false;
}
