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

/// Finer sizes waste less on padding, and take longer to plan and record.
enum class Spacing : std::uint8_t {
    Doubling,
    Fine,  ///< From 16 rows two sizes to each doubling, and from 128 four.
};

/// Once a pass is limited by arithmetic, more rows of padding than this cost more than a further pass does.
std::int64_t cheapPaddingOn(const DeviceSpec& target) noexcept;

/// One graph at several sizes.
class ShapeBuckets {
public:
    /// Appends `build(rows)` to the graphs for each size. The smallest is a power of two, and the largest anything.
    template <class Build>
    ShapeBuckets(std::vector<Graph>& graphs, std::int64_t smallest, std::int64_t largest, const Build& build,
                 Spacing spacing = Spacing::Doubling) {
        for (std::int64_t rows = smallest; buckets_.empty() || buckets_.back().rows < largest;
             rows = sizeAfter(rows, spacing)) {
            buckets_.push_back({graphs.size(), rows < largest ? rows : largest});
            graphs.push_back(build(buckets_.back().rows));
        }
    }

    /// The smallest bucket that holds these rows, or else the largest.
    ShapeBucket holding(std::int64_t rows) const;
    /// The same for rows that may take several passes: the bucket below, if that one needs more padding than is cheap.
    ShapeBucket nextPass(std::int64_t rows, std::int64_t cheapPadding) const;

private:
    static std::int64_t sizeAfter(std::int64_t rows, Spacing spacing) noexcept;

    std::vector<ShapeBucket> buckets_;
};

}  // namespace keel
