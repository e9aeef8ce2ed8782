#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Graph/Packing.h"
#include "Support/Checks.h"

import Keel.Test;
import Keel.Test.HeldContext;

using namespace keel;

namespace {

Graph chain(std::int64_t rows, int layers) {
    Graph graph{DeviceSpec::named("h100")};
    Value x = graph.input("x", DType::F32, {rows, 64});
    for (int layer = 0; layer < layers; ++layer) x = linear(x, "fc" + std::to_string(layer), {.features = 64});
    graph.output("y", x);
    return graph;
}

/// Each node fills its outputs and scratch with numbers of their own, and then looks whether all that it reaches still
/// has its number.
class MarkedGraphs {
public:
    explicit MarkedGraphs(unsigned seed) : random_(seed) {}

    Graph make(const DeviceSpec& target) {
        Graph graph{target};
        std::vector<Marked<Value>> values{{graph.state("state", DType::I32, {70}), 0},
                                          {graph.input("input", DType::I32, someShape()), 0}};
        for (int nodes = 1 + below(40); nodes > 0; --nodes) {
            const int firstMark = marks_ + 1;
            const Operator marker = [&](NodeSetup& node) { return setUp(node, values); };
            for (int mark = firstMark; const Value& value : graph.add("marker", marker)) {
                if (below(8) == 0) graph.output(std::to_string(mark), value);
                values.push_back({value, mark++});
            }
        }
        return graph;
    }

    int checked = 0;
    int overwritten = 0;

private:
    template <class T>
    struct Marked {
        T tensor;
        int mark;
    };

    int below(std::size_t limit) { return static_cast<int>(random_() % limit); }
    TensorShape someShape() { return {1 + below(below(2) == 0 ? 64 : 2000)}; }

    Launch setUp(NodeSetup& node, const std::vector<Marked<Value>>& values) {
        std::vector<Marked<Slot>> slots;
        for (int i = below(3); i >= 0; --i) slots.push_back({node.output(DType::I32, someShape()), ++marks_});
        for (int i = below(3); i > 0; --i) slots.push_back({node.scratch(DType::I32, someShape()), ++marks_});
        const std::size_t written = slots.size();
        for (int i = below(4); i > 0; --i) {
            const auto& [value, mark] = values[below(values.size())];
            slots.push_back({node.read(value), mark});
        }
        return [this, slots, written](const LaunchContext& at) {
            const auto numbersOf = [&](Slot slot) { return std::span{at.as<int>(slot), at.memory(slot).size() / 4}; };
            for (const auto& [slot, mark] : std::span{slots}.first(written)) std::ranges::fill(numbersOf(slot), mark);
            for (const auto& [slot, mark] : slots) {
                ++checked;
                if (std::ranges::count(numbersOf(slot), mark) != std::ssize(numbersOf(slot))) ++overwritten;
            }
        };
    }

    std::mt19937 random_;
    int marks_ = 0;
};

}  // namespace

TEST_CASE("No two live tensors overlap in any plan", "[plan]") {
    CpuExecutionContext context{DeviceId::cpu(), 1};
    for (unsigned seed = 0; seed < 200; ++seed) {
        CAPTURE(seed);
        MarkedGraphs marked{seed};
        const DeviceSpec& target = context.getSpec();
        Network network{context, Plan{std::vector{marked.make(target), marked.make(target), marked.make(target)}}};
        for (const std::size_t graph : {0, 1, 2, 0}) network.run(graph);
        REQUIRE(marked.checked > 3);
        REQUIRE(marked.overwritten == 0);
    }
}

TEST_CASE("Packing never overlaps two live tensors", "[plan]") {
    std::mt19937 random{3};
    for (int round = 0; round < 300; ++round) {
        std::vector<Lifetime> lifetimes(1 + random() % 40);
        for (Lifetime& lifetime : lifetimes) {
            lifetime = {random() % 9 * 256, std::vector<Steps>(1 + random() % 2)};
            for (Steps& steps : lifetime.steps) {
                steps.first = random() % 20;
                steps.last = steps.first + random() % 6;
            }
        }
        const Packing packing = pack(lifetimes);
        bool sound = true;
        for (std::size_t a = 0; a < lifetimes.size(); ++a) {
            const std::size_t end = packing.offsets[a] + lifetimes[a].bytes;
            sound &= end <= packing.bytes && packing.offsets[a] % 256 == 0;
            for (std::size_t b = 0; b < a; ++b) {
                bool together = false;
                for (const Steps& one : lifetimes[a].steps) {
                    for (const Steps& other : lifetimes[b].steps) {
                        together |= one.first <= other.last && other.first <= one.last;
                    }
                }
                sound &= !together || std::max(packing.offsets[a], packing.offsets[b]) >=
                                          std::min(end, packing.offsets[b] + lifetimes[b].bytes);
            }
        }
        REQUIRE(sound);
    }
}

TEST_CASE("A footprint is what the shapes add up to, however deep the chain", "[plan]") {
    constexpr std::size_t tensor = 100 * 64 * 4;
    const Footprint footprint = Plan{chain(100, 30)}.footprint();
    CHECK(footprint.weights == 30 * (64 * 64 + 64) * 4);
    CHECK(footprint.activations == 4 * tensor);  // The input, the output, and two that take turns.
    CHECK(footprint.state + footprint.scratch == 0);
    CHECK(footprint.total() == footprint.weights + 4 * tensor + (32 << 20));
    CHECK(footprint.peak() == footprint.total() + 64 * 64 * 4 + 256);
}

TEST_CASE("The graphs of a plan share weights and activations", "[plan]") {
    CHECK(Plan{{chain(10, 3), chain(100, 3), chain(50, 3)}}.footprint() == Plan{chain(100, 3)}.footprint());
}

