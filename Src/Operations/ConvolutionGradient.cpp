module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "Kernels/Convolution/FilterGradient.h"
#include "Kernels/Convolution/Phases.h"

module Keel.Operations;

import Keel.Kernels;
import :PointwiseRules;
import :Rules;
import :Support;
import :Windows;

namespace keel {
namespace {

using kernels::ConvolutionProblem;
using kernels::FilterLayout;

/// The windows of the phases slide over dy, and reach as far as the padded image does.
void requireSmallResult(const NodeSetup& node, const ConvolutionProblem& forward) {
    const auto reach = [](const kernels::WindowAxis& axis) -> std::int64_t {
        return (axis.inputs + 2 * axis.padding - 1) / axis.stride + 1;
    };
    if (forward.features() > kernels::windowLimit / reach(forward.window.down) / reach(forward.window.across))
        node.refuse("an image of the result has more than 2^30 elements");
}

Launch inputGradient(NodeSetup& node, const ConvolutionProblem& forward, const ConvolutionOperands& operands,
                     const Value& dy, const std::optional<Value>& sum) {
    const kernels::SlidingWindow& window = forward.window;
    requireFewPixels(node, window);
    requireSmallResult(node, forward);
    const FilterLayout layout =
        operands.isStoredLayout ? FilterLayout::stored(forward) : FilterLayout::arranged(forward);
    const kernels::Phases phases{window};
    const ConvolutionProblem deepest = phases.filtersOf(0, forward, layout).convolution;
    requireMatrixSide(node.name(),
                      std::int64_t{deepest.window.down.size} * deepest.window.across.size * deepest.groupChannels);
    // With no stride, the one phase is the whole gradient.
    const bool interleaves = window.down.stride > 1 || window.across.stride > 1 || window.channelsFirst;
    const Slot parts = interleaves ? node.scratch(forward.type, {phases.count(), phases.elements()}) : Slot{};

    return [=, weight = node.read(operands.filters), in = node.read(dy), addend = node.read(sum),
            filters = node.scratch(forward.type, {deepest.features(), deepest.filterStride()}),
            dx = node.output(forward.type, operands.x.shape())](const LaunchContext& at) {
        const std::size_t partBytes = phases.elements() * sizeOf(forward.type);
        for (int phase = 0; phase < phases.count(); ++phase) {
            kernels::ArrangeProblem arrangement = phases.filtersOf(phase, forward, layout);
            arrangement.from = at[weight];
            arrangement.filters = at[filters];
            kernels::run(at.context(), arrangement);

            ConvolutionProblem problem = arrangement.convolution;
            problem.x = at[in];
            problem.filters = at[filters];
            problem.residual = interleaves ? nullptr : at[addend];
            problem.y = interleaves ? at.as<std::byte>(parts) + phase * partBytes : at[dx];
            kernels::run(at.context(), problem);
        }
        if (interleaves)
            kernels::run(at.context(), kernels::InterleaveProblem{forward.type, phases, at[parts], at[addend], at[dx]});
    };
}

Launch filterGradient(NodeSetup& node, const ConvolutionProblem& forward, const ConvolutionOperands& operands,
                      const Value& dy, const std::optional<Value>& sum) {
    kernels::FilterGradientProblem sizes{forward};
    sizes.splits = sizes.usefulSplits(targetsCuda(node), node.target().multiprocessors);
    return [sizes, x = node.read(operands.x), in = node.read(dy), addend = node.read(sum),
            parts = node.scratch(DType::F32, {sizes.splits, sizes.partElements()}),
            gradient = node.output(DType::F32, operands.filters.shape())](const LaunchContext& at) {
        kernels::FilterGradientProblem problem = sizes;
        problem.forward.x = at[x];
        problem.dy = at[in];
        problem.parts = at.as<float>(parts);
        problem.addend = at.as<float>(addend);
        problem.gradient = at.as<float>(gradient);
        kernels::run(at.context(), problem);
    };
}

}  // namespace

GradientRule convolutionGradient(const ConvolutionProblem& sizes, const ConvolutionOperands& operands, const Value& y) {
    return [=](Backward& pass) {
        Value dy = pass.of(y);
        if (sizes.activation == Activation::Relu) dy = activationGradient(y, dy, Activation::Relu);
        // Both kernels add what the operand already has as they write, if that is in the type that they write.
        const auto give = [&](const Value& operand, DType type, const char* name, auto setup) {
            if (!pass.wants(operand)) return;
            const std::optional<Value> sum = gradientTypeOf(operand) == type ? pass.takeSum(operand) : std::nullopt;
            pass.add(operand,
                     addNode(dy, name, [&](NodeSetup& node) { return setup(node, sizes, operands, dy, sum); }));
        };
        if (pass.wants(operands.residual)) pass.add(*operands.residual, dy);
        if (operands.bias) addSummed(pass, *operands.bias, dy);
        if (operands.isStoredLayout) give(operands.filters, DType::F32, "weight", filterGradient);
        give(operands.x, sizes.type, "input", inputGradient);
    };
}

}  // namespace keel
