#pragma once

#include "Kernels/Linear/WeightSlab.cuh"

// A slab's upper and lower eight rows, its two lines, each times a row of x of its own.
namespace keel::kernels {

/// A product's even columns take the upper line's x, and its odd ones the lower's. `inputOf(line)` is where the slab's
/// columns start in that x. The first two lanes of every four get the sums of their upper and lower row.
template <class Format, class InputOf>
__device__ float multiplyLines(const HeldSlab<Format>& slab, InputOf inputOf) {
    const auto* const x = inputOf(Format::inputRow() % 2) + Format::inputColumn();
    float sums[1][4]{};
    slab.multiply(sums, 2, [&](int) { return x; });
    return fragmentPair() == 0 ? sums[0][0] : sums[0][3];
}

/// FP4 would be bound by its arithmetic. As in InputRuns.cuh, each pair of columns takes one run of x and zeros for the
/// rest, so that a lane has only one run's sums to scale, and x makes up half of the bias that the codes are left with.
template <class Format, class InputOf>
    requires requires { Format::extraBias; }
__device__ float multiplyLines(const HeldSlab<Format>& slab, InputOf inputOf) {
    using T = typename Format::Element;
    using Group = typename Format::Group;
    constexpr int inputBias = isFp16<T> ? 0 : Format::extraBias / 2;
    const float unit = __int_as_float((127 + Format::extraBias - inputBias) << 23);
    const T* const first = inputOf(laneIndex() % 2) + laneIndex() % 8 / 2 * 32 + laneIndex() / 8 * 8;
    float terms[2]{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const uint4 own = loadMatrices(first + half * Int4Group::size);
        float front[4]{};  // Of the first half of each run.
        float back[4]{};
#pragma unroll
        for (int run = 0; run < Format::runs; ++run) {
            const T factor = run == fragmentRow() / 2 ? powerOfTwo<T>(inputBias).x : T{0.0F};
            const uint4 x = multiplyPairs(own, factor, factor);
            const uint4 upper = Format::slide(wordOf(slab.packs[half][0], run));
            const uint4 lower = Format::slide(wordOf(slab.packs[half][1], run));
            multiplyAdd<T>(front, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
            multiplyAdd<T>(back, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
        }
#pragma unroll
        for (int line = 0; line < 2; ++line) {
            using Groups = std::conditional_t<sizeof(Group) == 1, std::uint32_t, std::uint64_t>;
            const Groups groups = bitsAs<Groups>(slab.groups[half][line]) >> 8 * sizeof(Group) * fragmentPair();
            const float2 scales = Format::scalesOfHalves(static_cast<Group>(groups));
            terms[line] += front[3 * line] * unit * scales.x + back[3 * line] * unit * scales.y;
        }
    }
    const bool takesLower = fragmentPair() % 2 != 0;
    const float sum =
        (takesLower ? terms[1] : terms[0]) + __shfl_xor_sync(wholeWarp, takesLower ? terms[0] : terms[1], 1);
    return sum + __shfl_xor_sync(wholeWarp, sum, 2);
}

}  // namespace keel::kernels
