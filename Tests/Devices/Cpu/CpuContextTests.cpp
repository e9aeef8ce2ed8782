#include <sched.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdint>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>

import Keel.Compute;
import Keel.Cpu;

using namespace keel;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::MessageMatches;

TEST_CASE("A CPU context refuses another device and a negative thread count", "[cpu]") {
    CHECK_THROWS_MATCHES(CpuExecutionContext{DeviceId::cuda(1)}, std::invalid_argument,
                         MessageMatches(ContainsSubstring("cuda:1")));
    CHECK_THROWS_MATCHES(CpuExecutionContext(DeviceId::cpu(), -2), std::invalid_argument,
                         MessageMatches(ContainsSubstring("-2 threads")));
}

TEST_CASE("A CPU context allocates exactly the workspace that its description gives", "[cpu]") {
    const int threads = GENERATE(0, 1, 5);
    const DeviceSpec spec = CpuExecutionContext::describe(threads);
    CpuExecutionContext context{DeviceId::cpu(), threads};

    CHECK(spec.type == DeviceType::Cpu);
    CHECK(context.getDeviceId() == DeviceId::cpu());
    CHECK(context.getThreads().size() == spec.multiprocessors);
    if (threads > 0) CHECK(spec.multiprocessors == threads);
    CHECK(context.getSpec().workspaceBytes == spec.workspaceBytes);
    CHECK(context.getMemoryUse().deviceBytes == spec.workspaceBytes);
    CHECK(context.getMemoryUse().allocations == 1);
}

TEST_CASE("The default thread count follows the affinity mask", "[cpu]") {
    int threads = 0;
    std::thread{[&] {
        cpu_set_t oneCore{};
        CPU_SET(sched_getcpu(), &oneCore);
        if (sched_setaffinity(0, sizeof oneCore, &oneCore) == 0)
            threads = CpuExecutionContext::describe().multiprocessors;
    }}.join();
    CHECK(threads == 1);
}

TEST_CASE("CPU buffers are aligned, whatever their size", "[cpu]") {
    CpuExecutionContext context;
    const Buffer buffer =
        context.allocate(GENERATE(1, 1000, (3 << 20) + 1), GENERATE(MemoryKind::Device, MemoryKind::Pinned));
    CHECK(reinterpret_cast<std::uintptr_t>(buffer.data()) % bufferAlignment == 0);
}

TEST_CASE("A block that the machine cannot hold is refused, and the context still works", "[cpu]") {
    CpuExecutionContext context;
    const std::size_t held = context.getMemoryUse().deviceBytes;
    for (const std::size_t bytes : {context.getSpec().memoryBytes + 1, std::numeric_limits<std::size_t>::max()}) {
        CHECK_THROWS_MATCHES(context.allocate(bytes), OutOfMemory,
                             MessageMatches(ContainsSubstring(std::to_string(bytes))));
    }
    const Buffer buffer = context.allocate(4 << 20);
    CHECK(context.getMemoryUse().deviceBytes == held + buffer.size());
}

TEST_CASE("CPU work is done when the call returns", "[cpu]") {
    CpuExecutionContext context;
    std::array<std::uint8_t, 6> bytes{};
    context.fillBytes(bytes.data(), 7, 2);
    context.copy(bytes.data() + 3, bytes.data(), 2);
    context.copy(nullptr, nullptr, 0);
    CHECK(bytes == std::array<std::uint8_t, 6>{7, 7, 0, 7, 7, 0});

    const auto fence = context.makeFence();
    REQUIRE(fence);
    fence->place();
    fence->wait();
}

TEST_CASE("A CPU context declines to record, without running the work", "[cpu]") {
    bool ran = false;
    CHECK_FALSE(detail::internalsOf(*std::make_unique<CpuExecutionContext>()).record([&] { ran = true; }));
    CHECK_FALSE(ran);
}
