/// Layers that slide a window over signals of [count, length, channels] or images of [count, height, width, channels].
module;

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

export module Keel.Operations:Convolution;

import Keel.Graph;

export namespace keel {

/// A number for each axis of an image. One number serves both, and is all that a signal takes.
struct Sides {
    constexpr Sides(int both) noexcept : height(both), width(both) {}  // NOLINT(google-explicit-constructor)
    constexpr Sides(int down, int across) noexcept : height(down), width(across) {}

    int height;
    int width;
};

/// It loads `name`.weight, .bias, .running_mean and .running_var, and folds them into a scale and a shift. In
/// training it takes the batch's own mean and variance, and moves the running ones towards them.
struct BatchNorm {
    std::string name;
    float epsilon = 1e-5F;
    float momentum = 0.1F;  ///< The batch's share in the running statistics.
};

struct ConvolutionOptions {
    std::int64_t features = 0;
    Sides size = 1;
    Sides stride = 1;
    Sides padding = 0;  ///< Zeros, at both ends.
    Sides dilation = 1;
    int groups = 1;  ///< Each has an equal share of the channels and of the features.
    bool bias = true;
    std::optional<BatchNorm> batchNorm;  ///< In inference, folded into the weight and the bias as they load.
    std::optional<Value> residual;       ///< Added ahead of the activation, as residual networks do.
    Activation activation = Activation::None;
    /// Whether x has its channels on axis 1, as pixels usually come. The result has them last all the same.
    bool channelsFirst = false;
};

/// activation(batchNorm(x convolved + bias) + residual), with the parameters of PyTorch's Conv1d or Conv2d.
Value convolution(const Value& x, std::string_view name, const ConvolutionOptions& options);

/// Over the last axis, where no convolution comes first to take it in.
Value batchNorm(const Value& x, const BatchNorm& norm, Activation activation = Activation::None);

struct WindowOptions {
    Sides size = 2;
    std::optional<Sides> stride;  ///< By default, the size.
    Sides padding = 0;            ///< At both ends, and at most half of the size.
};

/// The largest value in each window.
Value maxPool(const Value& x, const WindowOptions& options = {}, std::string_view name = "maxPool");
/// The mean of each window, where padding counts as zeros.
Value averagePool(const Value& x, const WindowOptions& options = {}, std::string_view name = "averagePool");
/// [count, channels], from all the places of each image or signal.
Value globalPool(const Value& x, Pooling pooling = Pooling::Mean, std::string_view name = "globalPool");

}  // namespace keel
