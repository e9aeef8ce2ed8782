// The gradients of q, k and the gates, for one head of one tile. With W = D * dO.U and M = below the diagonal(D *
// dV.U):
//
//     dQ       = exp(g) * S dO + W K
//     dK read  = -exp(g) * S dV - M K
//     dK write = exp(g[last] - g) * G U + W^T Q - M^T K
//     dg       = Q.dQ + K.(dK read) - K.(dK write), and in the last row also G.(S after)
//
// Only the tile's first chunk has an S, and only its last a G. Each warp has 16 of the keys' columns.
#include "Kernels/Cuda/Fetch.cuh"
#include "Kernels/Cuda/RunningSoftmax.cuh"
#include "Kernels/DeltaNet/Blocks.cuh"
#include "Kernels/DeltaNet/DeltaNetGradient.h"

namespace keel::kernels {
namespace {

using F = __nv_bfloat16;

constexpr int threads = headBlocks * warpLanes;
constexpr int triangleBlocks = TileFactors::blockAt(tileBlocks, 0);

/// A warp's shares of each row's dot products.
struct Dots {
    float query[tileRows];    ///< Q.dQ
    float read[tileRows];     ///< K.(dK read)
    float written[tileRows];  ///< K.(dK write)
    float ofStates;           ///< G.(S after)
};

struct Shared {
    alignas(16) UnitRows queries;
    UnitRows keys;
    UnitRows changes;
    UnitRows dValues;
    union {
        UnitRows dReads;
        Dots dots[headBlocks];
    };
    float3 totals[tileRows];                      ///< Of those.
    uint4 weights[2][triangleBlocks][warpLanes];  ///< W and -M.
    float decaySums[tileRows];
    float strengths[tileRows];
    float overLengths[2][tileRows];
    float fromState[tileRows];  ///< exp(g) in the first chunk, and zero elsewhere.
    float toState[tileRows];    ///< exp(g[last] - g) in the last chunk.
    std::int32_t chunkEnds[tileRows];
};

/// A block of values in the order of WarpValues, which is that of a recorded state.
__device__ uint4 loadValues(const UnitRows& tile, int row, int column) {
    const auto* const first = &tile[row * blockSide + fragmentRow()][column * blockSide + 4 * fragmentPair()];
    const uint2 upper = *reinterpret_cast<const uint2*>(first);
    const uint2 lower = *reinterpret_cast<const uint2*>(first + 8 * std::extent_v<UnitRows, 1>);
    return {upper.x, lower.x, upper.y, lower.y};
}

class TileGradient {
public:
    __device__ TileGradient(const DeltaNetGradientProblem& problem, Shared& shared)
        : problem_(problem),
          p_(problem.forward),
          shared_(shared),
          record_(problem.records.tiles[blockIdx.x]),
          head_(static_cast<int>(blockIdx.x % p_.valueHeads)),
          start_(static_cast<int>(blockIdx.x / p_.valueHeads) * tileRows),
          rows_(min(p_.offsetOf(p_.sequences) - start_, tileRows)) {}

    __device__ void run() {
        if (rows_ <= 0) return;
        uint4 state[headBlocks];
        uint4 gradient[headBlocks];
#pragma unroll
        for (int values = 0; values < headBlocks; ++values) {
            state[values] = laneOf(record_.stateBefore[values][warpIndex()]);
            gradient[values] = rows_ == tileRows ? laneOf(record_.gradientAfter[values][warpIndex()]) : uint4{};
        }
        fetch();
        awaitSharedCopies();
        findWeights();
        const float ofStates = addAcrossTiles(state, gradient);
        __syncthreads();
        addWithinTile();
        shareDots(ofStates);
        __syncthreads();
        if (threadIdx.x < tileRows) shared_.totals[threadIdx.x] = dotsOf(static_cast<int>(threadIdx.x));
        __syncthreads();
        writeChannels();
        if (warpIndex() == 0) writeDecays();
    }

private:
    __device__ static int rowOf(int block, int i) { return block * blockSide + BlockSums::rowOf(i); }
    __device__ Floats<8> ownOf(const UnitRows& tile, int block) const {
        return unpack<F>(loadBlock(tile, block, warpIndex()));
    }
    __device__ F* channelsOf(int row) const {
        return static_cast<F*>(problem_.dChannels) + problem_.headIndex(start_ + row, head_) * 3 * chunkedHeadSize;
    }

