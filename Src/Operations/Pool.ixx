module;

#include <optional>
#include <string_view>
#include <vector>

export module Keel.Operations:Pool;

import Keel.Graph;

export namespace keel {

struct PoolOptions {
    std::vector<Pooling> poolings{Pooling::Mean};  ///< Up to six, whose results lie side by side.
    bool unitLength = false;                       ///< Divides each whole result by its Euclidean length.
    bool fp32Output = false;
    /// An int32 for each sequence: how many of its first rows are left out. The rest keep their WeightedMean weights.
    std::optional<Value> skipped;
};

/// One row for each sequence, which owns the rows of x from int32 offsets[s] to offsets[s + 1]. An empty one gives
/// zeros.
Value pool(const Value& x, const Value& offsets, const PoolOptions& options, std::string_view name = "pool");

}  // namespace keel
