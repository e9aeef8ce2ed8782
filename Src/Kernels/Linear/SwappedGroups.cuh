#pragma once

#include <cfloat>

#include "Kernels/Cuda/Fetch.cuh"
#include "Kernels/Linear/WeightFormats.cuh"

// How the consumers of SwappedLinear.cu come by the scales of a weight's groups.
namespace keel::kernels::swapped {

/// The groups of a thread's two rows, straight from global memory. The four lanes that share those rows each hold the
/// terms of one group, and have asked for the one four further on.
template <class Format>
class GroupStream {
    using Group = typename Format::Group;
    using Terms = decltype(Format::termsOf({}));
    using Bits = std::conditional_t<sizeof(Group) == 4, std::uint32_t, Group>;
    static constexpr int perStep = Format::groupsPerPack;

public:
    __device__ explicit GroupStream(const auto& share) : left_(share.tile.steps * perStep - fragmentPair()) {
        constexpr int spacing = 64 / sizeof(Group);
        const QuantizedMatrix layout = share.p.quantized();
#pragma unroll
        for (int line = 0; line < 2; ++line) {
            next_[line] = layout.scales<Bits>(share.p.weight) +
                          std::int64_t{share.weightRow(line)} * (share.cut.steps * perStep) +
                          share.tile.firstStep * perStep + fragmentPair();
#pragma unroll 1
            for (int i = fragmentPair() * spacing; i < left_; i += 4 * spacing) prefetchToL2(next_[line] + i);
        }
        request();
    }

    /// Call it before each step.
    __device__ void advance() {
        first_ = (first_ + perStep) & 3;
        if (first_ != 0) return;
#pragma unroll
        for (int line = 0; line < 2; ++line)
            held_[line] = bitsAs<std::uint32_t>(Format::termsOf(bitsAs<Group>(static_cast<Bits>(requested_[line]))));
        request();
    }

    __device__ Terms at(int line, int index) const {
        return bitsAs<Terms>(__shfl_sync(wholeWarp, held_[line], first_ + index, 4));
    }

private:
    __device__ void request() {
#pragma unroll
        for (int line = 0; line < 2; ++line) {
            if (left_ > 0) requested_[line] = __ldg(next_[line]);
            next_[line] += 4;
        }
        left_ -= 4;
    }

    const Bits* next_[2];
    int left_;
    int first_ = -perStep;  ///< The lane that holds this step's first group.
    std::uint32_t requested_[2]{};
    std::uint32_t held_[2]{};
};

/// For products that the tensor cores take straight from Fp8Block's codes. A thread keeps its sums in units of the
/// latest block's scale, so it needs no second set of them: before each block it converts them to the new unit.
class BlockUnits {
    struct Scales {
        using Group = float;
        static constexpr int groupsPerPack = 1;

        __device__ static float termsOf(Group group) { return group; }
    };

public:
    __device__ explicit BlockUnits(const auto& share) : scales_(share) {}

    /// Moves on a block, and gives the factors for the sums of the upper and the lower row. A scale that is negligible
    /// beside an earlier one, or zero, is raised, so that the sums stay finite.
    __device__ float2 advance() {
        scales_.advance();
        float factors[2];
#pragma unroll
        for (int line = 0; line < 2; ++line) {
            const float scale = scales_.at(line, 0);
            least_[line] = fmaxf(least_[line], fabsf(scale) * 0x1p-40F);
            const float unit = fabsf(scale) < least_[line] ? least_[line] : scale;
            factors[line] = __fdividef(units_[line], unit);
            units_[line] = unit;
        }
        return {factors[0], factors[1]};
    }

    __device__ float2 units() const { return {units_[0], units_[1]}; }

private:
    GroupStream<Scales> scales_;
    float units_[2]{};
    float least_[2]{FLT_MIN, FLT_MIN};
};

}  // namespace keel::kernels::swapped