    __device__ void fetch() const {
        constexpr int rowPacks = chunkedHeadSize / 8;
        const ChunkScratch scratch{p_};
        const std::uint16_t* const units =
            scratch.units + ChunkScratch::unitIndex(p_, start_ / tileRows, head_ / p_.group());
        const int column = static_cast<int>(threadIdx.x % rowPacks * 8);
        for (int row = static_cast<int>(threadIdx.x / rowPacks); row < tileRows; row += threads / rowPacks) {
            const auto copy = [&](UnitRows& to, const auto* from) {
                copyToShared(&to[row][column], from + column, row < rows_);
            };
            copy(shared_.queries, units + row * chunkedHeadSize);
            copy(shared_.keys, units + (tileRows + row) * chunkedHeadSize);
            copy(shared_.changes, static_cast<const F*>(problem_.records.changes) + p_.yIndex(start_ + row, head_));
            copy(shared_.dValues, channelsOf(row) + 2 * chunkedHeadSize);
            copy(shared_.dReads, static_cast<const F*>(p_.y) + p_.yIndex(start_ + row, head_));
        }
        if (const int row = static_cast<int>(threadIdx.x); row < tileRows) {
            const std::int32_t* const ends = scratch.chunkEnds + start_;
            const TileFactors& factors = scratch.factors[blockIdx.x];
            const auto& overLengths = (&record_ - head_ % p_.group())->overLengths;
            const float2 own = row < rows_ ? float2{overLengths[0][row], overLengths[1][row]} : float2{};
            const float2 decays{factors.scales.sinceStart[row], factors.scales.untilEnd[row]};
            const float2 gates{record_.strengths[row], record_.decaySums[row]};
            const int2 end{ends[row], ends[0]};
            shared_.overLengths[0][row] = own.x;
            shared_.overLengths[1][row] = own.y;
            shared_.strengths[row] = gates.x;
            shared_.chunkEnds[row] = end.x;
            shared_.decaySums[row] = gates.y;
            shared_.fromState[row] = end.x == end.y ? decays.x : 0;
            shared_.toState[row] = end.x == start_ + tileRows ? decays.y : 0;
        }
    }

    /// M's diagonal, which the rule leaves out, gives the strengths' gradients.
    __device__ void findWeights() const {
        for (int job = uniformWarpIndex(); job < 2 * triangleBlocks; job += headBlocks) {
            const bool isM = job >= triangleBlocks;
            const int place = job % triangleBlocks;
            int down = 0;
            while (TileFactors::blockAt(down + 1, 0) <= place) ++down;
            const int across = place - TileFactors::blockAt(down, 0);
            BlockSums sums{};
#pragma unroll
            for (int depth = 0; depth < headBlocks; ++depth) {
                sums.add<F>(loadBlock(isM ? shared_.dValues : shared_.dReads, down, depth),
                            loadSecond(shared_.changes, across, depth));
            }
            shared_.weights[isM][place][laneIndex()] = blockOf<F>([&](int i) {
                const int row = rowOf(down, i);
                const int column = across * blockSide + BlockSums::columnOf(i);
                if (isM && column == row && row < rows_) {
                    const float strength = shared_.strengths[row];
                    storeElement<F>(problem_.dRates, p_.rateIndex(start_ + row, head_),
                                    strength == 0 ? 0 : sums[i] / strength * (1 - strength));
                }
                const bool sees = column + isM <= row && shared_.chunkEnds[column] == shared_.chunkEnds[row];
                const float decay = powerOfTwo(shared_.decaySums[row] - shared_.decaySums[column]);
                return sees ? decay * (isM ? -sums[i] : sums[i]) : 0;
            });
        }
    }

    /// Returns the thread's share of G.(S after).
    __device__ float addAcrossTiles(const uint4 (&state)[headBlocks], const uint4 (&gradient)[headBlocks]) {
        float ofStates = 0;
#pragma unroll
        for (int values = 0; values < headBlocks; ++values) {
            const Floats<8> before = unpack<F>(state[values]);
            const Floats<8> after = unpack<F>(gradient[values]);
#pragma unroll
            for (int i = 0; i < 8; ++i) ofStates += before[i] * after[i];
            const uint4 s = transposed(state[values]);
            const uint4 g = transposed(gradient[values]);
#pragma unroll
            for (int block = 0; block < tileBlocks; ++block) {
                dQueries_[block].add<F>(loadValues(shared_.dReads, block, values), s);
                dRead_[block].add<F>(loadValues(shared_.dValues, block, values), s);
                dWritten_[block].add<F>(loadValues(shared_.changes, block, values), g);
            }
        }
        ofStates *= shared_.fromState[tileRows - 1];
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) {
            const Floats<8> keys = ownOf(shared_.keys, block);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                dQueries_[block][i] *= shared_.fromState[rowOf(block, i)];
                dRead_[block][i] *= -shared_.fromState[rowOf(block, i)];
                dWritten_[block][i] *= shared_.toState[rowOf(block, i)];
                ofStates += keys[i] * dWritten_[block][i];
            }
        }
        return ofStates;
    }

    __device__ void addWithinTile() {
#pragma unroll
        for (int down = 0; down < tileBlocks; ++down) {
            const uint4 laterQueries = loadSecond<true>(shared_.queries, down, warpIndex());
            const uint4 laterKeys = loadSecond<true>(shared_.keys, down, warpIndex());
#pragma unroll
            for (int across = 0; across <= down; ++across) {
                const uint4 keys = loadSecond<true>(shared_.keys, across, warpIndex());
                const uint4 w = shared_.weights[0][TileFactors::blockAt(down, across)][laneIndex()];
                const uint4 m = shared_.weights[1][TileFactors::blockAt(down, across)][laneIndex()];
                dQueries_[down].add<F>(w, keys);
                dRead_[down].add<F>(m, keys);
                dWritten_[across].add<F>(transposed(w), laterQueries);
                dWritten_[across].add<F>(transposed(m), laterKeys);
            }
        }
    }

