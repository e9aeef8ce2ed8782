// The backward pass itself: rules of a user's own, refusals, and recomputation. Other files check the operations'
// rules.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Support/Checks.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

using Floats = std::vector<float>;
using Refusal = std::invalid_argument;

Graph trainingGraph(const DeviceSpec& target = describeDevice(Cpu::id), PolicyByName policy = {}) {
    return Graph{target, std::move(policy), Purpose::Training};
}

Value variable(Graph graph, const std::string& name, const TensorShape& shape = {3}) {
    Value value = graph.input(name, DType::F32, shape);
    graph.requireGradient(value);
    return value;
}

Value total(const Value& x) {
    return reduce(x, Reduction::Sum, {}, "total");
}

/// An operator for the CPU, with no rule.
Value cube(const Value& x) {
    const auto setup = [&](NodeSetup& node) -> Launch {
        return [count = x.shape().elements(), in = node.read(x),
                out = node.output(DType::F32, x.shape())](const LaunchContext& at) {
            std::ranges::transform(std::span(at.as<float>(in), count), at.as<float>(out),
                                   [](float value) { return value * value * value; });
        };
    };
    return x.graph().add("cube", setup).front();
}

/// A node that adds one to a tensor, on the CPU.
void increment(const Value& x) {
    x.graph().add("increment", [&](NodeSetup& node) -> Launch {
        return [count = x.shape().elements(), slot = node.update(x)](const LaunchContext& at) {
            for (float& value : std::span(at.as<float>(slot), count)) ++value;
        };
    });
}

/// Runs on the CPU with x = {1, 2, 3}.
std::vector<Floats> resultsOf(const std::vector<Value>& values) {
    Graph graph = values.front().graph();
    for (std::size_t i = 0; i < values.size(); ++i) graph.output(std::to_string(i), values[i]);
    CpuExecutionContext context;
    Network network{context, Plan{graph}};
    network.write("x", Floats{1, 2, 3});
    network.run();
    std::vector<Floats> results(values.size());
    for (std::size_t i = 0; i < values.size(); ++i) results[i] = network.read<float>(std::to_string(i));
    return results;
}

std::vector<std::string> nodeNames(const Graph& graph) {
    CpuExecutionContext context;
    std::vector<std::string> names;
    for (const NodeProfile& node : Network{context, Plan{graph}, RandomWeights{}}.profile()) names.push_back(node.name);
    return names;
}

std::vector<Value> valuesOf(const std::vector<TrainableWeight>& parameters) {
    std::vector<Value> values;
    values.reserve(parameters.size());
    for (const TrainableWeight& parameter : parameters) values.push_back(parameter.value);
    return values;
}

/// Each layer is a block. Its inner values are eight times as large as the one that it hands on.
Value deepLoss(Graph graph, int layers) {
    Value x = graph.input("x", DType::F32, {256, 16});
    for (int layer = 0; layer < layers; ++layer) {
        const std::string name = "layers." + std::to_string(layer) + ".";
        const Value inner = linear(normalize(x, {name + "norm"}), name + "up", {.features = 128});
        x = linear(gate(inner, Activation::Silu, name + "gate"), name + "down", {.features = 16, .residual = x});
    }
    return total(x);
}

/// Blocks of random steps on matrices of one width. Many steps are views, and any step may read any earlier value.
class RandomGraph {
public:
    static constexpr int blocks = 5;
    static constexpr std::int64_t width = 8;

    RandomGraph(const DeviceSpec& target, unsigned seed) : graph{trainingGraph(target)}, random_(seed) {
        values_.push_back(variable(graph, "x", {16, width}));
        for (int step = 0; step < 6 * blocks; ++step) {
            const std::string name = std::to_string(step / 6) + "." + std::to_string(step);
            values_.push_back(randomStep(name));
            if (below(12) == 0) graph.output(outputs.emplace_back("output " + name), values_.back());
        }
    }

    void addGradients(const GradientOptions& options) {
        std::vector<Value> by = valuesOf(graph.parameters());
        by.push_back(values_.front());
        const Value first = pick();
        const Value loss = total(unary(concatenate({first, values_.back(), values_.front()}, 0), Unary::Sin));
        for (const Value& gradient : gradients(loss, by, options)) {
            graph.output(outputs.emplace_back("gradient " + std::to_string(outputs.size())), gradient);
        }
    }

