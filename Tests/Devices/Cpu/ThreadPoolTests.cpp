#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "Compute/ThreadPool.h"
#include "Support/Checks.h"

import Keel.Compute;
import Keel.Cpu;

using namespace keel;
using namespace std::chrono_literals;

namespace {

/// Runs body(thread) on every thread at once. Returns false if some thread never came.
template <class Body>
bool runOnEveryThread(ThreadPool& threads, const Body& body) {
    const auto deadline = std::chrono::steady_clock::now() + 30s;
    std::atomic<int> arrived{0};
    threads.forEach(threads.size(), [&](std::int64_t, int thread) {
        ++arrived;
        while (arrived < threads.size() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
        body(thread);
    });
    return std::chrono::steady_clock::now() < deadline;
}

}  // namespace

TEST_CASE("A thread pool runs each task once, region after region", "[cpu]") {
    CpuExecutionContext context{DeviceId::cpu(), GENERATE(1, 2, 9)};
    std::array<int, 40> runs{};
    std::array<int, 40> expected{};
    for (int region = 0; region < 20000 && runs == expected; ++region) {
        const int tasks = region % 41;
        context.getThreads().forEach(tasks, [&](std::int64_t task, int) { ++runs[task]; });
        for (int task = 0; task < tasks; ++task) ++expected[task];
    }
    CHECK(runs == expected);
}

TEST_CASE("A thread pool's ranges cover a count once and begin on the grain", "[cpu]") {
    CpuExecutionContext context{DeviceId::cpu(), 3};
    const std::int64_t count = GENERATE(0, 1, 16, 17, 1000);
    std::vector<int> visits(count);
    std::atomic<bool> aligned{true};
    context.getThreads().forRanges(count, 16, [&](std::int64_t begin, std::int64_t end) {
        if (begin % 16 != 0) aligned = false;
        for (std::int64_t i = begin; i < end; ++i) ++visits[i];
    });
    CHECK(aligned);
    CHECK(visits == std::vector<int>(count, 1));
}

TEST_CASE("A thread pool's ranges reach past 32 bits", "[cpu]") {
    CpuExecutionContext context{DeviceId::cpu(), 3};
    constexpr std::int64_t count = (std::int64_t{1} << 40) + 5;
    std::atomic<std::int64_t> covered{0};
    context.getThreads().forRanges(count, 1, [&](std::int64_t begin, std::int64_t end) { covered += end - begin; });
    CHECK(covered == count);
}

TEST_CASE("Each thread has a whole workspace of its own", "[cpu]") {
    using Whole = std::array<std::uint8_t, ThreadPool::workspaceBytesPerThread>;
    CpuExecutionContext context{DeviceId::cpu(), 4};
    ThreadPool& threads = context.getThreads();
    std::array<const Whole*, 4> filled{};
    REQUIRE(runOnEveryThread(threads, [&](int thread) {
        auto& workspace = threads.workspace<Whole>(thread);
        workspace.fill(thread + 1);
        filled[thread] = &workspace;
    }));
    for (int thread = 0; thread < 4; ++thread) {
        REQUIRE(filled[thread] != nullptr);
        CHECK(std::ranges::all_of(*filled[thread], [&](int byte) { return byte == thread + 1; }));
    }
}

TEST_CASE("Idle threads sleep, and wake for the next region", "[cpu]") {
    CpuExecutionContext context{DeviceId::cpu(), 4};
    REQUIRE(runOnEveryThread(context.getThreads(), [](int) {}));

    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(300ms);
    CHECK(std::clock() - before < CLOCKS_PER_SEC / 20);

    CHECK(runOnEveryThread(context.getThreads(), [](int) {}));
}

TEST_CASE("A region waits for its slowest task", "[cpu]") {
    CpuExecutionContext context{DeviceId::cpu(), 2};
    bool finished = false;
    REQUIRE(runOnEveryThread(context.getThreads(), [&](int thread) {
        if (thread == 0) return;
        std::this_thread::sleep_for(50ms);
        finished = true;
    }));
    CHECK(finished);
}

TEST_CASE("A region throws what its lowest failed task threw, once no task is running", "[cpu][pipeline]") {
    CpuExecutionContext context{DeviceId::cpu(), GENERATE(1, 4)};
    ThreadPool& threads = context.getThreads();
    std::atomic<int> running{0};
    const auto failFromThree = [&](std::int64_t task, int) {
        ++running;
        if (task == 3) std::this_thread::sleep_for(20ms);  // So that later tasks fail before it.
        --running;
        if (task >= 3) throw std::out_of_range("task " + std::to_string(task) + ".");
    };
    CHECK_REFUSED(threads.forEach(40, failFromThree), std::out_of_range, "task 3.");
    CHECK(running == 0);
    CHECK_THROWS_AS(runOnEveryThread(threads, [](int thread) { throw thread; }), int);
    CHECK(runOnEveryThread(threads, [](int) {}));
}
