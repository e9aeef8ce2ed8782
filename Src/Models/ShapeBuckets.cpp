module;

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

module Keel.Models;

import :ShapeBuckets;

namespace keel {

std::int64_t cheapPaddingOn(const DeviceSpec& target) noexcept {
    return target.type == DeviceType::Cpu ? 16 : 256;
}

ShapeBucket ShapeBuckets::holding(std::int64_t rows) const {
    return *std::min(std::ranges::lower_bound(buckets_, rows, {}, &ShapeBucket::rows), buckets_.end() - 1);
}

ShapeBucket ShapeBuckets::nextPass(std::int64_t rows, std::int64_t cheapPadding) const {
    const ShapeBucket bucket = holding(rows);
    const std::size_t step = bucket.graph - buckets_.front().graph;
    return bucket.rows - rows > cheapPadding && step > 0 ? buckets_[step - 1] : bucket;
}

std::int64_t ShapeBuckets::sizeAfter(std::int64_t rows, Spacing spacing) noexcept {
    const int sizesPerDoubling = spacing == Spacing::Doubling || rows < 16 ? 1 : rows < 128 ? 2 : 4;
    return rows + static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(rows))) / sizesPerDoubling;
}

}  // namespace keel
