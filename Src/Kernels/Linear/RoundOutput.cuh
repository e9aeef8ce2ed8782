#pragma once

#include "Kernels/Linear/Epilogue.cuh"
#include "Kernels/Linear/WeightRing.cuh"

// The warps that share a WeightRing add up their sums after a round of several tiles.
namespace keel::kernels {

/// A round has a slot for each row of x in each of its tiles.
inline constexpr int roundSlots = 16;
/// What a slot holds.
using PartialSums = float[ringWarps + 1][slabRows];

/// One element of y, from the start of its round, when its operands are requested, to the end. It is kept small,
/// since the registers that it holds meanwhile are those that would let the products overlap.
template <class Format>
class RoundOutput {
    using T = typename Format::Element;

public:
    __device__ RoundOutput(const LinearProblem& p, const Tiling& tiling, int firstTile, int tilesPerRound) {
        const int turn = p.rows == 1 ? slot() : slot() / static_cast<int>(p.rows);
        const int column = (firstTile + turn * gridDim.x) * tiling.outputsPerTile + tileRow();
        if (turn >= tilesPerRound || tileRow() >= tiling.outputsPerTile || column >= tiling.outputs) return;
        place_ = (slot() - turn * static_cast<int>(p.rows)) * tiling.outputs + column;
        terms_ = {p, column};
        if (p.gated) factorTerms_ = {p, column + tiling.outputs};
        residual_ = {p, p.residual, place_};
    }

    /// `inputScale` is a factor that was left out of x.
    __device__ void finish(const LinearProblem& p, const PartialSums* partialSums, float inputScale = 1) const {
        if (place_ < 0) return;
        const auto sumOf = [&](int row) {
            float sum = 0;
#pragma unroll
            for (int warp = 0; warp < ringWarps; ++warp) sum += partialSums[slot()][warp][row];
            return sum * inputScale;
        };
        const float factor = p.gated ? factorTerms_(p, sumOf(tileRow() + slabRows / 2)) : 1;
        storeOutput<T>(p, place_, activate(p.activation, terms_(p, sumOf(tileRow()))) * factor + residual_.value(p));
    }

private:
    __device__ static int slot() { return static_cast<int>(threadIdx.x / slabRows); }
    __device__ static int tileRow() { return static_cast<int>(threadIdx.x % slabRows); }

    int place_ = -1;
    RowTerms<Format> terms_;
    RowTerms<Format> factorTerms_;
    OutputOperand<T> residual_;
};

}  // namespace keel::kernels
