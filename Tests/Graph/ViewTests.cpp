// The operations that only move elements, and the views that a plan makes of them.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Kernels/Walk.h"
#include "Operations/Arrays.h"
#include "Support/Checks.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;
using namespace keel::reference;

namespace {

struct Known {
    Value value;
    Array exact;
};

/// A graph on whole numbers below 251, which every type holds, so that its outputs are known exactly.
class KnownGraph {
public:
    KnownGraph(const DeviceSpec& target, DType type, unsigned seed) : graph{target}, type_(type), random_(seed) {}

    int below(std::size_t limit) { return static_cast<int>(random_() % limit); }

    Known input(const Index& shape) {
        const std::string name = "input " + std::to_string(inputs_.size());
        const Array exact = arrayOf(shape, [&](const Index&) { return below(251); });
        inputs_[name] = encode(DType::F32, exact.values);
        return {cast(graph.input(name, DType::F32, TensorShape{shape}), type_), exact};
    }

    void expect(const Known& known) {
        REQUIRE(known.value.shape() == TensorShape{known.exact.shape});
        const std::string name = "output " + std::to_string(expected_.size());
        graph.output(name, cast(known.value, DType::F32));
        expected_[name] = known.exact.values;
    }

    /// Returns how many nodes had nothing left to copy.
    int check(IExecutionContext& context, Placement placement) const {
        const Plan plan{graph, placement};
        Network network{context, plan};
        for (const auto& [name, bytes] : inputs_) network.write(name, bytes);
        network.run();
        network.run();
        for (const auto& [name, values] : expected_) {
            if (download(context, network.view(name)) != values) FAIL(name << " differs");
        }
        return static_cast<int>(std::ranges::count(network.profile(), 0U, &NodeProfile::bytes));
    }

    Graph graph;

private:
    DType type_;
    std::mt19937 random_;
    std::map<std::string, std::vector<std::byte>> inputs_;
    std::map<std::string, std::vector<double>> expected_;
};

Known randomStep(KnownGraph& known, const std::vector<Known>& values) {
    const auto& [x, exact] = values[known.below(values.size())];
    const int rank = x.shape().rank();
    const int axis = known.below(2) == 0 ? 0 : known.below(rank);
    const std::int64_t count = countOf(exact.shape);
    switch (known.below(count < 2000 ? 6 : 4)) {
        case 0: {
            const std::int64_t outer = std::gcd(count, std::int64_t{1} + known.below(12));
            const Index shape{outer, count / outer};
            return {reshape(x, TensorShape{shape}), {shape, exact.values}};
        }
        case 1: {
            std::vector<int> order(rank);
            std::iota(order.begin(), order.end(), 0);
            std::swap(order[axis], order[known.below(rank)]);
            return {transpose(x, order), transposed(exact, order)};
        }
        case 2: {
            const int first = known.below(exact.shape[axis]);
            const int length = 1 + known.below(exact.shape[axis] - first);
            return {slice(x, axis - rank, first, length), sliced(exact, axis, first, length)};
        }
        case 3:  // A node that writes, and so would spoil a view whose memory it was given.
            return {cast(250 - cast(x, DType::F32), x.type()),
                    arrayOf(exact.shape, [&](const Index& at) { return 250 - exact[at]; })};
        case 4: {
            Index shape = exact.shape;
            if (rank < 5) shape.insert(shape.begin(), 1);
            for (std::int64_t& extent : shape) extent += extent == 1 ? known.below(3) : 0;
            return {broadcast(x, TensorShape{shape}), repeated(exact, shape)};
        }
        default: {
            std::vector parts{x};
            Array whole = exact;
            for (const auto& [other, otherExact] : values) {
                Index shape = otherExact.shape;
                if (std::ssize(shape) == rank) shape[axis] = exact.shape[axis];
                if (shape != exact.shape || parts.size() == 3 || known.below(3) == 0) continue;
                parts.push_back(other);
                whole = concatenated(whole, otherExact, axis);
            }
            return {concatenate(parts, axis), whole};
        }
    }
}

constexpr std::size_t rowBytes = 4096;

/// The rows of [8, 1024] fp32 that a graph needs besides its input.
std::size_t rowsFor(const std::function<Value(const Value&)>& build) {
    Graph graph{DeviceSpec::named("h100")};
    graph.output("y", build(graph.input("x", DType::F32, {8, 1024})));
    return Plan{graph}.footprint().activations / rowBytes - 8;
}

}  // namespace