TEST_CASE("Footprints on one context share its buffers", "[plan]") {
    const Footprint both = combine({1, 2, 3, 40, 50, 60, 78, 70}, {10, 20, 30, 4, 50, 6, 9, 7});
    CHECK(both == Footprint{11, 22, 33, 40, 50, 60, 80, 70});
}

TEST_CASE("A mistake in a graph is reported by the call that makes it", "[plan]") {
    Graph graph{DeviceSpec::named("a100")};
    const Value x = graph.input("x", DType::BF16, {2, 8});
    const Value narrow = graph.input("narrow", DType::BF16, {2, 7});
    const Value ids = graph.input("ids", DType::I32, {2});
    const Value table = graph.input("table", DType::I32, {1, 1});
    Graph other{graph.target()};
    using Error = std::invalid_argument;

    CHECK_REFUSED(add(x, narrow, "sum"), Error, "node 'sum': the shapes [2, 8] and [2, 7] do not broadcast");
    CHECK_REFUSED(add(x, other.input("x", DType::BF16, {2, 8})), Error, "another graph");
    CHECK_REFUSED(linear(x, "fc", {}), Error, "one feature or more");
    CHECK_REFUSED(linear(ids, "fc", {.features = 3}), Error, "found int32 [2]");
    CHECK_REFUSED(gate(narrow, Activation::Silu), Error, "even width");
    CHECK_REFUSED(logProbability(x, table), Error, "expected the ids to be int32 [2]");
    CHECK_REFUSED(attention(x, "self", {ids, {}, table, 1}, {2, 1, 2}), Error, "a row for each of 2 sequences");
    CHECK_REFUSED(attention(x, "self", {ids, {}, table, 1}, {3, 2, 2}), Error, "a whole number to each key head");
    CHECK_REFUSED(rotate(narrow, ids, 7, {}), Error, "even head size");
    CHECK_REFUSED(graph.state("x", DType::BF16, {2, 8}), Error, "'x' names two different tensors");
    CHECK_REFUSED(graph.output("copy", x), Error, "can already be read as 'x'");
    CHECK_REFUSED(DeviceSpec::named("h1000"), Error, "h100");

    graph.output("y", softmax(x));
    CHECK(Plan{graph}.storedNames().empty());
    other.weight("y", DType::F32, {1});
    CHECK_REFUSED((Plan{{graph, other}}), Error, "'y' names two different tensors");
}

TEST_CASE("A mistake leaves the graph as it was", "[plan]") {
    const DeviceSpec target = GENERATE(DeviceSpec::named("h100"), CpuExecutionContext::describe(1));
    const auto build = [&](bool withMistakes) {
        Graph graph{target};
        const Value ids = graph.input("ids", DType::I32, {20});
        const Value narrow = graph.input("narrow", DType::BF16, {20, 7});
        if (withMistakes) CHECK_THROWS(embedding(ids, "table", {5, 6, DType::BF16, narrow}));
        const Value x = embedding(ids, "table", {5, 8, DType::BF16});
        if (withMistakes) {
            CHECK_THROWS(linear(x, "fc", {.features = 3, .norm = Norm{"norm"}, .residual = narrow}));
            CHECK_THROWS(gatedLinear(x, "gate", "up", {.features = 3, .residual = narrow}));
            CHECK_THROWS(graph.add("own", [&](NodeSetup& node) -> Launch {
                node.update(graph.state("count", DType::I32, {1000}));
                node.refuse("it thinks better of it");
            }));
        }
        graph.output("y", linear(x, "fc", {.features = 4}));
        return Plan{graph};
    };
    CHECK(build(true).storedNames() == std::vector<std::string>{"table.weight", "fc.weight", "fc.bias"});
    CHECK(build(true).footprint() == build(false).footprint());
}

TEST_CASE("A card can be described by its memory", "[plan]") {
    for (const char* name : {"24GiB", "24GB", "24gb", "24 GiB", "24.0GB"}) {
        const DeviceSpec card = DeviceSpec::named(name);
        CHECK(card.name == "24 GiB card");
        CHECK(card.memoryBytes == std::size_t{24} << 30);
        CHECK(card.architecture == 89);
        CHECK(card.workspaceBytes == DeviceSpec::named("rtx4090").workspaceBytes);
    }
    CHECK(DeviceSpec::named("7.5GB").name == "7.5 GiB card");
    CHECK(DeviceSpec::named("7.5GB").memoryBytes == std::size_t{7680} << 20);
    for (const char* name : {"", "24", "GB", "0GB", "-8GB", "nanGB", "infGB", "1e30GB", "99999999999GB", "24GBs"}) {
        CHECK_REFUSED(DeviceSpec::named(name), std::invalid_argument, "such as 24GiB, or one of a10, ");
    }
    CHECK(DeviceSpec::named("b200").architecture == 100);
}

TEST_CASE("A plan binds only to a card with what it relied on", "[plan]") {
    test::HeldContext h100;
    const auto bindFor = [&](const DeviceSpec& target) { Network{h100, Plan{Graph{target}}}; };
    using Error = std::invalid_argument;

    CHECK_REFUSED(bindFor(DeviceSpec::named("b200")), Error,
                  "made for b200 cannot run on cuda:0: they have compute capabilities 10.0 and 9.0");
    CHECK_REFUSED(bindFor(DeviceSpec::named("h100-pcie")), Error, "114 and 132 multiprocessors");
    DeviceSpec altered = DeviceSpec::named("h100");
    altered.workspaceBytes = 1;
    CHECK_REFUSED(bindFor(altered), Error, "workspaces of 1 and 33554432 bytes");
    CHECK_REFUSED((Plan{{Graph{altered}, Graph{h100.getSpec()}}}), Error, "need one target, and these have workspaces");
}
