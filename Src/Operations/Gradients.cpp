module;

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"

module Keel.Operations;

namespace keel {
namespace {

Value filled(Graph graph, DType type, const TensorShape& shape, float number) {
    const Value one =
        graph.constant(formatted("gradients.{}", number), DType::F32, {}, std::as_bytes(std::span{&number, 1}));
    return broadcast(cast(one, type), shape);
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

}  // namespace keel
