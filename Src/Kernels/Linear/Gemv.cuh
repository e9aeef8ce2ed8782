#pragma once

#include <algorithm>

#include "Kernels/Cuda/BulkCopy.cuh"
#include "Kernels/Linear/GemvInput.cuh"
#include "Kernels/Linear/WeightSlab.cuh"

// A matrix times one row of x (GEMV). It is over in microseconds, so what counts is that memory stays busy from one
// kernel to the next.
//
// A thread keeps a few columns of x in its registers, and loads the same columns of a few weight rows there too. Blocks
// are small, so as each ends, one of the next kernel takes its place and asks for its first rows before it waits (PDL).
//
// Rows go in pairs, an upper and a lower. Each four lanes give a tensor core their columns of both as two rows of A,
// and their columns of x as one column of B. The sums are then on the product's diagonal.
namespace keel::kernels {

/// The threads that a multiprocessor is to have registers for. More of them do better than more loads to each.
inline constexpr int residentGemvThreads = 1024;

/// Shares pairs out evenly among blocks.
struct GemvPairs {
    int blocks;
    int each;
    int spare;

    /// As many blocks as the card runs at once, when it has `products` like this one. A lane of a block's first warp
    /// finishes each pair, so a tall matrix takes more.
    static GemvPairs plan(const CudaQueue& queue, const GemvColumns& columns, int pairs, int products = 1) {
        const int together = std::min(residentGemvThreads / columns.threads(), 16);
        int blocks = std::clamp(together * queue.multiprocessors / products, 1, ceilDiv(pairs, 2));
        if (pairs > blocks * warpLanes) blocks = ceilDiv(pairs, warpLanes / 2);
        return {blocks, pairs / blocks, pairs % blocks};
    }

    __device__ int firstOf(int block) const { return block * each + min(block, spare); }
    __device__ int countOf(int block) const { return each + (block < spare ? 1 : 0); }
};

/// A block's upper rows are `count` from `first` on, and each lower row is `gap` further.
struct GemvRows {
    int first;
    int count;
    int gap;
};

/// A thread's part of its block's pairs, for weights of 16 or 8 bits.
template <class Format, int Packs>
class Gemv {
public:
    /// Asks for the first rows.
    __device__ Gemv(const LinearProblem& p, const WeightRows& weight, const GemvPlace& place, const GemvRows& rows)
        : p_(p), weight_(weight), rows_(rows) {
#pragma unroll
        for (int i = 0; i < Packs; ++i) offsets_[i] = min(place.packOf(i) * 16, weight.rowBytes - 16);
#pragma unroll
        for (int pair = 0; pair < depth; ++pair) fetch(held_[pair], pair);
    }

    /// For the whole block to call. Lane i of the first warp gets the sums of pair i, in which this thread's terms
    /// are times `factor`.
    __device__ float2 multiply(const GemvInput<Format, Packs>& x, float factor = 1) {
        __shared__ float2 ofWarps[mostGemvWarps][warpLanes];
#pragma unroll 1
        for (int first = 0; first < rows_.count; first += depth) {
            float2 terms[depth]{};
#pragma unroll
            for (int i = 0; i < depth; ++i) {
                if (first + i < rows_.count) terms[i] = multiplyRows(held_[i], x, factor);
                fetch(held_[i], first + i + depth);
            }
#pragma unroll
            for (int i = 0; i < depth; ++i) addDiagonal(terms[i], ofWarps[warpIndex()][first + i]);
        }
        __syncthreads();
        float2 sums{};
        if (threadIdx.x >= rows_.count) return sums;
#pragma unroll
        for (int i = 0; i < mostGemvWarps; ++i) {
            const float2 terms = i * warpLanes < blockDim.x ? ofWarps[i][threadIdx.x] : float2{};
            sums = {sums.x + terms.x, sums.y + terms.y};
        }
        return sums;
    }

private:
    using T = typename Format::Element;
    using Groups = BlockGroups<Format>;
    /// Pairs in flight.
    static constexpr int depth = Packs > 1 ? 1 : 2;

