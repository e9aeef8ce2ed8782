// A block is a part. A thread keeps to one pack of columns, so its sums for the gain and the bias stay in registers,
// and it fetches its next row while its team works on this one.

#include <algorithm>
#include <bit>

#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/Cuda/Rows.cuh"
#include "Kernels/Norm/NormGradient.h"

namespace keel::kernels {
namespace {

/// The threads that share a row: a power of two within a warp, or else whole warps.
struct Team {
    int threads;
    int lanes;      ///< Those in one warp.
    int warps;      ///< Zero for less than a warp.
    int warpSlots;  ///< The warps, rounded up to a power of two.

    explicit Team(unsigned packs)
        : threads(static_cast<int>(packs <= warpLanes ? std::bit_ceil(packs) : roundUp(packs, warpLanes))),
          lanes(std::min(threads, warpLanes)),
          warps(threads / warpLanes),
          warpSlots(static_cast<int>(std::bit_ceil<unsigned>(warps))) {}
};

template <int Count>
__device__ void sumLanes(Floats<Count>& values, int lanes) {
#pragma unroll
    for (int bit = 1; bit < warpLanes; bit *= 2) {
        if (bit >= lanes) break;
#pragma unroll
        for (int i = 0; i < Count; ++i) values[i] += __shfl_xor_sync(wholeWarp, values[i], bit);
    }
}

/// The whole block calls it. It has only one barrier, so calls that follow each other count their turns.
template <int Count>
__device__ Floats<Count> sumTeam(Floats<Count> values, const Team& team, int firstWarp, int turn) {
    __shared__ Floats<Count> ofWarp[2][warpLanes];
    sumLanes(values, team.lanes);
    if (team.warps <= 1) return values;
    if (laneIndex() == 0) ofWarp[turn % 2][warpIndex()] = values;
    __syncthreads();
    const int slot = laneIndex() & (team.warpSlots - 1);
    values = slot < team.warps ? ofWarp[turn % 2][firstWarp + slot] : Floats<Count>{};
    sumLanes(values, team.warpSlots);
    return values;
}

/// Adds up the teams' sums for each column, in order.
template <int N>
__device__ void storePart(const Floats<N>& sums, Floats<N>* ofThread, int teamThreads, int width, float* parts) {
    if (parts == nullptr) return;
    __syncthreads();
    ofThread[threadIdx.x] = sums;
    __syncthreads();
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        float sum = 0;
        for (int thread = column / N; thread < blockDim.x; thread += teamThreads) sum += ofThread[thread][column % N];
        parts[std::int64_t{blockIdx.x} * width + column] = sum;
    }
}

template <class T>
__global__ __launch_bounds__(maxRowThreads) void heldGradientKernel(NormGradientProblem p, Team team, int turns,
                                                                    float perElement) {
    constexpr int N = widePack<T>;
    __shared__ union {
        uint4 gains[maxRowThreads];  // In registers they would spill.
        Floats<N> sums[maxRowThreads];
    } ofThread;
    const int packs = static_cast<int>(p.width) / N;
    const int teams = blockDim.x / team.threads;
    const int pack = threadIdx.x % team.threads;
    const int firstWarp = threadIdx.x / team.threads * team.warps;
    // Places count packs. A thread past the last row has zeros, and a surplus thread starts there.
    const std::int64_t end = p.rows * packs;
    const int step = gridDim.x * teams * packs;
    std::int64_t at = pack < packs ? (blockIdx.x * teams + threadIdx.x / team.threads) * packs + pack : end;
    const auto fetch = [&](const void* from, std::int64_t place) {
        return place < end ? static_cast<const uint4*>(from)[place] : uint4{};
    };

    pdlWaitAndTrigger();
    ofThread.gains[threadIdx.x] = pack < packs ? static_cast<const uint4*>(p.gain)[pack] : uint4{};
    Floats<N> gainSums{};
    Floats<N> biasSums{};
    uint4 nextX = fetch(p.x, at);
    uint4 nextDy = fetch(p.dy, at);
    for (int turn = 0; turn < turns; ++turn, at += step) {
        Floats<N> centred = unpack<T>(nextX);
        const uint4 dyBits = nextDy;
        const uint4 addendBits = p.addend != nullptr ? fetch(p.addend, at) : uint4{};
        nextX = fetch(p.x, at + step);
        nextDy = fetch(p.dy, at + step);

        if (p.kind == NormKind::Layer) {
            Floats<1> sum{};
#pragma unroll
            for (int i = 0; i < N; ++i) sum[0] += centred[i];
            sum = sumTeam(sum, team, firstWarp, turn);
            const float mean = at < end ? sum[0] * perElement : 0;
#pragma unroll
            for (int i = 0; i < N; ++i) centred[i] -= mean;
        }
        const Floats<N> dy = unpack<T>(dyBits);
        Floats<N> gain = loadPack<T, N>(&ofThread.gains[threadIdx.x], 0);
        Floats<3> sums{};
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const float gradient = dy[i] * (gain[i] + p.gainOffset);
            sums[0] += centred[i] * centred[i];
            sums[1] += gradient;
            sums[2] += gradient * centred[i];
        }
        sums = sumTeam(sums, team, firstWarp, turn);
        if (at >= end) continue;

        const NormRowGradient row{p.kind, rsqrtf(sums[0] * perElement + p.epsilon), sums[1] * perElement,
                                  sums[2] * perElement};
        gain = loadPack<T, N>(&ofThread.gains[threadIdx.x], 0);
        Floats<N> dx = unpack<T>(addendBits);
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const float scaled = dy[i] * row.scale;
            dx[i] += scaled * (gain[i] + p.gainOffset) - row.slope * centred[i] - row.shift;
            gainSums[i] += scaled * centred[i];
            biasSums[i] += dy[i];
        }
        if (p.dx != nullptr) storePack<T, N>(p.dx, at * N, dx);
    }
    storePart(gainSums, ofThread.sums, team.threads, packs * N, p.gainParts);
    storePart(biasSums, ofThread.sums, team.threads, packs * N, p.biasParts);
}