    std::vector<Floats> run(IExecutionContext& context, Placement placement) const {
        context.seed(1);
        Network network{context, Plan{graph, placement}, RandomWeights{}};
        context.fillNormal(network.view("x"), 0, 1);
        if (drops_) network.write(dropoutSeedName, std::vector<std::int64_t>{7});
        network.run();
        network.run();
        std::vector<Floats> results;
        results.reserve(outputs.size());
        for (const std::string& name : outputs) results.push_back(network.read<float>(name));
        return results;
    }

    Graph graph;
    std::vector<std::string> outputs;

private:
    std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(random_() % limit); }
    /// Mostly a recent one.
    Value pick() {
        const std::int64_t count = std::ssize(values_);
        return values_[count - 1 - below(below(4) == 0 ? count : std::min<std::int64_t>(count, 2))];
    }

    Value randomStep(const std::string& name) {
        const Value x = pick();
        const Value other = pick();
        const std::int64_t rows = x.shape()[0];
        switch (below(9)) {
            case 0: return reshape(reshape(x, {rows * width}, name), x.shape(), name);
            case 1: {
                const std::int64_t first = below(rows);
                return slice(x, 0, first, 1 + below(rows - first), name);
            }
            case 2: return rows > 64 ? cast(x, DType::F32, name) : concatenate({x, other}, 0, name);
            case 3: return binary(x, Binary::Multiply, slice(other, 0, 0, 1, name), name);
            case 4: return addAndNormalize(x, unary(x, Unary::Tanh, name), {name, NormKind::Layer}).sum;
            case 5: return normalize(x, {name});
            case 6:
                return batchedMatmul(x, graph.weight(name, DType::F32, {width, width}, {.deviation = 0.4F}), {}, name);
            case 7: drops_ = true; return dropout(x, 0.25F, name);
            default: return unary(x, Unary::Gelu, name);
        }
    }

    std::mt19937 random_;
    std::vector<Value> values_;
    bool drops_ = false;
};

}  // namespace

TEST_CASE("An operator of the user's own takes a rule", "[graph][training]") {
    const Graph graph = trainingGraph();
    const Value x = variable(graph, "x");
    const Value y = cube(x);
    const bool takesSum = GENERATE(false, true);
    y.graph().defineGradient(y, [=](Backward& pass) {
        CHECK_FALSE(pass.isLoss(y));
        const Value own = pass.of(y) * 3 * x * x;
        pass.add(x, takesSum ? pass.takeSum(x).value() + own : own);
    });
    CHECK(resultsOf(gradients(total(2 * y + x), {x})) == std::vector<Floats>{{7, 25, 55}});
    CHECK(std::ranges::count(nodeNames(graph), "cube.backward.multiply") == 3);
}

TEST_CASE("A gradient is zero where the loss does not reach, and each can be an output", "[graph][training]") {
    Graph graph = trainingGraph();
    const Value x = variable(graph, "x");
    const Value unused = variable(graph, "unused");
    const Value inner = x * x;
    cube(x);  // It needs no rule, since the loss does not depend on it.
    CHECK(resultsOf(gradients(inner + unary(x, Unary::Floor), {x, x, inner, unused}, {.upstream = x})) ==
          std::vector<Floats>{{2, 8, 18}, {2, 8, 18}, {1, 2, 3}, {0, 0, 0}});
}

TEST_CASE("A graph can have a second backward pass", "[graph][training]") {
    const Graph graph = trainingGraph();
    const Value x = variable(graph, "x");
    const Value square = binary(x, Binary::Multiply, x, "block.square");
    const Value y = binary(square, Binary::Multiply, square, "block.fourth");
    const Value first = gradients(total(y), {x}, {.recomputed = {"block."}}).front();
    const Value second = gradients(total(y + square), {x}, {.recomputed = {"block."}}).front();
    CHECK(resultsOf({first, second}) == std::vector<Floats>{{4, 32, 108}, {6, 36, 114}});
}

TEST_CASE("Each gradient is handed over as soon as it is whole", "[graph][training]") {
    const Graph graph = trainingGraph();
    const Value loss = deepLoss(graph, 2);
    const std::vector<TrainableWeight> parameters = graph.parameters();
    std::vector<std::string> order;
    const auto note = [&](std::size_t index, const Value&) { order.push_back(parameters[index].name); };
    gradients(loss, valuesOf(parameters), {.onGradient = note});
    REQUIRE(order.size() == parameters.size());
    CHECK(order.front().starts_with("layers.1.down."));
    CHECK(order.back() == "layers.0.norm.weight");
}

