module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Kernels/Norm/Norm.h"
#include "Kernels/Norm/NormGradient.h"

module Keel.Operations;

import Keel.Kernels;
import :Rules;
import :Support;

namespace keel {
namespace {

/// Gives the gain and the bias their gradients. Returns that of x plus `carried`, if it is wanted.
std::optional<Value> backThroughNorm(Backward& pass, const Value& x, const Norm& norm, const Value& dy, bool wantsInput,
                                     const std::optional<Value>& carried) {
    const NormParameters parameters = declareNorm(x, x.shape().width(), norm);
    if (!wantsInput && !pass.wants(parameters.gain) && !pass.wants(parameters.bias)) return std::nullopt;
    std::vector<Value> learnt;
    const std::vector<Value> outputs = x.graph().add("norm", [&](NodeSetup& node) -> Launch {
        kernels::NormGradientProblem sizes{norm.kind,         x.type(),     x.shape().rows(),
                                           x.shape().width(), norm.epsilon, norm.gainOffset};
        sizes.parts = sizes.partsFor(targetsCuda(node) ? node.target().multiprocessors : kernels::mostCpuNormParts);
        const auto partsOf = [&](const std::optional<Value>& weight) {
            if (!weight || !pass.wants(*weight)) return Slot{};
            learnt.push_back(*weight);
            return node.output(DType::F32, {sizes.parts, sizes.width});
        };
        const Slot gainParts = partsOf(parameters.gain);
        const Slot biasParts = partsOf(parameters.bias);
        const Slot dx = wantsInput ? node.output(x.type(), x.shape()) : Slot{};
        return [=, in = node.read(x), gain = node.read(parameters.gain), given = node.read(dy),
                addend = node.read(carried)](const LaunchContext& at) {
            kernels::NormGradientProblem problem = sizes;
            problem.x = at[in];
            problem.gain = at[gain];
            problem.dy = at[given];
            problem.addend = at[addend];
            problem.dx = at[dx];
            problem.gainParts = at.as<float>(gainParts);
            problem.biasParts = at.as<float>(biasParts);
            kernels::run(at.context(), problem);
        };
    });
    for (std::size_t i = 0; i < learnt.size(); ++i) addSummed(pass, learnt[i], outputs[i]);
    return wantsInput ? std::optional{outputs.back()} : std::nullopt;
}

/// The gradient that x has so far, which in a transformer is the residual's, is added in the same pass.
GradientRule ruleOfNorm(const Value& x, const Norm& norm, const std::optional<Value>& addend, const Value& y) {
    return [=](Backward& pass) {
        const Value dy = pass.of(y);
        if (addend) pass.add(*addend, dy);
        const std::optional<Value> carried = gradientTypeOf(x) == x.type() ? pass.takeSum(x) : std::nullopt;
        if (const auto dx = backThroughNorm(pass, x, norm, dy, pass.wants(x), carried)) pass.add(x, *dx);
    };
}

GradientRule ruleOfNormalizedSum(const Value& x, const Value& residual, const Norm& norm, const NormalizedSum& y) {
    return [=](Backward& pass) {
        const bool wantsInput = pass.wants(x) || pass.wants(residual);
        const auto carried = wantsInput && pass.hasGradient(y.sum) ? std::optional{pass.of(y.sum)} : std::nullopt;
        if (const auto dx = backThroughNorm(pass, y.sum, norm, pass.of(y.normalized), wantsInput, carried)) {
            pass.add(x, *dx);
            pass.add(residual, *dx);
        }
    };
}

std::vector<Value> addNorm(const Value& x, const std::optional<Value>& residual, const Norm& norm,
                           const std::optional<Value>& addend = {}) {
    std::vector<Value> outputs = x.graph().add(norm.name, [&](NodeSetup& node) -> Launch {
        requireRows(node, "the input", x);
        if (residual) node.require("the residual", *residual, x.type(), x.shape());
        if (addend) node.require("the addend", *addend, x.type(), x.shape());
        const NormSlots parameters = readNorm(node, x, x.shape().width(), norm);
        const Slot y = node.output(x.type(), x.shape());
        const Slot sum = residual ? node.output(x.type(), x.shape()) : Slot{};
        return
            [=, in = node.read(x), before = node.read(residual), after = node.read(addend)](const LaunchContext& at) {
                kernels::run(at.context(), kernels::NormProblem{.kind = norm.kind,
                                                                .type = x.type(),
                                                                .rows = x.shape().rows(),
                                                                .width = x.shape().width(),
                                                                .epsilon = norm.epsilon,
                                                                .gainOffset = norm.gainOffset,
                                                                .x = at[in],
                                                                .residual = at[before],
                                                                .gain = at[parameters.gain],
                                                                .bias = at[parameters.bias],
                                                                .addend = at[after],
                                                                .sum = at[sum],
                                                                .y = at[y]});
            };
    });
    x.graph().defineGradient(outputs[0], residual ? ruleOfNormalizedSum(x, *residual, norm, {outputs[0], outputs[1]})
                                                  : ruleOfNorm(x, norm, addend, outputs[0]));
    return outputs;
}

}  // namespace

NormParameters declareNorm(const Value& x, std::int64_t width, const Norm& norm) {
    Graph graph = x.graph();
    NormParameters parameters{graph.weight(norm.name + ".weight", x.type(), {width}, {.mean = 1 - norm.gainOffset})};
    if (norm.kind == NormKind::Layer && norm.bias)
        parameters.bias = graph.weight(norm.name + ".bias", x.type(), {width});
    return parameters;
}

NormSlots readNorm(NodeSetup& node, const Value& x, std::int64_t width, const Norm& norm) {
    if (!(norm.epsilon >= 0)) node.refuse(formatted("expected an epsilon of zero or more, found {}", norm.epsilon));
    const auto [gain, bias] = declareNorm(x, width, norm);
    return {node.read(gain), node.read(bias)};
}

Value normalize(const Value& x, const Norm& norm) {
    return addNorm(x, std::nullopt, norm).front();
}

Value normalizeAndAdd(const Value& x, const Norm& norm, const Value& addend) {
    return addNorm(x, std::nullopt, norm, addend).front();
}

NormalizedSum addAndNormalize(const Value& x, const Value& residual, const Norm& norm) {
    const std::vector<Value> outputs = addNorm(x, residual, norm);
    return {outputs[0], outputs[1]};
}

}  // namespace keel
