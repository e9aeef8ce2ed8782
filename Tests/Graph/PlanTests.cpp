#include <algorithm>
#include <functional>
#include <random>
#include <stdexcept>
#include <vector>

#include "Graph/Packing.h"
#include "Support/Checks.h"

import Keel.Test;

using namespace keel;

namespace {

Graph chain(std::int64_t rows, int layers) {
    Graph graph{DeviceSpec::named("h100")};
    Value x = graph.input("x", DType::F32, {rows, 64});
    for (int layer = 0; layer < layers; ++layer) x = linear(x, "fc" + std::to_string(layer), {.features = 64});
    graph.output("y", x);
    return graph;
}

}  // namespace

TEST_CASE("Packing never overlaps two live tensors", "[plan]") {
    std::mt19937 random{3};
    for (int round = 0; round < 300; ++round) {
        std::vector<Lifetime> lifetimes(1 + random() % 40);
        for (Lifetime& lifetime : lifetimes) {
            lifetime = {random() % 9 * 256, random() % 20};
            lifetime.last = lifetime.first + random() % 6;
        }
        const Packing packing = pack(lifetimes);
        bool sound = true;
        for (std::size_t a = 0; a < lifetimes.size(); ++a) {
            const std::size_t end = packing.offsets[a] + lifetimes[a].bytes;
            sound &= end <= packing.bytes && packing.offsets[a] % 256 == 0;
            for (std::size_t b = 0; b < a; ++b) {
                const bool together =
                    lifetimes[a].first <= lifetimes[b].last && lifetimes[b].first <= lifetimes[a].last;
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

    CHECK_REFUSED(add(x, narrow, "sum"), Error, "node 'sum': expected the addend to be bf16 [2, 8], found bf16 [2, 7]");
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
