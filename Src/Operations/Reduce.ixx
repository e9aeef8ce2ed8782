module;

#include <cstdint>
#include <string_view>
#include <vector>

#include "Kernels/Functions.h"

export module Keel.Operations:Reduce;

import Keel.Graph;

export namespace keel {

using keel::Reduction;

struct ReduceOptions {
    std::vector<int> axes;  ///< None means all. A negative axis counts from the last.
    bool keepAxes = false;  ///< Leaves them in the shape as ones, so that the result broadcasts against x.
    bool fp32Output = false;
};

/// The sum of no elements is zero. The other reductions refuse an empty axis.
Value reduce(const Value& x, Reduction reduction, const ReduceOptions& options = {}, std::string_view name = "reduce");

struct TopK {
    Value values;
    Value indices;  ///< int32
};

/// The k largest elements of each row, largest first. Of equal ones the earlier comes first, and NaN is above all.
TopK topK(const Value& x, std::int64_t k, std::string_view name = "topK");

/// The int32 index of the largest element along an axis, by the same rule. The result lacks that axis.
Value argMax(const Value& x, int axis = -1, std::string_view name = "argMax");

}  // namespace keel
