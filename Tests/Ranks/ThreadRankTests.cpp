// Ranks that are threads of this process.

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "Support/Checks.h"

import Keel.Test.Collectives;

using namespace keel;
using namespace keel::test;
using namespace std::chrono_literals;

namespace {

std::unique_ptr<IExecutionContext> cpuRanks(int count, const GroupOptions& options = {}) {
    return makeGroup(std::vector(count, DeviceId::cpu()), options);
}

int indexOf(const IExecutionContext& context) {
    return context.getSpec().rank.index;
}

std::string faultsOn(IExecutionContext& first, const std::function<std::string(IExecutionContext&)>& work) {
    std::vector<std::string> faults(first.getSpec().rank.count, "it did not run");
    forEachRank(first, [&](IExecutionContext& context) { faults[indexOf(context)] = work(context); });
    std::string all;
    for (const std::string& each : faults) all += each;
    return all;
}

void sum(IExecutionContext& context, std::int64_t width = 8) {
    Network{context, planOfSum(context.getSpec(), width)}.run();
}

/// Sets variables for its life.
class Environment {
public:
    explicit Environment(std::vector<std::pair<const char*, const char*>> variables)
        : variables_(std::move(variables)) {
        for (const auto& [name, value] : variables_) setenv(name, value, 1);
    }
    ~Environment() {
        for (const auto& variable : variables_) unsetenv(variable.first);
    }

private:
    std::vector<std::pair<const char*, const char*>> variables_;
};

std::optional<Rank> rankWith(std::vector<std::pair<const char*, const char*>> variables) {
    const Environment environment{std::move(variables)};
    return launchedRank();
}

}  // namespace

