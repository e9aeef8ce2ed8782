module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Kernels/Norm/Norm.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;

namespace keel {
namespace {

std::vector<Value> addNorm(const Value& x, const std::optional<Value>& residual, const Norm& norm,
                           const std::optional<Value>& addend = {}) {
    return x.graph().add(norm.name, [&](NodeSetup& node) -> Launch {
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
