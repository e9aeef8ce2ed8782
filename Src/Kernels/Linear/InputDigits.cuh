#pragma once

#include "Kernels/Linear/WeightSlab.cuh"

// Int4 weights times one row of x on the integer tensor cores, where a mask is all the unpacking that codes need.
//
// The 256 elements of x that meet a slab become 32-bit fixed-point numbers, good to 2^-26 of the largest, which is
// finer than an fp32 sum of them. Each is four signed digits in base 256. A product has eight columns, which one row
// would leave idle: they take the four digits for the slab's first block of 128 codes, and the four for its second.
namespace keel::kernels {

/// A 4 x 4 transpose between the words and four lanes, `Stride` apart.
template <int Stride>
__device__ void transposeWithLanes(std::uint32_t (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
        const bool isLater = (laneIndex() & bit * Stride) != 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if ((i & bit) != 0) continue;
            const std::uint32_t traded = __shfl_xor_sync(wholeWarp, isLater ? words[i] : words[i + bit], bit * Stride);
            words[i] = isLater ? traded : words[i];
            words[i + bit] = isLater ? words[i + bit] : traded;
        }
    }
}

/// A lane's eight of a slab's columns, in x or in the gain.
__device__ inline uint4 loadSlabShare(const void* row, int slab, int width) {
    const int pack = slab * warpLanes + laneIndex();
    return 8 * pack < width ? static_cast<const uint4*>(row)[pack] : uint4{};
}

/// Trades such shares, so that each lane has the pairs of run `fragmentRow()` that meet its codes.
template <class T>
__device__ Floats<8> inOrderOfCodes(const uint4& share) {
    std::uint32_t pairs[]{share.x, share.y, share.z, share.w};
    transposeWithLanes<1>(pairs);
    return unpack<T>({pairs[0], pairs[1], pairs[2], pairs[3]});
}

/// Among the whole warp's values, with its bias. A NaN's is the largest of all.
__device__ inline std::uint32_t largestExponent(const Floats<8>& x) {
    std::uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = max(largest, __float_as_uint(x[i]) & 0x7fffffffU);
    return __reduce_max_sync(wholeWarp, largest) >> 23;
}

/// A warp's columns of x, in its registers.
template <class Format>
class InputDigits {
public:
    /// The whole warp calls it, with values that are inOrderOfCodes.
    __device__ explicit InputDigits(const Floats<8>& x) {
        const std::uint32_t exponent = max(largestExponent(x), 30U);
        const float toFixed = __uint_as_float((2 * 127 + 29 - exponent) << 23);
        unit_ = exponent == 255 ? NAN : __uint_as_float((exponent - 29) << 23) * (holdsHighDigits() ? 0x1p16F : 1);

        // A code in the high half of its byte stays there, and so counts 16 times.
        split({x[0], x[4], x[1], x[5]}, toFixed, forLow_);
        split({x[2], x[6], x[3], x[7]}, toFixed / 16, forHigh_);
#pragma unroll
        for (int span = 0; span < spans; ++span) {
            constexpr uint4 ones{0x11111111U, 0x11111111U, 0x11111111U, 0x11111111U};
            sums_[span] = multiplySpan(ones, ones, span).x;
        }
    }

    /// The lane's terms of the products with the slab's upper and lower row. Four neighbours' terms make the whole.
    __device__ float2 multiply(const HeldSlab<Format>& slab) const {
        float2 terms{};
#pragma unroll
        for (int span = 0; span < spans; ++span) {
            const int2 first = multiplySpan(slab.packs[0][0], slab.packs[0][1], span);
            const int2 second = multiplySpan(slab.packs[1][0], slab.packs[1][1], span);
            const auto scaled = [&](int row, int product) {
                const Int4Group group{holdsSecondBlock() ? slab.groups[1][row].at[span].bits
                                                         : slab.groups[0][row].at[span].bits};
                return static_cast<float>(product - group.zero() * sums_[span]) * group.scale();
            };
            terms.x += scaled(0, holdsSecondBlock() ? second.x : first.x);
            terms.y += scaled(1, holdsSecondBlock() ? second.y : first.y);
        }
        return {terms.x * unit_, terms.y * unit_};
    }

private:
    static constexpr int runs = Format::runs;
    static constexpr int spans = Format::groupsPerPack;

    // Which two columns of a product the lane receives.
    __device__ static bool holdsHighDigits() { return fragmentPair() % 2 != 0; }
    __device__ static bool holdsSecondBlock() { return fragmentPair() >= 2; }

    /// Each lane brings four values of its own run, and leaves with one digit of those of every run in its block.
    __device__ static void split(const Floats<4>& values, float toFixed, std::uint32_t (&digits)[runs]) {
        constexpr std::uint32_t carries = 0x00808080U;  // They make the lower three bytes signed.
        std::uint32_t fixed[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) fixed[i] = (__float2int_rn(values[i] * toFixed) + carries) ^ carries;
#pragma unroll
        for (int digit = 0; digit < 4; ++digit) {
            const int ofPair = digit < 2 ? 0x5140 : 0x7362;
            digits[digit] = __byte_perm(__byte_perm(fixed[0], fixed[1], ofPair),
                                        __byte_perm(fixed[2], fixed[3], ofPair), digit % 2 == 0 ? 0x5410 : 0x7632);
        }
        transposeWithLanes<4>(digits);
    }

    /// A group's codes in two rows, times the lane's two digits. The results are under 2^30.
    __device__ int2 multiplySpan(const uint4& upper, const uint4& lower, int span) const {
        constexpr std::uint32_t low = 0x0f0f0f0fU;
        int products[4]{};
#pragma unroll
        for (int run = span * runs / spans; run < (span + 1) * runs / spans; ++run) {
            const std::uint32_t above = wordOf(upper, run);
            const std::uint32_t below = wordOf(lower, run);
            multiplyAddBytes(products, {above & low, below & low, above & ~low, below & ~low}, forLow_[run],
                             forHigh_[run]);
        }
        return {products[0] + 256 * products[1], products[2] + 256 * products[3]};
    }

    std::uint32_t forLow_[runs];
    std::uint32_t forHigh_[runs];
    int sums_[spans];  ///< Of each group's x, which take its zero point off exactly.
    float unit_;       ///< What a one in the lower of the lane's digits is worth.
};

}  // namespace keel::kernels
