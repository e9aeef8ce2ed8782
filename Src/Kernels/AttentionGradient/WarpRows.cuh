#pragma once

#include "Kernels/AttentionGradient/AttentionGradient.h"
#include "Kernels/Bidirectional/WarpQueries.cuh"
#include "Kernels/Cuda/Fetch.cuh"

// What the tensor-core kernels share.
namespace keel::kernels::gradient {

using bidirectional::Tile;
using bidirectional::tileRows;
using bidirectional::warpRows;

/// These take 16-bit heads at aligned addresses with no bias, and return false if they leave the problem to another
/// kernel.
bool launchOnWarps(const CudaQueue& queue, const AttentionGradientProblem& problem);
bool launchOnWarpgroups(const CudaQueue& queue, const AttentionGradientProblem& problem);
bool launchOnWideHeads(const CudaQueue& queue, const AttentionGradientProblem& problem);

enum Factor : int { ofScores, ofWeights };

__device__ inline HeadColumns columnsOf(const AttentionGradientProblem& p, Factor factor, Side side, int head) {
    return factor == ofScores ? p.scoreFactor(side, head) : p.weightFactor(side, head);
}

/// Those of some queries, in shared memory. Each 16 are in an order that gives a lane its four columns in one load.
template <int Rows>
struct alignas(16) Statistics {
    float logSumExp[Rows];
    float deltas[Rows];

    __device__ static int placeOf(unsigned row) { return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }

    /// The first `Threads` threads of the block start the copies. Zeros follow the live rows.
    template <int Threads>
    __device__ void fetch(const AttentionGradientProblem& p, int head, int firstRow, int liveRows) {
        const std::int64_t first = p.forward.statisticIndex(firstRow, head);
#pragma unroll
        for (int base = 0; base < Rows; base += Threads) {
            const int row = base + threadIdx.x;
            if (Threads > Rows && row >= Rows) return;
            copyWordToShared(logSumExp + placeOf(row), p.forward.logSumExp + first + row, row < liveRows);
            copyWordToShared(deltas + placeOf(row), p.deltas + first + row, row < liveRows);
        }
    }
};

/// A warp's 16 rows of its own side, and what it does to their products with the other side's. Element i of a product
/// is in the lane's row i / 2 % 2.
template <class T, Side Own>
class WarpRows {
public:
    __device__ explicit WarpRows(const BidirectionalProblem& walk,
                                 int firstRow = uniformWarpIndex() * warpRows % unsigned{tileRows})
        : walk_(walk), firstRow_(firstRow) {}

    /// In the warpgroup's tile.
    __device__ int firstRow() const { return firstRow_; }

    /// Queries keep their statistics in registers. `firstOfTile` says where the warpgroup's are.
    template <int Rows>
    __device__ void take(const Statistics<Rows>& own, int firstOfTile) {
#pragma unroll
        for (int row = 0; Own == Side::Queries && row < 2; ++row) {
            const int place = own.placeOf(firstOfTile + firstRow_ + 8 * row + fragmentRow());
            logSumExp_[row] = own.logSumExp[place];
            deltas_[row] = own.deltas[place];
        }
    }

    /// Turns products into the unscaled scores of a soft cap. It also moves each weight's gradient towards its delta,
    /// so that their difference has the tanh's slope in it.
    template <int N>
    __device__ void applySoftCap(float (&scores)[N], float (&gradients)[N], const float* deltas) const {
        forStatistics<N>(deltas_, deltas, [&](int i, float delta) {
            scores[i] = fastTanh(scores[i] * walk_.tanhScale);
            gradients[i] -= scores[i] * scores[i] * (gradients[i] - delta);
        });
    }

    /// Turns scores into weights. `distance` is that of the first other row from the tile's first. Only keys read the
    /// other side's statistics.
    template <int N>
    __device__ void weigh(float (&scores)[N], int distance, int liveRows, const float* logSumExp) const {
        mask(scores, distance - firstRow_, liveRows);
        const float scale = walk_.scale * log2OfE;
        forStatistics<N>(logSumExp_, logSumExp,
                         [&](int i, float shift) { scores[i] = powerOfTwo(fmaf(scores[i], scale, -shift)); });
    }

