/// What the operations share.
module;

#include <cstdint>
#include <string_view>

module Keel.Operations:Support;

import Keel.Graph;
import :Norm;

namespace keel {

/// Adds a node with one output to the graph of `operand`.
Value addNode(const Value& operand, std::string_view name, const Operator& setup);

bool targetsCuda(const NodeSetup& node);

/// Fails unless the operand is floating-point, with rows that are not empty.
void requireRows(const NodeSetup& node, std::string_view role, const Value& value);

/// Fails unless the operand is an int32 for each of `rows`.
void requireIndices(const NodeSetup& node, std::string_view role, const Value& value, std::int64_t rows);

/// Fails unless the operand is the int32 offsets of one sequence or more. Returns how many.
int countSequences(const NodeSetup& node, const Value& offsets);

struct NormSlots {
    Slot gain;
    Slot bias;
};

/// Declares and reads the parameters of a norm over `width` elements of x at a time.
NormSlots readNorm(NodeSetup& node, const Value& x, std::int64_t width, const Norm& norm);

}  // namespace keel
