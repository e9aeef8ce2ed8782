#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "Devices/Cuda/Launch.cuh"

namespace keel::kernels {

/// Divides numbers below 2^31 with a multiplication.
class Divisor {
public:
    explicit Divisor(std::int64_t value)
        : shift_(std::bit_width(static_cast<std::uint32_t>(value - 1))),
          multiplier_(static_cast<std::uint32_t>((((std::int64_t{1} << shift_) - value) << 32) / value + 1)) {}

    __device__ int quotientOf(int number) const { return (__umulhi(number, multiplier_) + number) >> shift_; }

private:
    std::uint32_t shift_;
    std::uint32_t multiplier_;
};

/// Which part of a ragged batch each block of a launch works on.
struct BlockMap {
    struct Place {
        int part;
        int block;  ///< Within the part.
    };

    const unsigned* firstBlocks;
    int parts;
    unsigned blocksEach;  ///< Zero if the parts differ.

    __device__ Place find() const {
        if (blocksEach != 0)
            return {static_cast<int>(blockIdx.x / blocksEach), static_cast<int>(blockIdx.x % blocksEach)};
        int low = 0;
        for (int high = parts; high - low > 1;) {
            const int middle = (low + high) / 2;
            (__ldg(firstBlocks + middle) <= blockIdx.x ? low : high) = middle;
        }
        return {low, static_cast<int>(blockIdx.x - __ldg(firstBlocks + low))};
    }
};

struct BlockCounts {
    std::vector<unsigned> firstBlocks;
    std::int64_t total = 0;
    std::int64_t each = 0;

    void add(std::int64_t blocks) {
        each = firstBlocks.empty() || blocks == each ? blocks : 0;
        firstBlocks.push_back(static_cast<unsigned>(total));
        total += blocks;
    }

    BlockMap map(const unsigned* firstBlocksOnGpu) const {
        return {firstBlocksOnGpu, static_cast<int>(firstBlocks.size()), static_cast<unsigned>(each)};
    }
};

}  // namespace keel::kernels