    /// Turns the weights' gradients into the scores'.
    template <int N>
    __device__ void differentiate(float (&gradients)[N], const float (&weights)[N], const float* deltas) const {
        forStatistics<N>(deltas_, deltas,
                         [&](int i, float delta) { gradients[i] = weights[i] * (gradients[i] - delta); });
    }

    /// Makes a product the left operand of the next.
    template <int N>
    __device__ static void round(const float (&product)[N], uint4 (&operand)[N / 8]) {
#pragma unroll
        for (int i = 0; i < N / 8; ++i) {
            const float* const c = product + 8 * i;
            operand[i] = {packPair<T>(c[0], c[1]), packPair<T>(c[2], c[3]), packPair<T>(c[4], c[5]),
                          packPair<T>(c[6], c[7])};
        }
    }

    /// Writes the warp's live rows of a tile that starts at `to`. They pass through the same rows of `staging`, so that
    /// the stores are coalesced.
    template <int N, int D>
    __device__ void store(const float (&sums)[N], float scale, Tile<T, D>& staging, T* to, int width,
                          int liveRows) const {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < N; i += 2) {
            T* const pack = staging.at(firstRow_ + i / 2 % 2 * 8, fragmentRow(), i / 4 * 8);
            reinterpret_cast<std::uint32_t*>(pack)[fragmentPair()] = packPair<T>(sums[i] * scale, sums[i + 1] * scale);
        }
        __syncwarp();
        constexpr int rowLanes = Tile<T, 2 * N>::rowLanes;
        const int column = laneIndex() % rowLanes * 8;
        if (column >= 2 * N) return;
#pragma unroll
        for (int down = 0; down < warpRows; down += warpLanes / rowLanes) {
            const int row = down + laneIndex() / rowLanes;
            const uint4 pack = *reinterpret_cast<const uint4*>(staging.at(firstRow_, row, column));
            if (firstRow_ + row < liveRows)
                *reinterpret_cast<uint4*>(to + std::int64_t{firstRow_ + row} * width + column) = pack;
        }
    }

private:
    /// Calls use(i, statistic) for each element of a product.
    template <int N, class Use>
    __device__ static void forStatistics(const Floats<2>& ofRows, const float* ofColumns, Use use) {
#pragma unroll
        for (int first = 0; first < N; first += 8) {
            Floats<4> four{};
            if constexpr (Own == Side::Keys) four = loadPack<float, 4>(ofColumns, 2 * first + 4 * fragmentPair());
#pragma unroll
            for (int i = 0; i < 8; ++i) use(first + i, Own == Side::Keys ? four[i / 4 * 2 + i % 2] : ofRows[i / 2 % 2]);
        }
    }

    template <int N>
    __device__ void mask(float (&scores)[N], int distance, int liveRows) const {
        const int itself = fragmentRow() - distance - 2 * fragmentPair();  // The upper row's own column.
        if (distance - (warpRows - 1) < -walk_.keysBefore) {
            const int first = itself - walk_.keysBefore;
#pragma unroll
            for (int i = 0; i < N; ++i) {
                if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 < first) scores[i] = -INFINITY;
            }
        }
        if (distance + 2 * N - 1 > walk_.keysAfter || liveRows < 2 * N) {
            const int reach = min(walk_.keysAfter, distance + 2 * N);
            const int lastLive = liveRows - 1 - 2 * fragmentPair();
            const int last[]{min(itself + reach, lastLive), min(itself + 8 + reach, lastLive)};
#pragma unroll
            for (int i = 0; i < N; ++i) {
                if (i / 4 * 8 + i % 2 > last[i / 2 % 2]) scores[i] = -INFINITY;
            }
        }
    }

    const BidirectionalProblem& walk_;
    const int firstRow_;
    Floats<2> logSumExp_{};
    Floats<2> deltas_{};
};

}  // namespace keel::kernels::gradient