TEST_CASE("Collectives between threads match float64", "[ranks]") {
    const int ranks = GENERATE(2, 3, 4);
    const auto first = cpuRanks(ranks, {.cpuThreads = ranks == 2 ? 2 : 1});
    for (const CollectiveCase shape : {CollectiveCase{DType::F32, 1},
                                       {DType::F32, 20'011, Placement::Guarded},
                                       {DType::BF16, 1024},
                                       {DType::BF16, 37, Placement::Guarded},
                                       {DType::F16, 333}}) {
        CAPTURE(ranks, toString(shape.type), shape.width);
        CHECK(faultsOn(*first, [&](IExecutionContext& context) { return faultsOfCollectives(context, shape); }) == "");
    }
    CHECK(faultsOn(*first, faultsOfMessages) == "");
}

TEST_CASE("Collectives between the GPUs of one process match float64, and end if a rank fails", "[ranks][nccl]") {
    const bool hasTwo = listDevices().devices.size() > 2;
    if (!hasTwo && std::getenv("NCCL_MULTI_RANK_GPU_ENABLE") == nullptr) SKIP("this needs two GPUs");
    const auto first = joinRanks(hasTwo ? "cuda:0,cuda:1" : "cuda:0,cuda:0", {.timeout = 15s});
    for (const CollectiveCase shape :
         {CollectiveCase{DType::BF16, 1024}, {DType::F32, 20'011, Placement::Guarded, false}}) {
        CHECK(faultsOn(*first, [&](IExecutionContext& context) { return faultsOfCollectives(context, shape); }) == "");
    }
    CHECK(faultsOn(*first, faultsOfMessages) == "");

    const auto failOnSecond = [](IExecutionContext& context) {
        Network network{context, planOfSum(context.getSpec())};
        communicatorOf(context).exchange({});
        if (indexOf(context) == 0) network.run();
        communicatorOf(context).exchange({});
        if (indexOf(context) == 1) communicatorOf(context).abort("a bad file");
        network.read<float>("y");
    };
    CHECK_REFUSED(forEachRank(*first, failOnSecond), RankFailed, "rank 1 failed: a bad file");
}

TEST_CASE("A collective's gradient is that of all ranks' losses", "[ranks]") {
    // Rank r's loss is (r + 1) times the dot product of its result with 1, 2, 3 and so on.
    using Operation = Value (*)(const Value&, std::string_view);
    const auto gradientsOf = [](Operation operation) {
        std::array<std::vector<float>, 2> found;
        forEachRank(*cpuRanks(2), [&](IExecutionContext& context) {
            Graph graph{context.getSpec()};
            const Value x = graph.input("x", DType::F32, {2});
            graph.requireGradient(x);
            const Value y = operation(x, "y");
            graph.output("dx", gradients(y, {x}, {.upstream = graph.input("dy", DType::F32, y.shape())})[0]);
            Network network{context, Plan{graph}};
            std::vector<float> upstream;
            for (int i = 1; i <= y.shape()[0]; ++i) upstream.push_back(static_cast<float>(i * (indexOf(context) + 1)));
            network.write("dy", upstream);
            network.run();
            found[indexOf(context)] = network.read<float>("dx");
        });
        return found;
    };
    using Both = std::array<std::vector<float>, 2>;
    CHECK(gradientsOf(allReduce) == Both{{{3, 6}, {3, 6}}});
    CHECK(gradientsOf(allGather) == Both{{{3, 6}, {9, 12}}});
    CHECK(gradientsOf(reduceScatter) == Both{{{1, 2}, {1, 2}}});
    CHECK(gradientsOf([](const Value& x, std::string_view name) { return broadcastFrom(1, x, name); }) ==
          Both{{{0, 0}, {3, 6}}});
}

TEST_CASE("Collectives are planned with no group, and refuse what they cannot do", "[ranks]") {
    DeviceSpec target = DeviceSpec::named("h100");
    Graph alone{target};
    const Value same = alone.input("x", DType::F32, {3});
    CHECK_REFUSED(alone.output("y", PendingCollective::allReduce(allGather(same, "a"), "b").finish()),
                  std::invalid_argument, "can already be read as 'x'");
    CHECK(ncclShare(target) == 0);

    target.rank = {1, 2};
    CHECK(ncclShare(target) > 0);
    Graph graph{target};
    const Value x = graph.input("x", DType::F32, {3, 1024});
    CHECK_REFUSED(reduceScatter(x, "odd"), std::invalid_argument, "node 'odd': the first axis of [3, 1024] does not");
    CHECK_REFUSED(allReduce(graph.input("i", DType::I32, {2}), "sum"), std::invalid_argument, "not int32");
    CHECK_REFUSED(allGather(graph.input("s", DType::F32, {}), "all"), std::invalid_argument, "a scalar");
    CHECK_REFUSED(broadcastFrom(2, x, "b"), std::invalid_argument, "no rank 2 among 2");

    Graph gathering{target};
    const Value part = gathering.input("x", DType::F32, {1024});
    gathering.output("y", allGather(add(part, part, "twice"), "all"));
    CHECK(Plan{gathering}.footprint().activations == 3 * 4096);  // The sum is made in its place in the result.

    const auto context = makeContext(DeviceId::cpu());
    DeviceSpec other = context->getSpec();
    other.rank = {1, 2};
    CHECK_REFUSED(Network(*context, planOfSum(other)).run(), std::invalid_argument, "rank");
    CHECK_REFUSED(communicatorOf(*context), std::invalid_argument, "no rank of a group");
}

TEST_CASE("A list of devices makes a group", "[ranks]") {
    const auto three = joinRanks("cpu,cpu,cpu", {.cpuThreads = 2});
    CHECK(three->getSpec().rank == Rank{0, 3});
    CHECK(communicatorOf(*three).ownedRanks()[1]->getSpec().rank == Rank{2, 3});
    CHECK(three->getSpec().multiprocessors == 2);
    CHECK(measuredNcclBytes(*three) == 0);
    std::atomic<int> calls = 0;
    forEachRank(*three,
                [&](IExecutionContext& context) { forEachRank(context, [&](IExecutionContext&) { ++calls; }); });
    CHECK(calls == 3);
    CHECK(joinRanks("cpu")->getSpec().rank.isAlone());

    CHECK_REFUSED(joinRanks("cpu,"), std::invalid_argument, "unknown device ''");
    CHECK_REFUSED(joinRanks("cpu,cuda:1"), std::invalid_argument, "all GPUs or all CPUs");
    CHECK_REFUSED(joinRanks("cuda,cuda:0"), std::invalid_argument, "cuda:0 is listed twice");
    CHECK_REFUSED(joinRanks("cpu,cpu", {.timeout = 0ms}), std::invalid_argument, "timeout");
    CHECK_REFUSED(cpuRanks(257), std::invalid_argument, "1 to 256 ranks");
    int notOne = 0;
    CHECK_REFUSED(joinMpi(*three, &notOne), std::logic_error, "already one rank");
    CHECK_REFUSED(joinMpi(*joinRanks("cpu"), &notOne), std::invalid_argument, "no shared MPI library");
    CHECK_REFUSED(joinNccl(*joinRanks("cpu"), &notOne), std::invalid_argument, "NCCL joins GPUs");
}

TEST_CASE("A launcher's variables give a process its rank", "[ranks]") {
    CHECK(rankWith({{"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "4"}}) == Rank{1, 4});
    CHECK(rankWith({{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}}) == Rank{0, 2});
    CHECK(rankWith({{"SLURM_PROCID", "2"}, {"SLURM_STEP_NUM_TASKS", "3"}, {"PMIX_RANK", "2"}}) == Rank{2, 3});
    CHECK(!rankWith({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}));  // A batch script.
    CHECK(!rankWith({{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}, {"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}}));
    CHECK_REFUSED(rankWith({{"PMI_RANK", "2"}, {"PMI_SIZE", "2"}}), std::invalid_argument, "PMI_RANK=2 and PMI_SIZE=2");
    CHECK_REFUSED(rankWith({{"PMI_RANK", ""}, {"PMI_SIZE", "2x"}}), std::invalid_argument, "no rank of a job");
}

TEST_CASE("A rank that fails ends the others, and is named", "[ranks]") {
    const auto first = cpuRanks(3);
    const auto withRank2 = [&](const std::function<void(IExecutionContext&)>& instead) {
        forEachRank(*first,
                    [&](IExecutionContext& context) { indexOf(context) == 2 ? instead(context) : sum(context); });
    };
    SECTION("It throws") {
        CHECK_REFUSED(withRank2([](auto&) { throw std::runtime_error{"a bad file"}; }), RankFailed,
                      "rank 2 failed: a bad file");
    }
    SECTION("It runs out of memory") {
        CHECK_REFUSED(withRank2([](auto& context) { context.allocate(std::size_t{1} << 50); }), OutOfMemory,
                      "rank 2 failed: ");
    }
    SECTION("It runs another collective") {
        CHECK_REFUSED(withRank2([](auto& context) { sum(context, 4096); }), RankFailed,
                      "rank 2 failed: it ran another");
    }
    SECTION("It has other options") {
        const auto differ = [](IExecutionContext& context) {
            communicatorOf(context).agree("the options", indexOf(context) == 2 ? "a 1\nb 3\nc 1" : "a 1\nb 2\nc 1");
        };
        CHECK_REFUSED(forEachRank(*first, differ), std::invalid_argument,
                      "agree on the options, but rank 2 has 'b 3' where rank 0 has 'b 2'");
    }
    CHECK_THROWS_AS(first->synchronize(), RankFailed);
    CHECK_THROWS_AS(forEachRank(*first, [](IExecutionContext& context) { sum(context); }), RankFailed);
}

TEST_CASE("A rank that stalls is named when the timeout is up", "[ranks]") {
    const auto brief = cpuRanks(2, {.timeout = 500ms});
    const auto start = std::chrono::steady_clock::now();
    try {
        sum(*brief);
        FAIL("the sum needs a rank that did not come");
    } catch (const RankFailed& error) {
        CHECK(error.rank() == 1);
        CHECK(error.what() == std::string{"rank 1 has kept the others waiting for 0.5 s"});
    }
    CHECK(std::chrono::steady_clock::now() - start >= 500ms);
    CHECK(std::chrono::steady_clock::now() - start < 5s);
    CHECK_THROWS_AS(sum(*communicatorOf(*brief).ownedRanks()[0]), RankFailed);  // It comes too late.
}

TEST_CASE("An idle first rank is no failure, but one that fails wakes its followers", "[ranks]") {
    const auto first = cpuRanks(2, {.timeout = 500ms});
    std::atomic<std::size_t> heard = 0;
    const auto work = [&](IExecutionContext& context) {
        while (indexOf(context) == 1) heard += communicatorOf(context).awaitAnnouncement().size();
        std::this_thread::sleep_for(700ms);
        communicatorOf(context).announce(std::vector<std::byte>(5));
        for (; heard == 0; std::this_thread::sleep_for(1ms)) context.synchronize();
        throw std::invalid_argument{"enough"};
    };
    CHECK_THROWS_WITH(forEachRank(*first, work), "enough");
    CHECK(heard == 5);
}

TEST_CASE("Ranks that fail at any moment never touch each other's freed memory", "[ranks]") {
    for (int moment = 0; moment < 12; ++moment) {
        const auto first = cpuRanks(3);
        const std::jthread aborter{[&] {
            std::this_thread::sleep_for(moment * 300us);
            communicatorOf(*first).abort("stop");
        }};
        const auto sumForEver = [](IExecutionContext& context) {
            for (Network network{context, planOfSum(context.getSpec(), 50'000)};;) network.run();
        };
        CHECK_REFUSED(forEachRank(*first, sumForEver), RankFailed, "rank 0 failed: stop");
    }
}