TEMPLATE_TEST_CASE("Random graphs of moves give the same with views as without", "[plan][general]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    int views = 0;
    for (unsigned seed = 0; seed < 200; ++seed) {
        CAPTURE(seed);
        const std::vector types{DType::F32, DType::BF16, DType::F16, DType::U8, DType::I32};
        KnownGraph known{context->getSpec(), types[seed % types.size()], seed};
        const Index shape{1 + known.below(6), 1 + known.below(5), std::int64_t{1} + known.below(2) * 7 + seed % 2 * 8};
        std::vector values{known.input(shape), known.input(shape)};
        for (int steps = 1 + known.below(24); steps > 0; --steps) {
            values.push_back(randomStep(known, values));
            if (known.below(6) == 0) known.expect(values[known.below(values.size())]);
        }
        known.expect(values.back());
        CHECK(known.check(*context, Placement::Guarded) == 0);
        views += known.check(*context, Placement::Packed);
    }
    CHECK(views > 500);
}

TEMPLATE_TEST_CASE("Transposing takes tiles of any shape", "[operations][general][small]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    KnownGraph known{context->getSpec(), GENERATE(DType::F32, DType::BF16, DType::U8), 1};
    const std::vector<std::pair<Index, std::vector<int>>> cases{{{64, 128}, {1, 0}},
                                                                {{131, 67}, {1, 0}},
                                                                {{2, 3, 9, 11}, {0, 2, 3, 1}},
                                                                {{2, 9, 11, 3}, {0, 3, 1, 2}},
                                                                {{17, 3, 2, 70}, {3, 2, 1, 0}},
                                                                {{2, 19, 3, 16}, {0, 2, 1, 3}},
                                                                {{33, 70, 2}, {1, 0, 2}},
                                                                {{3, 72, 40}, {0, 2, 1}},
                                                                {{300, 200}, {1, 0}}};
    for (const auto& [shape, order] : cases) {
        const Known x = known.input(shape);
        known.expect({transpose(x.value, order), transposed(x.exact, order)});
    }
    known.check(*context, Placement::Guarded);
}

TEST_CASE("A view takes no memory", "[plan][general]") {
    CHECK(rowsFor([](const Value& x) { return -reshape(x, {1024, 8}); }) == 8);
    CHECK(rowsFor([](const Value& x) { return reshape(-x, {1024, 8}); }) == 8);
    CHECK(rowsFor([](const Value& x) { return -transpose(reshape(x, {1, 8192}), {1, 0}); }) == 8);
    CHECK(rowsFor([](const Value& x) { return slice(x, 0, 0, 4) + slice(x, 0, 4, 4); }) == 4);
    CHECK(rowsFor([](const Value& x) { return concatenate({-x, concatenate({x * x, x + 1}, 0)}, 0); }) == 24);

    SECTION("unless the elements are out of order, off 16 bytes, or the caller's on both sides") {
        CHECK(rowsFor([](const Value& x) { return -transpose(x, {1, 0}); }) == 16);
        CHECK(rowsFor([](const Value& x) { return -slice(x, 1, 0, 512); }) == 8);
        CHECK(rowsFor([](const Value& x) { return -slice(reshape(x, {8192}), 0, 1, 4096); }) == 8);
        CHECK(rowsFor([](const Value& x) { return reshape(x, {8192}); }) == 8);
    }
    SECTION("and a sliver does not keep a large temporary alive") {
        const auto twoLarge = [](const Value& x) {
            const Value kept = slice(reshape(-x, {16, 512}), 0, 0, 1);
            return kept + slice(reshape(x * x, {16, 512}), 0, 0, 1);
        };
        CHECK(rowsFor(twoLarge) == 9);
    }
}

