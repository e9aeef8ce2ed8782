module;

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Kernels/Convolution/Arrange.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;
import :Windows;

namespace keel {
namespace {

using kernels::ConvolutionProblem;
using kernels::SlidingWindow;
using kernels::windowLimit;
using Tensors = std::span<const std::vector<float>>;

/// That of the weight of PyTorch's Conv1d or Conv2d.
TensorShape storedShapeOf(const Value& x, const ConvolutionProblem& problem) {
    const SlidingWindow& window = problem.window;
    if (x.shape().rank() == 3) return {problem.features(), problem.groupChannels, window.across.size};
    return {problem.features(), problem.groupChannels, window.down.size, window.across.size};
}

/// All but the addresses.
ConvolutionProblem checkedProblem(std::string_view node, const Value& x, const ConvolutionOptions& options) {
    const SlidingWindow window = checkedWindow(node, x, options);
    const int groups = options.groups;
    require(options.features > 0, "node '{}': expected one feature or more, found {}", node, options.features);
    requireMatrixSide(node, options.features);
    require(groups > 0 && window.channels % groups == 0 && options.features % groups == 0,
            "node '{}': {} groups cannot have equal shares of {} channels and {} features", node, groups,
            window.channels, options.features);
    const ConvolutionProblem problem{.type = x.type(),
                                     .window = window,
                                     .groups = groups,
                                     .groupChannels = window.channels / groups,
                                     .groupFeatures = static_cast<int>(options.features / groups),
                                     .activation = options.activation};
    requireMatrixSide(node, problem.depth());
    if (options.batchNorm) checkBatchNorm(*options.batchNorm);
    return problem;
}

/// Derives inference's parameters from PyTorch's. Batch norm multiplies by weight / sqrt(running_var + epsilon),
/// which the filters take in, and what is left of it joins the bias.
class FoldedParameters {
public:
    FoldedParameters(std::string_view name, const ConvolutionProblem& problem, std::optional<BatchNorm> norm)
        : name_(name), problem_(problem), norm_(std::move(norm)) {}

    /// Without a stored weight, each filter is a one.
    Value filters(Graph graph, const std::optional<TensorShape>& storedShape) const {
        const bool isStored = storedShape.has_value();
        Derivation derivation = fromNorm({".weight", ".running_var"});
        if (storedShape) derivation.sources.push_back({name_ + ".weight", *storedShape});
        derivation.compute = [*this, isStored](Tensors stored) {
            return arrange(isStored ? stored.back() : std::vector<float>(features(), 1), stored);
        };
        const std::string name = name_ + ".filters";
        return graph.weight(name, problem_.type, {features(), problem_.filterStride()},
                            {.parts = {{.name = name, .rows = features(), .derivation = std::move(derivation)}},
                             .deviation = 1 / std::sqrt(static_cast<float>(problem_.depth()))});
    }

    std::optional<Value> bias(Graph graph, bool isStored) const {
        if (!norm_)
            return isStored ? std::optional{graph.weight(name_ + ".bias", DType::F32, {features()})} : std::nullopt;
        Derivation derivation = fromNorm({".weight", ".running_var", ".running_mean", ".bias"});
        if (isStored) derivation.sources.push_back({name_ + ".bias", {features()}});
        derivation.compute = [*this, isStored](Tensors stored) {
            std::vector<float> shifts(features());
            for (std::size_t i = 0; i < shifts.size(); ++i) {
                const double centred = (isStored ? double{stored.back()[i]} : 0) - stored[2][i];
                shifts[i] = static_cast<float>(centred * scaleOf(i, stored) + stored[3][i]);
            }
            return shifts;
        };
        const std::string name = name_ + ".shift";
        return graph.weight(name, DType::F32, {features()},
                            {.parts = {{.name = name, .rows = features(), .derivation = std::move(derivation)}}});
    }

private:
    std::int64_t features() const { return problem_.features(); }

    Derivation fromNorm(const std::vector<std::string>& endings) const {
        if (!norm_) return {};
        Derivation derivation{.settings = {norm_->epsilon}};
        for (const std::string& ending : endings) derivation.sources.push_back({norm_->name + ending, {features()}});
        return derivation;
    }

    double scaleOf(std::size_t feature, Tensors stored) const {
        return norm_ ? stored[0][feature] / std::sqrt(double{stored[1][feature]} + norm_->epsilon) : 1;
    }

    /// From [features, channels, pixels], as the kernels take them.
    std::vector<float> arrange(const std::vector<float>& weight, Tensors stored) const {
        const std::size_t channels = problem_.groupChannels;
        const std::size_t pixels = problem_.depth() / channels;
        std::vector<float> filters(features() * problem_.filterStride());
        for (std::size_t feature = 0; std::cmp_less(feature, features()); ++feature) {
            const double scale = scaleOf(feature, stored);
            const float* const from = &weight[feature * channels * pixels];
            float* const to = &filters[feature * problem_.filterStride()];
            for (std::size_t pixel = 0; pixel < pixels; ++pixel) {
                for (std::size_t channel = 0; channel < channels; ++channel)
                    to[pixel * channels + channel] = static_cast<float>(from[channel * pixels + pixel] * scale);
            }
        }
        return filters;
    }

