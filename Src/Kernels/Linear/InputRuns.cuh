#pragma once

#include "Kernels/Linear/InputDigits.cuh"

// FP4 weights times one row of x, in the fewest instructions for each weight.
//
// A product has eight columns, which one row would leave idle. Each takes one of the slab's eight runs of x, and zeros
// for the rest, so that the runs' sums stay apart and a lane has only two of them to scale. The codes go to the tensor
// cores with their exponent's bias uncorrected, and a power of two in x keeps the products in range.
namespace keel::kernels {

/// A warp's columns of x, in its registers.
template <class Format>
class InputRuns {
    using T = typename Format::Element;

public:
    /// The whole warp calls it, with values that are inOrderOfCodes.
    __device__ explicit InputRuns(const Floats<8>& x) {
        constexpr int target = isFp16<T> ? 14 : 63;
        const int exponent = min(max(static_cast<int>(largestExponent(x)) - 127, -64), 63);
        const float toRange = __int_as_float((127 + target - exponent) << 23);
        unit_ = __int_as_float((127 + Format::extraBias - target + exponent) << 23);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const std::uint32_t pair = packPair<T>(x[2 * i] * toRange, x[2 * i + 1] * toRange);
#pragma unroll
            for (int run = 0; run < slabRuns; ++run) {
                pairs_[run][i] = run == fragmentRow() ? pair : 0;
                asm volatile("" : "+r"(pairs_[run][i]));  // Otherwise it is chosen again for every tile.
            }
        }
    }

    /// The lane's terms of the products with the slab's upper and lower row. Four neighbours' terms make the whole.
    __device__ float2 multiply(const HeldSlab<Format>& slab) const {
        float front[4]{};  // Of the first half of each run.
        float back[4]{};
#pragma unroll
        for (int run = 0; run < slabRuns; ++run) {
            const uint4 upper = Format::slide(wordOf(slab.packs[run / 4][0], run % 4));
            const uint4 lower = Format::slide(wordOf(slab.packs[run / 4][1], run % 4));
            multiplyAdd<T>(front, {upper.x, lower.x, upper.y, lower.y}, pairs_[run][0], pairs_[run][1]);
            multiplyAdd<T>(back, {upper.z, lower.z, upper.w, lower.w}, pairs_[run][2], pairs_[run][3]);
        }
        float terms[2]{};
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const std::uint32_t groups = ownGroups(slab.groups[0][row], slab.groups[1][row]);
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const float2 scales = Format::scalesOfHalves(static_cast<Group>(groups >> 8 * sizeof(Group) * i));
                terms[row] += front[2 * row + i] * unit_ * scales.x + back[2 * row + i] * unit_ * scales.y;
            }
        }
        return {terms[0], terms[1]};
    }

private:
    using Group = typename Format::Group;
    static constexpr int slabRuns = 2 * Format::runs;

    /// Those of the two runs whose sums the lane receives, in the low bytes.
    __device__ static std::uint32_t ownGroups(const BlockGroups<Format>& first, const BlockGroups<Format>& second) {
        if constexpr (BlockGroups<Format>::words == 1) {
            return __byte_perm(bitsAs<std::uint32_t>(first), bitsAs<std::uint32_t>(second),
                               0x10 + 0x22 * fragmentPair());
        } else {
            const uint2 block = fragmentPair() < 2 ? bitsAs<uint2>(first) : bitsAs<uint2>(second);
            return fragmentPair() % 2 == 0 ? block.x : block.y;
        }
    }

    std::uint32_t pairs_[slabRuns][4];
    float unit_;  ///< What a one in a sum is worth.
};

}  // namespace keel::kernels
