module;

#include <string_view>
#include <vector>

export module Keel.Operations:Gradients;

import Keel.Graph;

export namespace keel {

/// Adds the backward pass to the loss's graph, and returns the gradient by each of these values. A weight's is fp32.
/// Throws std::invalid_argument, naming the node, if one on the way has no gradient.
std::vector<Value> gradients(const Value& loss, const std::vector<Value>& by, const GradientOptions& options = {});

/// The same values, which the backward pass takes for constants.
Value stopGradient(const Value& x, std::string_view name = "stopGradient");

/// The int64 input, of one element, that dropout draws from. Write another number to it for each step.
inline constexpr std::string_view dropoutSeedName = "dropout.seed";

/// In training, it zeroes each element with this probability and scales the rest up to match. Otherwise it returns x.
/// The seed, the name and an element's place fix its fate on any device, so each dropout needs a name of its own.
Value dropout(const Value& x, float rate, std::string_view name);

}  // namespace keel