    struct HeldRow {
        uint4 packs[Packs];
        Groups groups[Packs];
        float scale;
    };

    __device__ void fetch(HeldRow (&rows)[2], int pair) const {
        if (pair >= rows_.count) return;
#pragma unroll
        for (int line = 0; line < 2; ++line) {
            const int row = rows_.first + pair + line * rows_.gap;
#pragma unroll
            for (int i = 0; i < Packs; ++i) {
                rows[line].packs[i] = loadOnce(weight_.codesOf(row) + offsets_[i]);
                if constexpr (Groups::words > 0) rows[line].groups[i] = groupsAt(row, offsets_[i]);
            }
            if constexpr (Format::hasRowScale) rows[line].scale = Format::rowScale(p_.quantized(), p_.weight, row);
        }
    }

    __device__ static uint4 loadOnce(const void* address) {
        uint4 pack;
        asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
                     : "l"(address), "l"(readOncePolicy()));
        return pack;
    }

    __device__ Groups groupsAt(std::int64_t row, unsigned offset) const {
        const unsigned blocks = static_cast<unsigned>(weight_.rowBytes) / Format::blockBytes;
        return bitsAs<Groups>(weight_.groupWords[row * blocks + offset / Format::blockBytes]);
    }

    /// Of each four lanes, the one on the diagonal gets their terms of the upper and the lower row.
    __device__ static float2 multiplyRows(const HeldRow (&rows)[2], const GemvInput<Format, Packs>& x, float factor) {
        float sums[4]{};
#pragma unroll
        for (int i = 0; i < Packs; ++i) {
            float ofGroup[4]{};
            float (&to)[4] = Format::scalesSums ? ofGroup : sums;
#pragma unroll
            for (int run = 0; run < Format::runs; ++run) {
                const uint4 upper = Format::unpackRun(rows[0].packs[i], run, rows[0].groups[i].at[0]);
                const uint4 lower = Format::unpackRun(rows[1].packs[i], run, rows[1].groups[i].at[0]);
                const uint4& input = x[i * Format::runs + run];
                multiplyAdd<T>(to, {upper.x, lower.x, upper.y, lower.y}, input.x, input.y);
                multiplyAdd<T>(to, {upper.z, lower.z, upper.w, lower.w}, input.z, input.w);
            }
            if constexpr (Format::scalesSums) {
#pragma unroll
                for (int j = 0; j < 4; ++j) sums[j] += Format::scaleOf(rows[j / 2].groups[i].at[0]) * ofGroup[j];
            }
        }
        const auto termOf = [&](int line) {
            const float sum = fragmentRow() % 2 == 0 ? sums[2 * line] : sums[2 * line + 1];
            return sum * (Format::hasRowScale ? factor * rows[line].scale : factor);
        };
        return {termOf(0), termOf(1)};
    }

    __device__ static void addDiagonal(float2 terms, float2& to) {
        const auto laneOf = [](int row) { return 4 * row + row / 2; };
        const bool takesLower = fragmentRow() >= 4;
        float sum = takesLower ? terms.y : terms.x;
        sum += __shfl_xor_sync(wholeWarp, takesLower ? terms.x : terms.y, laneOf(4));
        sum += __shfl_xor_sync(wholeWarp, sum, laneOf(2));
        sum += __shfl_xor_sync(wholeWarp, sum, laneOf(1));
        if (laneIndex() == 0 || laneIndex() == laneOf(4)) (takesLower ? to.y : to.x) = sum;
    }

    const LinearProblem& p_;
    const WeightRows& weight_;
    GemvRows rows_;
    int offsets_[Packs];  ///< A pack past the end of the row repeats the last, and meets zeros in x.
    HeldRow held_[depth][2];
};

}  // namespace keel::kernels
