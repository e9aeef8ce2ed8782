/// What convolution, batch norm and pooling share.
module;

#include <cstdint>
#include <optional>
#include <string_view>

#include "Kernels/Convolution/Arrange.h"

module Keel.Operations:Windows;

import Keel.Graph;
import :Convolution;

namespace keel {

/// Refuses unless x is signals or images that this window can slide over.
kernels::SlidingWindow checkedWindow(std::string_view node, const Value& x, const ConvolutionOptions& options);

TensorShape resultShape(const Value& x, const kernels::SlidingWindow& window, std::int64_t features);

/// The gradient of an input takes a thread for each pixel, and they are counted in 32 bits.
void requireFewPixels(const NodeSetup& node, const kernels::SlidingWindow& window);

struct ConvolutionOperands {
    Value x;
    Value filters;
    /// Whether the filters are PyTorch's weight, which is arranged at each run. Otherwise they were as they loaded.
    bool isStoredLayout = false;
    std::optional<Value> bias;
    std::optional<Value> residual;
};

/// For a convolution with ReLU or no activation.
GradientRule convolutionGradient(const kernels::ConvolutionProblem& sizes, const ConvolutionOperands& operands,
                                 const Value& y);

/// Refuses an epsilon or a momentum that is out of range.
void checkBatchNorm(const BatchNorm& norm);

/// activation(batchNorm(x) + residual), with nothing folded, for training and validation.
Value normalizeBatch(const Value& x, const BatchNorm& norm, const std::optional<Value>& residual,
                     Activation activation);

}  // namespace keel
