module;

#include <functional>
#include <optional>
#include <string_view>

#include "Common/Format.h"
#include "Kernels/Pointwise/Pointwise.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;

namespace keel {
namespace {

Value pointwise(const Value& x, std::string_view name, Activation activation, bool gated,
                const std::optional<Value>& addend) {
    return addNode(x, name, [&](NodeSetup& node) -> Launch {
        requireRows(node, "the input", x);
        if (gated && x.shape().width() % 2 != 0) {
            node.refuse(formatted("expected an even width, found {}", toString(x.shape())));
        }
        const TensorShape shape = x.shape().withWidth(x.shape().width() / (gated ? 2 : 1));
        if (addend) node.require("the addend", *addend, x.type(), shape);
        return [=, in = node.read(x), added = node.read(addend),
                y = node.output(x.type(), shape)](const LaunchContext& at) {
            kernels::run(at.context(), kernels::PointwiseProblem{.type = x.type(),
                                                                 .rows = shape.rows(),
                                                                 .width = shape.width(),
                                                                 .activation = activation,
                                                                 .gated = gated,
                                                                 .x = at[in],
                                                                 .addend = at[added],
                                                                 .y = at[y]});
        };
    });
}

}  // namespace

Value activate(const Value& x, Activation activation, std::string_view name) {
    return pointwise(x, name, activation, false, std::nullopt);
}

Value gate(const Value& x, Activation activation, std::string_view name) {
    return pointwise(x, name, activation, true, std::nullopt);
}

Value add(const Value& x, const Value& addend, std::string_view name) {
    return pointwise(x, name, Activation::None, false, addend);
}

}  // namespace keel