TEST_CASE("Only weights that can learn are parameters", "[graph][training]") {
    const auto policy = [](std::string_view name) { return ParameterPolicy{.frozen = name == "frozen"}; };
    for (const Purpose purpose : {Purpose::Inference, Purpose::Validation, Purpose::Training}) {
        Graph graph{DeviceSpec::named("h100"), policy, purpose};
        CHECK_FALSE(graph.weight("frozen", DType::BF16, {2, 2}).needsGradient());
        CHECK_FALSE(graph.weight("packed", DType::BF16, {2, 2}, {.quantization = Quantization::Fp8}).needsGradient());
        CHECK_FALSE(graph.weight("mean", DType::BF16, {2}, {.isStatistic = true}).needsGradient());
        const Value learnt = graph.weight("learnt", DType::BF16, {2});
        CHECK((learnt * 2).needsGradient() == (purpose == Purpose::Training));
        CHECK_FALSE(stopGradient(learnt).needsGradient());
        CHECK(graph.parameters().size() == (purpose == Purpose::Training ? 1U : 0U));
    }

    Graph graph = trainingGraph(DeviceSpec::named("h100"), policy);
    CHECK_REFUSED(graph.weight("both", DType::F32, {2}, {.parts = {{"frozen", 1}, {"other", 1}}}), Refusal,
                  "only one of 'frozen' and 'other' is frozen");
    CHECK_REFUSED(graph.weight("made", DType::F32, {2}, {.parts = {{"made", 2, {}, Derivation{}}}}), Refusal,
                  "'made' is derived from stored ones");
}

TEST_CASE("What cannot have a gradient is refused, and leaves the graph as it was", "[graph][training]") {
    Graph graph = trainingGraph();
    const Value x = variable(graph, "x");
    const Value unused = variable(graph, "unused");
    const Value fixed = graph.input("fixed", DType::F32, {3});
    const Value ids = graph.input("ids", DType::I32, {3});
    const Value y = cube(x * fixed);
    const Value loss = total(unary(y, Unary::Sin));
    const Value step = reduce(binary(x, Binary::Less, 0), Reduction::Sum);
    const Value z = cube(x);
    Graph elsewhere = trainingGraph();
    const Value foreign = variable(elsewhere, "x");
    const std::vector<std::string> nodes = nodeNames(graph);
    const Footprint before = Plan{graph}.footprint();

    CHECK_REFUSED(graph.requireGradient(ids), Refusal, "'ids' cannot have a gradient: it is input int32");
    CHECK_REFUSED(graph.requireGradient(fixed), Refusal, "node 'multiply' has read it");
    CHECK_REFUSED(graph.defineGradient(x, {}), Refusal, "no node made it");
    CHECK_REFUSED(graph.defineNoGradient(x), Refusal, "'x' is no node's output");
    CHECK_REFUSED(gradients(loss, {fixed}), Refusal, "'fixed' has no gradient");
    CHECK_REFUSED(gradients(loss, {foreign}), Refusal, "another graph");
    CHECK_REFUSED(gradients(loss, {unused}), Refusal, "depends on none of the values");
    CHECK_REFUSED(gradients(step, {x}), Refusal, "depends on none of the values");
    CHECK_REFUSED(gradients(y, {x}), Refusal, "a loss is one floating number");
    CHECK_REFUSED(gradients(loss, {x}, {.upstream = x}), Refusal, "the gradient of fp32 [] cannot be fp32 [3]");
    CHECK_REFUSED(gradients(y, {x}, {.upstream = foreign}), Refusal, "another graph");
    CHECK_REFUSED(gradients(loss, {x}, {.recomputed = {"absent."}}), Refusal, "cannot recompute 'absent.'");
    CHECK_REFUSED(gradients(loss, {x}, {.recomputed = {"cube", ""}}), Refusal, "node 'cube' has no gradient");

    const auto withRule = [&](const GradientRule& rule) {
        graph.defineGradient(z, rule);
        gradients(z, {x}, {.upstream = fixed});
    };
    CHECK_REFUSED(withRule([&](Backward& pass) { pass.of(z) * x; }), Refusal, "its rule gave no gradient to 'x'");
    CHECK_REFUSED(withRule([&](Backward& pass) { pass.add(x, total(x)); }), Refusal, "[3] cannot be fp32 []");
    CHECK_REFUSED(withRule([&](Backward& pass) { pass.add(x, ids); }), Refusal, "cannot be int32");
    CHECK_REFUSED(withRule([&](Backward& pass) { pass.add(x, foreign); }), Refusal, "another graph");
    CHECK_REFUSED(withRule([&](Backward&) { gradients(loss, {x}); }), Refusal, "cannot itself ask for gradients");
    const auto keepsTheSum = [&](Backward& pass) {
        pass.add(x, fixed);
        pass.takeSum(x);
    };
    CHECK_REFUSED(withRule(keepsTheSum), Refusal, "its rule gave no gradient to 'x'");

    CHECK(nodeNames(graph) == nodes);
    CHECK(Plan{graph}.footprint() == before);
    CHECK((x * 2).needsGradient());
}