TEMPLATE_TEST_CASE("Views follow bound memory and shared weights", "[plan][general]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Graph graph{context->getSpec()};
    const Value x = slice(graph.input("x", DType::F32, {2, 4}), 0, 1, 1);
    const Value w = slice(graph.weight("w", DType::F32, {2, 4}), 0, 1, 1);
    graph.output("y", concatenate({x + w, x * w}, 0));
    HostWeights weights;
    weights.add("w", DType::F32, {2, 4}, std::vector<double>{0, 0, 0, 0, 1, 2, 3, 4});
    const Network owner{*context, Plan{graph}, weights};
    Network network{*context, Plan{graph}, owner.weights()};

    const Buffer in = context->allocate(32);
    const Buffer out = context->allocate(32);
    network.bind("x", in.data());
    network.bind("y", out.data());
    context->upload(in.data(), encode(DType::F32, std::vector<double>{9, 9, 9, 9, 5, 6, 7, 8}));
    network.run();
    CHECK(download(*context, {out.data(), DType::F32, {8}}) == std::vector<double>{6, 8, 10, 12, 5, 12, 21, 32});

    network.bind("x", nullptr);
    network.bind("y", nullptr);
    network.run();
    CHECK(network.read<float>("y") == std::vector<float>{1, 2, 3, 4, 0, 0, 0, 0});
}

TEST_CASE("A value keeps what its source held, even if a later node updates that", "[plan][general]") {
    CpuExecutionContext context;
    Graph graph{context.getSpec()};
    const Value state = graph.state("state", DType::F32, {4});
    const Value before = reshape(state, {2, 2});
    graph.add("count", [&](NodeSetup& node) -> Launch {
        return [slot = node.update(state)](const LaunchContext& at) { ++*at.as<float>(slot); };
    });
    graph.output("y", before + 0);
    Network network{context, Plan{graph}};
    network.run();
    network.run();
    CHECK(network.read<float>("y") == std::vector<float>{1, 0, 0, 0});
}

TEST_CASE("An overlay must join an operand and an output, and fit", "[plan][general]") {
    Graph graph{DeviceSpec::named("h100")};
    const Value x = graph.input("x", DType::F32, {8});
    const auto overlay = [&](const std::function<void(NodeSetup&, Slot, Slot)>& declare) {
        graph.add("own", [&](NodeSetup& node) -> Launch {
            declare(node, node.read(x), node.output(DType::F32, {4}));
            return [](const LaunchContext&) {};
        });
    };
    using Refusal = std::invalid_argument;
    CHECK_REFUSED(overlay([](NodeSetup& node, Slot in, Slot out) { node.mayOverlay(out, in, 20); }), Refusal,
                  "16 bytes at 20 does not fit in 32");
    CHECK_REFUSED(overlay([](NodeSetup& node, Slot in, Slot) { node.mayOverlay(in, in); }), Refusal, "its outputs");
    CHECK_REFUSED(overlay([](NodeSetup& node, Slot, Slot out) { node.mayOverlay(out, {}); }), Refusal, "operands");
}

TEST_CASE("The pieces of a walk cover it once, in order", "[operations][general]") {
    const TensorShape shape{3, 1, 5, 7};
    const auto walk = kernels::Walk<2>::over(shape, {kernels::stridesOf(shape, 4), kernels::stridesOf({5, 1}, 4)});
    const std::int64_t most = GENERATE(1, 4, 7, 20, 105);
    std::int64_t next = 0;
    walk.forEachPiece(most, [&](const kernels::Walk<2>& piece) {
        CHECK(piece.steps() <= most);
        piece.forEachRun(0, piece.steps(), [&](const kernels::Offsets<2>& at, std::int64_t count) {
            CHECK(at[0] == next);
            CHECK(at[1] == next / 7 % 5);
            next += count;
        });
    });
    CHECK(next == shape.elements());
}
