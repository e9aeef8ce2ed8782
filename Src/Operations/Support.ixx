/// What the operations share.
module;

#include <cstdint>
#include <optional>
#include <string_view>

module Keel.Operations:Support;

import Keel.Graph;
import :Norm;

namespace keel {

/// Adds a node with one output to the graph of `operand`.
Value addNode(const Value& operand, std::string_view name, const Operator& setup);

bool targetsCuda(const NodeSetup& node);

/// Refuses unless the operand is floating-point, with rows that are not empty.
void requireRows(const NodeSetup& node, std::string_view role, const Value& value);
void requireRows(std::string_view node, std::string_view role, const Value& value);

/// The same for a floating operand of any shape.
void requireFloating(const NodeSetup& node, std::string_view role, const Value& value);

/// The axis counted from the first. Refuses unless the shape has it.
int axisOf(std::string_view node, const TensorShape& shape, int axis);

/// The shape that both broadcast to, or nothing.
std::optional<TensorShape> broadcastOf(const TensorShape& a, const TensorShape& b);

/// Kernels count the bytes of a matrix's row, and its rows, in 32 bits.
void requireMatrixSide(std::string_view node, std::int64_t side);

/// Refuses unless the operand is an int32 for each of `rows`.
void requireIndices(const NodeSetup& node, std::string_view role, const Value& value, std::int64_t rows);

/// Refuses unless the operand is the int32 offsets of one sequence or more. Returns how many.
int countSequences(const NodeSetup& node, const Value& offsets);

struct NormParameters {
    Value gain;
    std::optional<Value> bias;
};

/// For a norm over `width` elements of x at a time.
NormParameters declareNorm(const Value& x, std::int64_t width, const Norm& norm);

struct NormSlots {
    Slot gain;
    Slot bias;
};

/// Declares them, and reads them.
NormSlots readNorm(NodeSetup& node, const Value& x, std::int64_t width, const Norm& norm);

}  // namespace keel