    __device__ void shareDots(float ofStates) const {
        Dots& own = shared_.dots[warpIndex()];
        const auto share = [](float* dots, int block, const Floats<8>& a, const BlockSums& b) {
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                const float sum = a[i] * b[i] + a[i + 1] * b[i + 1] + a[i + 4] * b[i + 4] + a[i + 5] * b[i + 5];
                const float total = reduceLanes<1, 4>(sum, Sum{});
                if (fragmentPair() == 0) dots[rowOf(block, i)] = total;
            }
        };
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) {
            const Floats<8> keys = ownOf(shared_.keys, block);
            share(own.query, block, ownOf(shared_.queries, block), dQueries_[block]);
            share(own.read, block, keys, dRead_[block]);
            share(own.written, block, keys, dWritten_[block]);
        }
        ofStates = reduceLanes(ofStates, Sum{});
        if (laneIndex() == 0) own.ofStates = ofStates;
    }

    /// The three dot products of a row.
    __device__ float3 dotsOf(int row) const {
        float3 sums{};
#pragma unroll
        for (const Dots& share : shared_.dots) {
            sums = {sums.x + share.query[row], sums.y + share.read[row], sums.z + share.written[row]};
        }
        return sums;
    }

    /// Back through the scaling to unit length.
    __device__ void writeChannels() const {
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) {
            const Floats<8> queries = ownOf(shared_.queries, block);
            const Floats<8> keys = ownOf(shared_.keys, block);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int row = rowOf(block, 2 * half);
                if (row >= rows_) continue;
                const float3 dots = shared_.totals[row];
                const float2 factors{shared_.overLengths[0][row], shared_.overLengths[1][row]};
                const auto dQuery = [&](int i) { return factors.x * (dQueries_[block][i] - dots.x * queries[i]); };
                const auto dKey = [&](int i) {
                    return factors.y * (dRead_[block][i] + dWritten_[block][i] - (dots.y + dots.z) * keys[i]);
                };
#pragma unroll
                for (int i = 2 * half; i < 8; i += 4) {
                    F* const pair = channelsOf(row) + warpIndex() * blockSide + BlockSums::columnOf(i);
                    *reinterpret_cast<std::uint32_t*>(pair) = packPair<F>(dQuery(i), dQuery(i + 1));
                    *reinterpret_cast<std::uint32_t*>(pair + chunkedHeadSize) = packPair<F>(dKey(i), dKey(i + 1));
                }
            }
        }
    }

    /// A row's log decay is in the g of each row from there to the end of its chunk. One warp sums them.
    __device__ void writeDecays() const {
        float carried = 0;
        for (const Dots& share : shared_.dots) carried += share.ofStates;
        for (int half = 1; half >= 0; --half) {
            const int row = half * warpLanes + laneIndex();
            const int after = shared_.chunkEnds[row] - start_ - row - 1;
            const float3 dots = shared_.totals[row];
            float sum = dots.x + dots.y - dots.z;
            for (int distance = 1; distance < warpLanes; distance *= 2) {
                const float later = __shfl_down_sync(wholeWarp, sum, distance);
                if (distance <= min(after, warpLanes - 1 - laneIndex())) sum += later;
            }
            // Past the second half comes the state, and past the first the second.
            if (after + half > warpLanes - 1 - laneIndex()) sum += carried;
            carried = __shfl_sync(wholeWarp, sum, 0);
            if (row < rows_) problem_.logRateParts[problem_.headIndex(start_ + row, head_)] = sum;
        }
    }

    const DeltaNetGradientProblem& problem_;
    const DeltaNetProblem& p_;
    Shared& shared_;
    TileRecord& record_;
    const int head_;
    const int start_;
    const int rows_;
    BlockSums dQueries_[tileBlocks] = {};
    BlockSums dRead_[tileBlocks] = {};
    BlockSums dWritten_[tileBlocks] = {};
};

__global__ __launch_bounds__(threads, 1) void tileKernel(const __grid_constant__ DeltaNetGradientProblem problem) {
    extern __shared__ uint4 memory[];
    pdlWaitAndTrigger();
    TileGradient{problem, *reinterpret_cast<Shared*>(memory)}.run();
}

}  // namespace

void tileGradient(const CudaQueue& queue, const DeltaNetGradientProblem& problem) {
    const DeltaNetProblem& p = problem.forward;
    launchKernel(queue, tileKernel, {ChunkScratch::tilesOf(p) * p.valueHeads, threads, sizeof(Shared)}, problem);
}

}  // namespace keel::kernels
