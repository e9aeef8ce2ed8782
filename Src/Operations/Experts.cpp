module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Require.h"
#include "Kernels/Copy/Copy.h"
#include "Kernels/Experts/ExpertsGradient.h"
#include "Kernels/Linear/Expand.h"

module Keel.Operations;

import Keel.Kernels;
import :Products;
import :Rules;
import :Splitting;
import :Support;

namespace keel {
namespace {

/// A weight that holds a matrix for each expert, and its bias.
struct Stack {
    kernels::ExpertMatrices sizes;
    Value weight;
    std::optional<Value> bias;
};

/// A layer whose options have been checked, and whose weights declared.
struct Mixture {
    Value scores;
    kernels::RoutingProblem routing;
    kernels::ExpertGate gate;
    Stack gateUp;
    Stack down;
    std::optional<Value> shareScales;
};

void checkOperands(const Value& x, const Value& scores, std::string_view name, const ExpertsOptions& options) {
    requireRows(name, "the input", x);
    if (scores.type() != DType::F32 || scores.shape().rank() != x.shape().rank() ||
        scores.shape() != x.shape().withWidth(scores.shape().width())) {
        refuse("node '{}': expected a row of fp32 scores for each row of {}, found {} {}", name, toString(x.shape()),
               toString(scores.type()), toString(scores.shape()));
    }
    const std::int64_t experts = scores.shape().width();
    require(experts >= 1 && experts <= kernels::mostExperts, "node '{}': expected from 1 to {} experts, found {}", name,
            kernels::mostExperts, experts);
    const std::int64_t mostChosen = std::min<std::int64_t>(experts, kernels::mostChosen);
    require(options.chosen >= 1 && options.chosen <= mostChosen,
            "node '{}': expected from 1 to {} chosen experts, found {}", name, mostChosen, options.chosen);
    require(x.shape().rows() <= (1 << 28) / options.chosen, "node '{}': the rows choose more than 2^28 experts in all",
            name);
    require(options.width >= 1, "node '{}': expected a width of one or more, found {}", name, options.width);
    for (const std::int64_t side : {options.width, x.shape().width()}) requireMatrixSide(name, side);
    if (options.clampedGate) {
        const auto [limit, slope] = *options.clampedGate;
        require(limit > 0 && slope > 0, "node '{}': expected the gate's limit and slope above zero, found {} and {}",
                name, limit, slope);
    }
}

Value declareFrozen(const Value& x, std::string_view layer, const std::string& name, const TensorShape& shape,
                    const WeightOptions& options = {}) {
    const Value weight = x.graph().weight(name, x.type(), shape, options);
    require(!weight.needsGradient(),
            "node '{}': experts cannot be trained yet, so freeze '{}', as a LoRA of the other layers does", layer,
            name);
    return weight;
}

/// Where one rank's share of a stack lies in the stored matrices, and in their biases.
struct StackSlices {
    std::optional<Slice> weight;
    std::optional<Slice> bias;
};

Stack declareStack(const Value& x, std::string_view layer, const std::string& name, kernels::ExpertMatrices sizes,
                   bool hasBias, const StackSlices& slices) {
    const ParameterPolicy policy = x.graph().policyFor(name);
    require(!policy.lora, "node '{}': experts cannot have a LoRA yet, so leave '{}' out of its layers", layer, name);
    require(!policy.reordersInputs, "node '{}': experts cannot reorder their inputs (activation order), as '{}' does",
            layer, name);
    const std::int64_t rows = sizes.experts * sizes.rows;
    requireMatrixSide(layer, rows);
    sizes.quantization = policy.quantization;
    Stack stack{sizes, declareFrozen(x, layer, name, {rows, sizes.inputs},
                                     {.parts = {{name, rows, slices.weight}}, .quantization = sizes.quantization})};
    requireQuantizedInput(layer, x, stack.weight);
    if (hasBias)
        stack.bias = declareFrozen(x, layer, name + "_bias", {rows}, {.parts = {{name + "_bias", rows, slices.bias}}});
    return stack;
}

void checkShare(const Graph& graph, const std::string& name, const ExpertsOptions& options) {
    const Share& share = options.widthShare;
    const std::string down = name + ".down_proj";
    requireSplittable(graph, down, share);
    require(share.whole == options.width && columnsFor(share, graph.policyFor(down).quantization).count == share.count,
            "node '{}': expected the share of its width that shareOfFeatures gives for '{}'", name, down);
}

Mixture declareMixture(const Value& x, const Value& scores, const std::string& name, const ExpertsOptions& options) {
    const DeviceSpec target = x.graph().target();
    const std::int64_t inputs = x.shape().width();
    const auto experts = static_cast<int>(scores.shape().width());
    kernels::RoutingProblem routing{x.type(), x.shape().rows(), experts, options.chosen, options.normalizesChosen};
    routing.tileSlots = kernels::chooseTileSlots(routing, target.type == DeviceType::Cuda, target.architecture);
    const ClampedGate clamp = options.clampedGate.value_or(ClampedGate{});
    const Share& share = options.widthShare;
    const std::int64_t width = share.isSplit() ? share.count : options.width;
    StackSlices ofGateUp;
    StackSlices ofDown;
    if (share.isSplit()) {
        checkShare(x.graph(), name, options);
        ofGateUp = {Slice{{experts, 2, share.whole, inputs}, 2, share.first},
                    Slice{{experts, 2, share.whole}, 2, share.first}};
        ofDown = {Slice{{experts * inputs, share.whole}, 1, share.first}};
    }
    const auto stack = [&](const char* suffix, std::int64_t rows, std::int64_t columns, const StackSlices& slices) {
        return declareStack(x, name, name + suffix, {.experts = experts, .rows = rows, .inputs = columns}, options.bias,
                            slices);
    };
    Mixture mixture{scores,
                    routing,
                    {options.activation, options.clampedGate.has_value(), clamp.limit, clamp.slope},
                    stack(".gate_up_proj", 2 * width, inputs, ofGateUp),
                    stack(".down_proj", inputs, width, ofDown)};
    mixture.down.bias = addedOnce(mixture.down.bias, share);
    if (options.shareScales) mixture.shareScales = declareFrozen(x, name, *options.shareScales, {experts}, {.mean = 1});
    return mixture;
}

// Each of these reserves a part of a node's memory, and returns what makes use of it when the node runs.

auto readStack(NodeSetup& node, const Stack& stack) {
    return
        [sizes = stack.sizes, weight = node.read(stack.weight), bias = node.read(stack.bias)](const LaunchContext& at) {
            kernels::ExpertMatrices matrices = sizes;
            matrices.weight = at[weight];
            matrices.bias = at[bias];
            return matrices;
        };
}

auto readRouting(NodeSetup& node, const Mixture& mixture, bool hasTables = true) {
    return [sizes = mixture.routing, scores = node.read(mixture.scores), scales = node.read(mixture.shareScales),
            tables = hasTables ? node.scratch(DType::I32, {mixture.routing.tableWords()})
                               : Slot{}](const LaunchContext& at) {
        kernels::RoutingProblem routing = sizes;
        routing.scores = at.as<float>(scores);
        routing.shareScales = at[scales];
        if (at[tables] != nullptr) routing.placeTables(at.as<std::int32_t>(tables));
        return routing;
    };
}

/// For products with matrices of these sizes.
auto prepareProducts(NodeSetup& node, const kernels::RoutingProblem& routing, const kernels::ExpertMatrices& sizes) {
    const kernels::ExpertProductProblem planned{routing, sizes};
    return [scratch = targetsCuda(node) ? Slot{} : node.scratch(DType::U8, {planned.cpuScratchBytes()})](
               const LaunchContext& at, kernels::ExpertProductProblem product) {
        product.scratch = at[scratch];
        kernels::run(at.context(), product);
    };
}

/// For a product with the transposes of a stack's matrices. A few at a time are expanded and turned, in scratch.
auto prepareTransposedProduct(NodeSetup& node, const kernels::RoutingProblem& routing, const Stack& stack) {
    const DType type = routing.type;
    const kernels::ExpertMatrices sizes = stack.sizes;
    const std::int64_t each = sizes.rows * sizes.inputs;
    const std::int64_t mostElements = targetsCuda(node) ? 64 << 20 : 1 << 20;
    const int step = static_cast<int>(std::clamp<std::int64_t>(mostElements / each, 1, sizes.experts));
    const bool isQuantized = sizes.quantization != Quantization::None;
    const kernels::ExpertMatrices turnedSizes{.experts = step, .rows = sizes.inputs, .inputs = sizes.rows};
    return [=, multiply = prepareProducts(node, routing, turnedSizes), weight = node.read(stack.weight),
            expanded = isQuantized ? node.scratch(type, {step, each}) : Slot{},
            turned = node.scratch(type, {step, each})](const LaunchContext& at, kernels::ExpertProductProblem product) {
        product.matrices = turnedSizes;
        product.matrices.weight = at[turned];
        for (int first = 0; first < sizes.experts; first += step) {
            const int count = std::min(step, sizes.experts - first);
            if (isQuantized) {
                kernels::run(at.context(),
                             kernels::ExpandProblem{type, sizes.stacked(type).quantized(), first * sizes.rows,
                                                    count * sizes.rows, at[weight], at[expanded]});
            }
            const auto walk = kernels::Walk<2>::over({count, sizes.inputs, sizes.rows},
                                                     {{{each, 1, sizes.inputs}, {each, sizes.rows, 1}}});
            const void* const from = isQuantized ? at[expanded] : elementAt(at[weight], type, first * each);
            kernels::run(at.context(), kernels::CopyProblem{type, walk, from, at[turned]});
            product.firstExpert = first;
            product.matrices.experts = count;
            multiply(at, product);
        }
    };
}

/// A profile counts the weights of as many experts as the rows can reach.
void stateTraffic(NodeSetup& node, const Mixture& mixture, const Value& x) {
    const auto bytesOf = [](const Value& value) { return value.shape().elements() * sizeOf(value.type()); };
    const kernels::RoutingProblem& routing = mixture.routing;
    const std::size_t ofExpert = (bytesOf(mixture.gateUp.weight) + bytesOf(mixture.down.weight)) / routing.experts;
    node.setTraffic(std::min<std::size_t>(routing.pairs(), routing.experts) * ofExpert + 2 * bytesOf(x));
}

Launch setUpGrouped(NodeSetup& node, const Mixture& mixture, const Value& x, const std::optional<Value>& residual) {
    const std::int64_t slots = mixture.routing.pairs();
    const std::int64_t inputs = x.shape().width();
    return [=, gate = mixture.gate, routingAt = readRouting(node, mixture), gateUp = readStack(node, mixture.gateUp),
            down = readStack(node, mixture.down), widen = prepareProducts(node, mixture.routing, mixture.gateUp.sizes),
            narrow = prepareProducts(node, mixture.routing, mixture.down.sizes), in = node.read(x),
            addend = node.read(residual), hidden = node.scratch(x.type(), {slots, mixture.down.sizes.inputs}),
            results = node.scratch(x.type(), {slots, inputs}),
            y = node.output(x.type(), x.shape())](const LaunchContext& at) {
        if (slots == 0) return;
        const kernels::RoutingProblem routing = routingAt(at);
        kernels::run(at.context(), routing);
        widen(at, {.routing = routing,
                   .matrices = gateUp(at),
                   .gathers = true,
                   .gated = true,
                   .gate = gate,
                   .x = at[in],
                   .y = at[hidden]});
        narrow(at, {.routing = routing, .matrices = down(at), .x = at[hidden], .y = at[results]});
        kernels::run(at.context(), kernels::MixProblem{routing, inputs, at[results], at[addend], at[y]});
    };
}

Launch setUpFewRows(NodeSetup& node, const Mixture& mixture, const Value& x, const std::optional<Norm>& norm,
                    const std::optional<Value>& residual) {
    const Norm settings = norm.value_or(Norm{});
    return [=, gate = mixture.gate, routing = readRouting(node, mixture, false),
            gateUp = readStack(node, mixture.gateUp), down = readStack(node, mixture.down), in = node.read(x),
            parameters = norm ? readNorm(node, x, x.shape().width(), *norm) : NormSlots{}, addend = node.read(residual),
            hidden = node.scratch(x.type(), {mixture.routing.pairs(), mixture.down.sizes.inputs}),
            y = node.output(x.type(), x.shape())](const LaunchContext& at) {
        const kernels::FewRowExpertsProblem problem{.routing = routing(at),
                                                    .gateUp = gateUp(at),
                                                    .down = down(at),
                                                    .gate = gate,
                                                    .x = at[in],
                                                    .residual = at[addend],
                                                    .hidden = at[hidden],
                                                    .y = at[y],
                                                    .normGain = at[parameters.gain],
                                                    .normBias = at[parameters.bias],
                                                    .normKind = settings.kind,
                                                    .normEpsilon = settings.epsilon,
                                                    .normGainOffset = settings.gainOffset};
        kernels::run(at.context(), problem);
    };
}

/// The gradients of x and of the scores. It routes again and recomputes the gates' input, so the forward pass keeps
/// nothing but its operands.
Launch setUpGradients(NodeSetup& node, const Mixture& mixture, const Value& x, const Value& dy) {
    const kernels::RoutingProblem& sizes = mixture.routing;
    const std::int64_t slots = sizes.pairs();
    const std::int64_t inputs = x.shape().width();
    const std::int64_t width = mixture.down.sizes.inputs;
    const Slot dx = node.output(x.type(), x.shape());
    const Slot dScores = node.output(DType::F32, mixture.scores.shape());
    return [=, gate = mixture.gate, routingAt = readRouting(node, mixture), gateUp = readStack(node, mixture.gateUp),
            downBias = node.read(mixture.down.bias), widen = prepareProducts(node, sizes, mixture.gateUp.sizes),
            backThroughDown = prepareTransposedProduct(node, sizes, mixture.down),
            backThroughGateUp = prepareTransposedProduct(node, sizes, mixture.gateUp), in = node.read(x),
            given = node.read(dy), sums = node.scratch(x.type(), {slots, 2 * width}),
            dRows = node.scratch(x.type(), {slots, std::max(width, inputs)}),
            dShares = node.scratch(DType::F32, {slots})](const LaunchContext& at) {
        if (slots == 0) return;
        const kernels::RoutingProblem routing = routingAt(at);
        kernels::run(at.context(), routing);
        widen(at, {.routing = routing, .matrices = gateUp(at), .gathers = true, .x = at[in], .y = at[sums]});
        backThroughDown(at, {.routing = routing, .gathers = true, .x = at[given], .y = at[dRows]});
        kernels::run(at.context(),
                     kernels::ExpertsGradientProblem{routing, gate, width, inputs, at[given], at[downBias], at[dRows],
                                                     at[sums], at.as<float>(dShares), at.as<float>(dScores)});
        backThroughGateUp(at, {.routing = routing, .x = at[sums], .y = at[dRows]});
        kernels::run(at.context(), kernels::MixProblem{routing, inputs, at[dRows], nullptr, at[dx]});
    };
}

Value addMixture(const Value& x, const Mixture& mixture, std::string_view name, const std::optional<Norm>& norm,
                 const std::optional<Value>& residual) {
    const Graph graph = x.graph();
    const Value scores = mixture.scores;
    const bool hasFewRows = graph.target().type == DeviceType::Cuda &&
                            kernels::suitsFewRowExperts({mixture.routing, mixture.gateUp.sizes, mixture.down.sizes});
    // A backward pass needs the norm's result.
    const bool fusesNorm =
        hasFewRows && graph.purpose() != Purpose::Training && !x.needsGradient() && !scores.needsGradient();
    const Value input = norm && !fusesNorm ? normalize(x, *norm) : x;
    const Value y = addNode(x, name, [&](NodeSetup& node) {
        if (residual) node.require("the residual", *residual, x.type(), x.shape());
        stateTraffic(node, mixture, x);
        return hasFewRows ? setUpFewRows(node, mixture, input, fusesNorm ? norm : std::nullopt, residual)
                          : setUpGrouped(node, mixture, input, residual);
    });
    return withGradient(y, [=](Backward& pass, const Value& dy) {
        if (residual) pass.add(*residual, dy);
        if (!pass.wants(input) && !pass.wants(scores)) return;
        const std::vector<Value> gradients =
            input.graph().add("experts", [&](NodeSetup& node) { return setUpGradients(node, mixture, input, dy); });
        pass.add(input, gradients[0]);
        pass.add(scores, gradients[1]);
    });
}

}  // namespace

Value mixtureOfExperts(const Value& x, const Value& scores, std::string_view name, const ExpertsOptions& options) {
    checkOperands(x, scores, name, options);
    const detail::GraphRollback rollback{x.graph()};
    const std::string layer{name};
    const Share& share = options.widthShare;
    const Mixture mixture = declareMixture(x, scores, layer, options);
    const std::optional<Value> residual = options.leavesSum ? options.residual : addedOnce(options.residual, share);
    if (share.isSpare && options.norm) declareNorm(x, x.shape().width(), *options.norm);  // Or it would be a stray.
    const Value term = share.isSpare ? spareTerm(x.graph(), residual, x.type(), x.shape(), layer)
                                     : addMixture(x, mixture, name, options.norm, residual);
    return options.leavesSum ? term : sumOverRanks(term, share, layer);
}

}  // namespace keel
