module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "Common/Require.h"

module Keel.Operations;

import :Support;

namespace keel {

Value addNode(const Value& operand, std::string_view name, const Operator& setup) {
    return operand.graph().add(name, setup).front();
}

bool targetsCuda(const NodeSetup& node) {
    return node.target().type == DeviceType::Cuda;
}

void requireRows(const NodeSetup& node, std::string_view role, const Value& value) {
    requireRows(node.name(), role, value);
}

void requireRows(std::string_view node, std::string_view role, const Value& value) {
    if (isFloating(value.type()) && value.shape().rank() > 0 && value.shape().width() > 0) return;
    refuse("node '{}': expected {} to be rows of fp32, bf16 or fp16, found {} {}", node, role, toString(value.type()),
           toString(value.shape()));
}

void requireFloating(const NodeSetup& node, std::string_view role, const Value& value) {
    if (isFloating(value.type())) return;
    refuse("node '{}': expected {} to be fp32, bf16 or fp16, found {} {}", node.name(), role, toString(value.type()),
           toString(value.shape()));
}

int axisOf(std::string_view node, const TensorShape& shape, int axis) {
    if (axis < -shape.rank() || axis >= shape.rank()) {
        refuse("node '{}': {} has no axis {}", node, toString(shape), axis);
    }
    return axis < 0 ? axis + shape.rank() : axis;
}

std::optional<TensorShape> broadcastOf(const TensorShape& a, const TensorShape& b) {
    if (a.rank() < b.rank()) return broadcastOf(b, a);
    std::vector extents(a.extents().begin(), a.extents().end());
    for (int axis = 0; axis < b.rank(); ++axis) {
        std::int64_t& extent = extents[axis + a.rank() - b.rank()];
        if (extent == 1) extent = b[axis];
        if (b[axis] != 1 && b[axis] != extent) return std::nullopt;
    }
    return TensorShape{extents};
}

void requireMatrixSide(std::string_view node, std::int64_t side) {
    require(side <= 1 << 28, "node '{}': the weight has a side past 2^28", node);
}

void requireIndices(const NodeSetup& node, std::string_view role, const Value& value, std::int64_t rows) {
    if (value.type() != DType::I32 || value.shape().elements() != rows) node.require(role, value, DType::I32, {rows});
}

int countSequences(const NodeSetup& node, const Value& offsets) {
    const std::int64_t count =
        std::clamp<std::int64_t>(offsets.shape().elements() - 1, 1, std::numeric_limits<int>::max() - 1);
    requireIndices(node, "the offsets", offsets, count + 1);
    return static_cast<int>(count);
}

}  // namespace keel
