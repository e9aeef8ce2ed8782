module;

#include <cmath>
#include <functional>
#include <numbers>
#include <optional>
#include <string_view>
#include <vector>

#include "Kernels/Pointwise/ActivationGradient.h"

module Keel.Operations;

import Keel.Kernels;
import :PointwiseRules;
import :Rules;
import :Support;

namespace keel {
namespace {

/// Nothing for a step function.
std::optional<Value> unaryGradient(Unary function, const Value& x, const Value& y, const Value& dy) {
    switch (function) {
        case Unary::Negate: return -dy;
        case Unary::Abs: return dy * unary(x, Unary::Sign);
        case Unary::Sign:
        case Unary::Floor:
        case Unary::Round: break;
        case Unary::Sqrt: return dy / (2 * y);
        case Unary::Rsqrt: return dy * (-0.5 * y) / x;
        case Unary::Exp: return dy * y;
        case Unary::Log: return dy / x;
        case Unary::Sin: return dy * unary(x, Unary::Cos);
        case Unary::Cos: return dy * -unary(x, Unary::Sin);
        case Unary::Erf: return dy * (2 * std::numbers::inv_sqrtpi * unary(x * -x, Unary::Exp));
        case Unary::Sigmoid: return dy * (y * (1 - y));
        case Unary::Tanh: return activationGradient(x, dy, Activation::Tanh);
        // The result tells as much as x does, and the next layer keeps it anyway.
        case Unary::Relu: return activationGradient(y, dy, Activation::Relu);
        case Unary::Gelu: return activationGradient(x, dy, Activation::Gelu);
        case Unary::GeluTanh: return activationGradient(x, dy, Activation::GeluTanh);
        case Unary::Silu: return activationGradient(x, dy, Activation::Silu);
    }
    return std::nullopt;
}

/// A power of zero is constant, even at a base of zero.
Value baseGradient(const Value& base, const ValueOrNumber& exponent, const Value& dy) {
    if (!exponent.value) {
        return exponent.number == 0 ? where(dy, 0, 0)
                                    : dy * (exponent * binary(base, Binary::Power, exponent.number - 1));
    }
    return where(*exponent.value, dy * (exponent * binary(base, Binary::Power, exponent - 1)), 0);
}

/// Zero's powers are constant too.
Value exponentGradient(const ValueOrNumber& base, const Value& y, const Value& dy) {
    if (!base.value) return base.number == 0 ? where(dy, 0, 0) : dy * (y * std::log(base.number));
    return where(*base.value, dy * (y * unary(*base.value, Unary::Log)), 0);
}

/// Of a minimum or a maximum. The two share a tie equally.
Value winnerGradient(const ValueOrNumber& own, Binary loses, const ValueOrNumber& other, const Value& dy) {
    return where(binary(own, loses, other), 0, where(binary(own, Binary::Equal, other), 0.5 * dy, dy));
}

/// In the result's shape, for the first operand or the second.
Value binaryGradient(Binary function, bool isFirst, const Value& own, const ValueOrNumber& other, const Value& y,
                     const Value& dy) {
    switch (function) {
        case Binary::Subtract: return isFirst ? dy : -dy;
        case Binary::Multiply: return dy * other;
        case Binary::Divide: return isFirst ? dy / other : dy * y / -own;
        case Binary::Power: return isFirst ? baseGradient(own, other, dy) : exponentGradient(other, y, dy);
        case Binary::Min: return winnerGradient(own, Binary::Greater, other, dy);
        case Binary::Max: return winnerGradient(own, Binary::Less, other, dy);
        default: return dy;
    }
}

}  // namespace

Value activationGradient(const Value& x, const Value& dy, Activation activation, bool gated) {
    return addNode(x, gated ? "gate" : "activate", [&](NodeSetup& node) -> Launch {
        const TensorShape shape = gated ? dy.shape() : TensorShape{dy.shape().elements()};
        const kernels::ActivationGradientProblem sizes{x.type(), shape.rows(), shape.width(), activation, gated};
        return [sizes, in = node.read(x), given = node.read(dy),
                dx = node.output(x.type(), x.shape())](const LaunchContext& at) {
            kernels::ActivationGradientProblem problem = sizes;
            problem.x = at[in];
            problem.dy = at[given];
            problem.dx = at[dx];
            kernels::run(at.context(), problem);
        };
    });
}

Value withUnaryGradient(const Value& y, const Value& x, Unary function) {
    return withGradient(y, [=](Backward& pass, const Value& dy) {
        const std::optional<Value> dx = unaryGradient(function, x, y, dy);
        dx ? pass.add(x, *dx) : pass.skip(x);
    });
}

Value withBinaryGradient(const Value& y, const ValueOrNumber& a, Binary function, const ValueOrNumber& b) {
    if (const bool compares = function >= Binary::Equal; compares) {
        y.graph().defineNoGradient(y);
        return y;
    }
    return withGradient(y, [=](Backward& pass, const Value& dy) {
        if (a.value && pass.wants(*a.value))
            addSummed(pass, *a.value, binaryGradient(function, true, *a.value, b, y, dy));
        if (b.value && pass.wants(*b.value))
            addSummed(pass, *b.value, binaryGradient(function, false, *b.value, a, y, dy));
    });
}

Value withWhereGradient(const Value& y, const Value& condition, const ValueOrNumber& a, const ValueOrNumber& b) {
    return withGradient(y, [=](Backward& pass, const Value& dy) {
        pass.skip(condition);
        if (a.value && pass.wants(*a.value)) addSummed(pass, *a.value, where(condition, dy, 0));
        if (b.value && pass.wants(*b.value)) addSummed(pass, *b.value, where(condition, 0, dy));
    });
}

Value withGateGradient(const Value& y, const Value& x, Activation activation) {
    return withGradient(
        y, [=](Backward& pass, const Value& dy) { pass.add(x, activationGradient(x, dy, activation, true)); });
}

}  // namespace keel