/// For any width. Each pass reads the row again, and a thread keeps its sums in its part's memory.
template <class T, int N>
__global__ __launch_bounds__(maxRowThreads) void anyGradientKernel(NormGradientProblem p, float perElement) {
    float* const gainSums = p.gainParts != nullptr ? p.gainParts + blockIdx.x * p.width : nullptr;
    float* const biasSums = p.biasParts != nullptr ? p.biasParts + blockIdx.x * p.width : nullptr;
    pdlWaitAndTrigger();
    forEachPack<N>(p.width, [&](std::int64_t column) {
        for (int i = 0; i < N; ++i) {
            if (gainSums != nullptr) gainSums[column + i] = 0;
            if (biasSums != nullptr) biasSums[column + i] = 0;
        }
    });
    for (std::int64_t start = blockIdx.x * p.width; start < p.rows * p.width; start += gridDim.x * p.width) {
        const T* const x = static_cast<const T*>(p.x) + start;
        const auto meanOf = [&](float share) { return reduceBlock(share, Sum{}) * perElement; };
        const float mean = p.kind == NormKind::Layer ? meanOf(foldRow<T, N>(x, p.width, 0, Sum{})) : 0;
        // Calls visit(i, centred, dy, gradient) for each element of a pack.
        const auto forEachIn = [&](std::int64_t column, auto visit) {
            const Floats<N> pack = loadPack<T, N>(x, column);
            const Floats<N> dy = loadPack<T, N>(p.dy, start + column);
            const Floats<N> gain = loadPack<T, N>(p.gain, column);
#pragma unroll
            for (int i = 0; i < N; ++i) visit(i, pack[i] - mean, dy[i], dy[i] * (gain[i] + p.gainOffset));
        };
        Floats<3> sums{};
        forEachPack<N>(p.width, [&](std::int64_t column) {
            forEachIn(column, [&](int, float centred, float, float gradient) {
                sums = {sums[0] + centred * centred, sums[1] + gradient, sums[2] + gradient * centred};
            });
        });
        const NormRowGradient row{p.kind, rsqrtf(meanOf(sums[0]) + p.epsilon), meanOf(sums[1]), meanOf(sums[2])};
        forEachPack<N>(p.width, [&](std::int64_t column) {
            Floats<N> dx = loadPackOrZeros<T, N>(p.addend, start + column);
            forEachIn(column, [&](int i, float centred, float dy, float gradient) {
                dx[i] += row.scale * gradient - row.slope * centred - row.shift;
                if (gainSums != nullptr) gainSums[column + i] += dy * row.scale * centred;
                if (biasSums != nullptr) biasSums[column + i] += dy;
            });
            if (p.dx != nullptr) storePack<T, N>(p.dx, start + column, dx);
        });
    }
}

}  // namespace

void launch(const CudaQueue& queue, const NormGradientProblem& p) {
    const float perElement = 1 / static_cast<float>(p.width);
    withPack(p.type, allowsWidePacks(p.type, p.width, p.x, p.gain, p.dy, p.addend, p.dx), [&]<class T, int N>() {
        const std::int64_t packs = p.width / N;
        if (N == 1 || packs > maxRowThreads) {
            const auto threads = static_cast<int>(std::min<std::int64_t>(roundUp(packs, warpLanes), maxRowThreads));
            return launchKernel(queue, anyGradientKernel<T, N>, {p.parts, threads}, p, perElement);
        }
        const Team team{static_cast<unsigned>(packs)};
        const int teams = maxRowThreads / team.threads;
        const auto turns = static_cast<int>(ceilDiv(p.rows, p.parts * teams));
        launchKernel(queue, heldGradientKernel<T>, {p.parts, teams * team.threads}, p, team, turns, perElement);
    });
}

}  // namespace keel::kernels
