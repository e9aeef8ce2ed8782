module;

#include <algorithm>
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

#include "Common/Format.h"
#include "Common/Require.h"
#include "Kernels/Convolution/Convolution.h"
#include "Kernels/Convolution/WindowPool.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;

namespace keel {
namespace {

using kernels::ConvolutionProblem;
using kernels::SlidingWindow;
using kernels::windowLimit;
using Tensors = std::span<const std::vector<float>>;

void requireImages(std::string_view node, const Value& x) {
    const std::span extents = x.shape().extents();
    if (isFloating(x.type()) && (extents.size() == 3 || extents.size() == 4) &&
        std::ranges::min(extents.subspan(1)) > 0)
        return;
    refuse("node '{}': expected signals of three axes or images of four, in fp32, bf16 or fp16; found {} {}", node,
           toString(x.type()), toString(x.shape()));
}

/// For the side of the options that is called `axis`.
kernels::WindowAxis checkedAxis(std::string_view node, std::int64_t inputs, const ConvolutionOptions& options,
                                int Sides::* axis) {
    const int size = options.size.*axis;
    const int stride = options.stride.*axis;
    const int padding = options.padding.*axis;
    const int dilation = options.dilation.*axis;
    require(
        std::min({size, stride, dilation}) > 0 && padding >= 0,
        "node '{}': expected a size, a stride and a dilation of one or more, and no negative padding; found {}, {}, "
        "{} and {}",
        node, size, stride, dilation, padding);
    const std::int64_t padded = inputs + 2 * std::int64_t{padding};
    const std::int64_t span = std::int64_t{size - 1} * dilation + 1;
    require(padded <= windowLimit, "node '{}': a padded side is past 2^30", node);
    require(span <= padded, "node '{}': a window that spans {} does not fit a side of {}, padding included", node, span,
            padded);
    return {static_cast<int>(inputs), static_cast<int>((padded - span) / stride + 1), size, stride, padding, dilation};
}

SlidingWindow checkedWindow(std::string_view node, const Value& x, const ConvolutionOptions& options) {
    requireImages(node, x);
    const TensorShape& shape = x.shape();
    const std::span sides = shape.extents().subspan(options.channelsFirst ? 2 : 1, shape.rank() - 2);
    const std::int64_t channels = options.channelsFirst ? shape[1] : shape.width();
    for (const Sides& pair : {options.size, options.stride, options.padding, options.dilation}) {
        require(sides.size() == 2 || pair.height == pair.width,
                "node '{}': a signal has one axis to slide along, found a pair of {} and {}", node, pair.height,
                pair.width);
    }
    const auto down = sides.size() == 2 ? checkedAxis(node, sides[0], options, &Sides::height) : kernels::WindowAxis{};
    const auto across = checkedAxis(node, sides.back(), options, &Sides::width);
    const std::int64_t pixels = std::int64_t{down.inputs + 2 * down.padding} * (across.inputs + 2 * across.padding);
    require(channels <= windowLimit / pixels, "node '{}': a padded image has more than 2^30 elements", node);
    require(shape[0] <= windowLimit / down.outputs / across.outputs, "node '{}': the result has more than 2^30 pixels",
            node);
    return {static_cast<int>(shape[0]), static_cast<int>(channels), down, across, options.channelsFirst};
}

TensorShape resultShape(const Value& x, const SlidingWindow& window, std::int64_t features) {
    if (x.shape().rank() == 3) return {window.images, window.across.outputs, features};
    return {window.images, window.down.outputs, window.across.outputs, features};
}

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
    return problem;
}

/// Derives a convolution's parameters from PyTorch's. Batch norm multiplies by weight / sqrt(running_var + epsilon),
/// which the filters take in, and what is left of it joins the bias.
class Parameters {
public:
    Parameters(std::string_view name, const ConvolutionProblem& problem, std::optional<BatchNorm> norm)
        : name_(name), problem_(problem), norm_(std::move(norm)) {
        require(!norm_ || (norm_->epsilon >= 0 && std::isfinite(norm_->epsilon)),
                "node '{}': expected an epsilon that is finite and not negative", name);
    }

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

struct Operands {
    Value x;
    Value filters;
    std::optional<Value> bias;
    std::optional<Value> residual;
};

Launch convolve(NodeSetup& node, const ConvolutionProblem& sizes, const Operands& operands, const TensorShape& shape) {
    if (operands.residual) node.require("the residual", *operands.residual, sizes.type, shape);
    return [sizes, x = node.read(operands.x), filters = node.read(operands.filters), bias = node.read(operands.bias),
            residual = node.read(operands.residual), y = node.output(sizes.type, shape)](const LaunchContext& at) {
        ConvolutionProblem problem = sizes;
        problem.x = at[x];
        problem.filters = at[filters];
        problem.bias = at.as<float>(bias);
        problem.residual = at[residual];
        problem.y = at[y];
        kernels::run(at.context(), problem);
    };
}

Value poolWindows(const Value& x, const WindowOptions& options, bool averages, std::string_view name) {
    return addNode(x, name, [&](NodeSetup& node) -> Launch {
        const SlidingWindow window = checkedWindow(
            name, x,
            {.size = options.size, .stride = options.stride.value_or(options.size), .padding = options.padding});
        for (const kernels::WindowAxis& axis : {window.down, window.across}) {
            require(axis.padding <= axis.size / 2, "node '{}': a padding of {} is more than half of a size of {}", name,
                    axis.padding, axis.size);
        }
        return [window, averages, type = x.type(), in = node.read(x),
                y = node.output(x.type(), resultShape(x, window, window.channels))](const LaunchContext& at) {
            kernels::run(at.context(), kernels::WindowPoolProblem{type, window, averages, at[in], at[y]});
        };
    });
}

}  // namespace

Value convolution(const Value& x, std::string_view name, const ConvolutionOptions& options) {
    return addNode(x, name, [&](NodeSetup& node) {
        const ConvolutionProblem problem = checkedProblem(name, x, options);
        const Parameters parameters{name, problem, options.batchNorm};
        return convolve(node, problem,
                        {x, parameters.filters(x.graph(), storedShapeOf(x, problem)),
                         parameters.bias(x.graph(), options.bias), options.residual},
                        resultShape(x, problem.window, options.features));
    });
}

// It is a depthwise convolution, with each row an image of one pixel.
Value batchNorm(const Value& x, const BatchNorm& norm, Activation activation) {
    return addNode(x, norm.name, [&](NodeSetup& node) {
        requireRows(node, "the input", x);
        requireMatrixSide(norm.name, x.shape().width());
        if (x.shape().rows() > windowLimit) node.refuse("the input has more than 2^30 rows");
        const auto channels = static_cast<int>(x.shape().width());
        const ConvolutionProblem problem{.type = x.type(),
                                         .window = {static_cast<int>(x.shape().rows()), channels},
                                         .groups = channels,
                                         .groupChannels = 1,
                                         .groupFeatures = 1,
                                         .activation = activation};
        const Parameters parameters{norm.name, problem, norm};
        return convolve(node, problem,
                        {x, parameters.filters(x.graph(), std::nullopt), parameters.bias(x.graph(), false)}, x.shape());
    });
}

Value maxPool(const Value& x, const WindowOptions& options, std::string_view name) {
    return poolWindows(x, options, false, name);
}

Value averagePool(const Value& x, const WindowOptions& options, std::string_view name) {
    return poolWindows(x, options, true, name);
}

Value globalPool(const Value& x, Pooling pooling, std::string_view name) {
    const SlidingWindow window = checkedWindow(name, x, {});
    const int places = window.down.inputs * window.across.inputs;
    if (window.images == 0) return reshape(x, {0, window.channels}, name);
    std::vector<std::int32_t> offsets(window.images + 1);
    for (int image = 0; image <= window.images; ++image) offsets[image] = image * places;

    Graph graph = x.graph();
    const detail::GraphRollback rollback{graph};
    const Value bounds = graph.constant(formatted("offsets({} x {})", window.images, places), DType::I32,
                                        {std::ssize(offsets)}, std::as_bytes(std::span{offsets}));
    return pool(x, bounds, {.poolings = {pooling}}, name);
}

}  // namespace keel