    std::string name_;
    ConvolutionProblem problem_;
    std::optional<BatchNorm> norm_;
};

Launch launchOf(NodeSetup& node, const ConvolutionProblem& sizes, const ConvolutionOperands& operands,
                const TensorShape& shape) {
    if (operands.residual) node.require("the residual", *operands.residual, sizes.type, shape);
    const bool arranges = operands.isStoredLayout;
    const Slot arranged = arranges ? node.scratch(sizes.type, {sizes.features(), sizes.filterStride()}) : Slot{};
    return [=, x = node.read(operands.x), filters = node.read(operands.filters), bias = node.read(operands.bias),
            residual = node.read(operands.residual), y = node.output(sizes.type, shape)](const LaunchContext& at) {
        if (arranges) {
            kernels::run(at.context(), kernels::ArrangeProblem{sizes, kernels::FilterLayout::stored(sizes), at[filters],
                                                               at[arranged]});
        }
        ConvolutionProblem problem = sizes;
        problem.x = at[x];
        problem.filters = at[arranges ? arranged : filters];
        problem.bias = at.as<float>(bias);
        problem.residual = at[residual];
        problem.y = at[y];
        kernels::run(at.context(), problem);
    };
}

Value convolve(const std::string& name, ConvolutionProblem sizes, const ConvolutionOperands& operands,
               const TensorShape& shape) {
    const auto needsGradient = [](const std::optional<Value>& operand) { return operand && operand->needsGradient(); };
    const bool learns = needsGradient(operands.x) || needsGradient(operands.filters) || needsGradient(operands.bias) ||
                        needsGradient(operands.residual);
    // The gradient of any other activation needs the sum, so that is kept apart.
    const Activation apart = learns && !kernels::isReluOrNone(sizes.activation)
                                 ? std::exchange(sizes.activation, Activation::None)
                                 : Activation::None;
    const Value y = addNode(operands.x, name, [&](NodeSetup& node) { return launchOf(node, sizes, operands, shape); });
    if (learns) y.graph().defineGradient(y, convolutionGradient(sizes, operands, y));
    return apart == Activation::None ? y : activate(y, apart, name + ".activation");
}

/// With PyTorch's own weights, which training changes.
Value convolveUnfolded(const Value& x, const std::string& name, ConvolutionProblem sizes,
                       const ConvolutionOptions& options, const TensorShape& shape) {
    // He's initialization: an activation roughly halves the variance that reaches the next layer.
    const float variance = (options.activation == Activation::None ? 1.0F : 2.0F) / static_cast<float>(sizes.depth());
    ConvolutionOperands operands{
        x, x.graph().weight(name + ".weight", x.type(), storedShapeOf(x, sizes), {.deviation = std::sqrt(variance)}),
        true};
    if (options.bias)
        operands.bias = x.graph().weight(name + ".bias", DType::F32, {options.features}, {.deviation = 0});
    if (options.batchNorm) {
        sizes.activation = Activation::None;
        return normalizeBatch(convolve(name, sizes, operands, shape), *options.batchNorm, options.residual,
                              options.activation);
    }
    operands.residual = options.residual;
    return convolve(name, sizes, operands, shape);
}

}  // namespace

Value convolution(const Value& x, std::string_view name, const ConvolutionOptions& options) {
    const Graph graph = x.graph();
    const detail::GraphRollback rollback{graph};
    const ConvolutionProblem sizes = checkedProblem(name, x, options);
    const TensorShape shape = resultShape(x, sizes.window, options.features);
    if (graph.purpose() != Purpose::Inference) return convolveUnfolded(x, std::string{name}, sizes, options, shape);

    const FoldedParameters folded{name, sizes, options.batchNorm};
    return convolve(std::string{name}, sizes,
                    {.x = x,
                     .filters = folded.filters(graph, storedShapeOf(x, sizes)),
                     .bias = folded.bias(graph, options.bias),
                     .residual = options.residual},
                    shape);
}

Value batchNorm(const Value& x, const BatchNorm& norm, Activation activation) {
    const Graph graph = x.graph();
    const detail::GraphRollback rollback{graph};
    checkBatchNorm(norm);
    requireRows(norm.name, "the input", x);
    requireMatrixSide(norm.name, x.shape().width());
    require(x.shape().rows() <= windowLimit, "node '{}': the input has more than 2^30 rows", norm.name);
    if (graph.purpose() != Purpose::Inference) return normalizeBatch(x, norm, std::nullopt, activation);

    // It is a depthwise convolution, with each row an image of one pixel.
    const auto channels = static_cast<int>(x.shape().width());
    const ConvolutionProblem sizes{.type = x.type(),
                                   .window = {static_cast<int>(x.shape().rows()), channels},
                                   .groups = channels,
                                   .groupChannels = 1,
                                   .groupFeatures = 1,
                                   .activation = activation};
    const FoldedParameters folded{norm.name, sizes, norm};
    return convolve(norm.name, sizes,
                    {.x = x, .filters = folded.filters(graph, std::nullopt), .bias = folded.bias(graph, false)},
                    x.shape());
}

}  // namespace keel
