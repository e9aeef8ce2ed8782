module;

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Kernels/Pointwise/Binary.h"
#include "Kernels/Pointwise/Pointwise.h"
#include "Kernels/Pointwise/Unary.h"

module Keel.Operations;

import Keel.Kernels;
import :PointwiseRules;
import :Rules;
import :Support;

namespace keel {
namespace {

Launch mapElements(NodeSetup& node, const Value& x, std::optional<Unary> function, DType type) {
    return [sizes = kernels::UnaryProblem{x.type(), type, function, x.shape().elements()}, in = node.read(x),
            y = node.output(type, x.shape())](const LaunchContext& at) {
        kernels::UnaryProblem problem = sizes;
        problem.x = at[in];
        problem.y = at[y];
        kernels::run(at.context(), problem);
    };
}

kernels::BinaryProblem::Operand operandOf(const ValueOrNumber& operand) {
    return {.shape = operand.value ? operand.value->shape() : TensorShape{}, .number = operand.number};
}

Value combineElements(std::optional<Binary> function, const ValueOrNumber& a, const ValueOrNumber& b,
                      const ValueOrNumber& condition, std::string_view name) {
    std::vector<Value> values;
    for (const ValueOrNumber* operand : {&condition, &a, &b}) {
        if (operand->value) values.push_back(*operand->value);
    }
    require(!values.empty(), "node '{}': expected an operand that is a value, found only numbers", name);

    return addNode(values.front(), name, [&](NodeSetup& node) -> Launch {
        kernels::BinaryProblem sizes{values.front().type(), {},           function,
                                     operandOf(a),          operandOf(b), operandOf(condition)};
        for (const Value& value : values) {
            requireFloating(node, "the operands", value);
            if (value.type() != sizes.type) {
                node.refuse(formatted("expected operands of one type, found {} and {}: cast one", toString(sizes.type),
                                      toString(value.type())));
            }
            const std::optional<TensorShape> shape = broadcastOf(sizes.shape, value.shape());
            if (!shape) {
                node.refuse(
                    formatted("the shapes {} and {} do not broadcast", toString(sizes.shape), toString(value.shape())));
            }
            sizes.shape = *shape;
        }
        return [sizes, left = node.read(a.value), right = node.read(b.value), chooser = node.read(condition.value),
                y = node.output(sizes.type, sizes.shape)](const LaunchContext& at) {
            kernels::BinaryProblem problem = sizes;
            problem.a.data = at[left];
            problem.b.data = at[right];
            problem.condition.data = at[chooser];
            problem.y = at[y];
            kernels::run(at.context(), problem);
        };
    });
}

}  // namespace

Value unary(const Value& x, Unary function, std::string_view name) {
    const Value y = addNode(x, name, [&](NodeSetup& node) {
        requireFloating(node, "the input", x);
        return mapElements(node, x, function, x.type());
    });
    return withUnaryGradient(y, x, function);
}

Value binary(const ValueOrNumber& a, Binary function, const ValueOrNumber& b, std::string_view name) {
    // A general power costs far more than the memory that it touches.
    if (function == Binary::Power && !b.value && b.number == 2) return binary(a, Binary::Multiply, a, name);
    return withBinaryGradient(combineElements(function, a, b, 0.0, name), a, function, b);
}

Value where(const Value& condition, const ValueOrNumber& a, const ValueOrNumber& b, std::string_view name) {
    return withWhereGradient(combineElements(std::nullopt, a, b, condition, name), condition, a, b);
}

Value cast(const Value& x, DType type, std::string_view name) {
    require(x.weightLayout().value_or(WeightLayout{}).quantization == Quantization::None,
            "node '{}': a quantized weight cannot be cast", name);
    if (x.type() == type) return reshape(x, x.shape(), name);
    const Value y = addNode(x, name, [&](NodeSetup& node) {
        for (const DType side : {x.type(), type}) {
            if (isFloating(side) || side == DType::I32 || side == DType::U8) continue;
            node.refuse(formatted("expected fp32, bf16, fp16, int32 or uint8, found {}", toString(side)));
        }
        return mapElements(node, x, std::nullopt, type);
    });
    return withGradient(y, [x](Backward& pass, const Value& dy) { pass.add(x, dy); });
}

Value gate(const Value& x, Activation activation, std::string_view name) {
    const Value gated = addNode(x, name, [&](NodeSetup& node) -> Launch {
        requireRows(node, "the input", x);
        if (x.shape().width() % 2 != 0) node.refuse(formatted("expected an even width, found {}", toString(x.shape())));
        const TensorShape shape = x.shape().withWidth(x.shape().width() / 2);
        return [=, in = node.read(x), y = node.output(x.type(), shape)](const LaunchContext& at) {
            kernels::run(at.context(), kernels::PointwiseProblem{.type = x.type(),
                                                                 .rows = shape.rows(),
                                                                 .width = shape.width(),
                                                                 .activation = activation,
                                                                 .gated = true,
                                                                 .x = at[in],
                                                                 .y = at[y]});
        };
    });
    return withGateGradient(gated, x, activation);
}

Value activate(const Value& x, Activation activation, std::string_view name) {
    switch (activation) {
        case Activation::Relu: return unary(x, Unary::Relu, name);
        case Activation::Gelu: return unary(x, Unary::Gelu, name);
        case Activation::GeluTanh: return unary(x, Unary::GeluTanh, name);
        case Activation::Silu: return unary(x, Unary::Silu, name);
        case Activation::Tanh: return unary(x, Unary::Tanh, name);
        case Activation::None: break;
    }
    return reshape(x, x.shape(), name);
}

Value add(const Value& x, const Value& addend, std::string_view name) {
    return binary(x, Binary::Add, addend, name);
}

Value operator-(const Value& x) {
    return unary(x, Unary::Negate, "negate");
}

Value operator+(const ValueOrNumber& a, const ValueOrNumber& b) {
    return binary(a, Binary::Add, b, "add");
}

Value operator-(const ValueOrNumber& a, const ValueOrNumber& b) {
    return binary(a, Binary::Subtract, b, "subtract");
}

Value operator*(const ValueOrNumber& a, const ValueOrNumber& b) {
    return binary(a, Binary::Multiply, b, "multiply");
}

Value operator/(const ValueOrNumber& a, const ValueOrNumber& b) {
    return binary(a, Binary::Divide, b, "divide");
}

}  // namespace keel
