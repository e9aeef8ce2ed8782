module;

#include <cstddef>
#include <cstdint>
#include <vector>

module Keel.Models:ShapeBuckets;

import Keel.Graph;

namespace keel {

/// A graph of a plan, and the rows that inputs are padded to for it.
struct ShapeBucket {
    std::size_t graph = 0;
    std::int64_t rows = 0;
};

/// One graph at several sizes, each twice the last.
class ShapeBuckets {
public:
    /// Appends `build(rows)` to the graphs for each size. The largest need not be a double.
    template <class Build>
    ShapeBuckets(std::vector<Graph>& graphs, std::int64_t smallest, std::int64_t largest, const Build& build) {
        for (std::int64_t rows = smallest; buckets_.empty() || buckets_.back().rows < largest; rows *= 2) {
            buckets_.push_back({graphs.size(), rows < largest ? rows : largest});
            graphs.push_back(build(buckets_.back().rows));
        }
    }

    /// The smallest bucket that holds these rows, or else the largest.
    ShapeBucket holding(std::int64_t rows) const;
    /// The same for rows that may take several passes. Once a pass is limited by arithmetic, padding costs more than a
    /// further pass does, and this gives the bucket below.
    ShapeBucket nextPass(std::int64_t rows, const DeviceSpec& target) const;

private:
    std::vector<ShapeBucket> buckets_;
};

}  // namespace keel