TEST_CASE("A gradient that needs a value which has since changed is refused", "[graph][training]") {
    Graph graph = trainingGraph();
    const Value x = variable(graph, "x");
    const Value state = graph.state("state", DType::F32, {3});
    const Value product = x * state;
    const Value sum = binary(x, Binary::Add, state, "block.sum");
    const Value square = binary(sum, Binary::Multiply, sum, "block.square");
    increment(state);
    CHECK_REFUSED(gradients(total(product), {x}), Refusal,
                  "node 'multiply': its gradient needs 'state', which node 'increment' has changed since");
    // The sum is kept, because a second run would not give it again.
    CHECK(resultsOf(gradients(total(square), {x}, {.recomputed = {"block."}})) == std::vector<Floats>{{2, 4, 6}});
}

TEMPLATE_TEST_CASE("Recomputing any blocks gives the same bits", "[graph][training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (unsigned seed = 0; seed < 60; ++seed) {
        CAPTURE(seed);
        RandomGraph kept{context->getSpec(), seed};
        kept.addGradients({});
        // Guarded tensors share no memory, so any overlap of live ones in a packed plan shows as a difference.
        const std::vector<Floats> expected = kept.run(*context, Placement::Guarded);
        CHECK((kept.run(*context, Placement::Packed) == expected));

        std::mt19937 random{seed};
        for (const int odds : {1, 2, 3}) {
            GradientOptions options;
            for (int block = 0; block < RandomGraph::blocks; ++block) {
                if (random() % odds == 0) options.recomputed.push_back(std::to_string(block) + ".");
            }
            if (odds == 3 && seed % 4 == 0) options.recomputed.emplace_back();  // All of the graph.
            RandomGraph recomputing{context->getSpec(), seed};
            recomputing.addGradients(options);
            CHECK((recomputing.run(*context, Placement::Packed) == expected));
        }
    }
}

TEST_CASE("Recomputation keeps only what passes between blocks", "[graph][training]") {
    const auto activationsOf = [](int layers, bool recomputes) {
        const Graph graph = trainingGraph(DeviceSpec::named("h100"));
        const Value loss = deepLoss(graph, layers);
        GradientOptions options;
        for (int layer = 0; recomputes && layer < layers; ++layer) {
            options.recomputed.push_back("layers." + std::to_string(layer) + ".");
        }
        gradients(loss, valuesOf(graph.parameters()), options);
        return Plan{graph}.footprint().activations;
    };
    constexpr std::size_t handedOn = sizeof(float) * 256 * 16;
    CHECK(activationsOf(20, false) - activationsOf(10, false) >= 10 * 13 * handedOn);
    CHECK(activationsOf(20, true) - activationsOf(10, true) <= 11 * handedOn);
}

TEST_CASE("A graph with nothing to learn has the nodes and the memory of inference", "[graph][training]") {
    const Graph inference{describeDevice(Cpu::id)};
    const Graph frozen = trainingGraph(inference.target(), [](auto) { return ParameterPolicy{.frozen = true}; });
    for (Graph graph : {inference, frozen}) {
        const Value rows = embedding(cast(deepLoss(graph, 2), DType::I32), "table", {4, 8});
        graph.output("y", pool(softmax(rows), graph.input("offsets", DType::I32, {2}), {.unitLength = true}));
    }
    CHECK(nodeNames(frozen) == nodeNames(inference));
    CHECK(Plan{frozen}.footprint() == Plan{inference}.footprint());
}

TEST_CASE("Warming up and profiling leave weights alone", "[graph][training]") {
    Graph inference{describeDevice(Cpu::id)};
    CHECK_REFUSED(increment(inference.weight("w", DType::F32, {2})), Refusal, "a weight in training");

    Graph graph = trainingGraph();
    increment(graph.weight("w", DType::F32, {2}));
    HostWeights weights;
    weights.add("w", DType::F32, {2}, std::vector{1.0, 2.0});
    CpuExecutionContext context;
    Network network{context, Plan{graph}, weights};
    network.warmUp();
    CHECK_REFUSED(network.profile(), Refusal, "each run changes its weights");
    CHECK(network.read<float>("w") == Floats{1, 2});
    network.run();
    CHECK(network.read<float>("w") == Floats{2, 3});
}
