module;

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Compute/SplitMix.h"
#include "Kernels/Pointwise/Dropout.h"

module Keel.Operations;

import Keel.Kernels;
import :Rules;
import :Support;

namespace keel {
namespace {

Value filled(Graph graph, DType type, const TensorShape& shape, float number) {
    const Value one =
        graph.constant(formatted("gradients.{}", number), DType::F32, {}, std::as_bytes(std::span{&number, 1}));
    return broadcast(cast(one, type), shape);
}

std::uint64_t hashOf(std::string_view name) {
    std::uint64_t hash = 0;
    for (const char letter : name) hash = splitMix(hash, static_cast<unsigned char>(letter));
    return hash;
}

/// It is its own gradient, so the mask is drawn again and never stored.
Value drop(const Value& x, float rate, std::uint64_t stream, std::string_view name) {
    const Value y = addNode(x, name, [&](NodeSetup& node) -> Launch {
        requireFloating(node, "the input", x);
        return [=, in = node.read(x), seed = node.read(x.graph().input(dropoutSeedName, DType::I64, {1})),
                out = node.output(x.type(), x.shape())](const LaunchContext& at) {
            kernels::run(at.context(), kernels::DropoutProblem{x.type(), x.shape().elements(), rate, stream,
                                                               at.as<std::uint64_t>(seed), at[in], at[out]});
        };
    });
    return withGradient(y, [=](Backward& pass, const Value& dy) { pass.add(x, drop(dy, rate, stream, "dropout")); });
}

}  // namespace

std::vector<Value> gradients(const Value& loss, const std::vector<Value>& by, const GradientOptions& options) {
    return detail::differentiate(loss, by, options,
                                 {.add = [](const Value& a, const Value& b) { return a + b; },
                                  .cast = [](const Value& x, DType type) { return cast(x, type); },
                                  .filled = filled});
}

Value stopGradient(const Value& x, std::string_view name) {
    Value same = reshape(x, x.shape(), name);
    x.graph().defineNoGradient(same);
    return same;
}

Value dropout(const Value& x, float rate, std::string_view name) {
    require(rate >= 0 && rate <= 1, "node '{}': expected a rate from 0 to 1, found {}", name, rate);
    return x.graph().purpose() == Purpose::Training && rate > 0 ? drop(x, rate, hashOf(name), name) : x;
}

}  // namespace keel
