module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

module Keel.Models;

import :ShapeBuckets;

namespace keel {

ShapeBucket ShapeBuckets::holding(std::int64_t rows) const {
    return *std::min(std::ranges::lower_bound(buckets_, rows, {}, &ShapeBucket::rows), buckets_.end() - 1);
}

ShapeBucket ShapeBuckets::nextPass(std::int64_t rows, const DeviceSpec& target) const {
    const std::int64_t cheapPadding = target.type == DeviceType::Cpu ? 16 : 256;
    const ShapeBucket bucket = holding(rows);
    const std::size_t step = bucket.graph - buckets_.front().graph;
    return bucket.rows - rows > cheapPadding && step > 0 ? buckets_[step - 1] : bucket;
}

}  // namespace keel
