module;

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

module Keel.Operations;

import :Rules;

namespace keel {

Value withGradient(const Value& y, const std::function<void(Backward& pass, const Value& dy)>& rule) {
    y.graph().defineGradient(y, [y, rule](Backward& pass) { rule(pass, pass.of(y)); });
    return y;
}

DType gradientTypeOf(const Value& value) {
    return value.weightLayout() ? DType::F32 : value.type();
}

Value inType(const Value& x, DType type) {
    return x.type() == type ? x : cast(x, type);
}

void addSummed(Backward& pass, const Value& operand, const Value& gradient) {
    if (!pass.wants(operand)) return;
    const TensorShape& shape = operand.shape();
    ReduceOptions repeats{.fp32Output = gradientTypeOf(operand) == DType::F32};
    for (int axis = -gradient.shape().rank(); axis < 0; ++axis) {
        const bool isOne = axis < -shape.rank() || shape[shape.rank() + axis] == 1;
        if (isOne && gradient.shape().extents().end()[axis] != 1) repeats.axes.push_back(axis);
    }
    const Value sum = repeats.axes.empty() ? gradient : reduce(gradient, Reduction::Sum, repeats, "sum");
    pass.add(operand, sum.shape() == shape ? sum : reshape(sum, shape));
}

}  // namespace keel
