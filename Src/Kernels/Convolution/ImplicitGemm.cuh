#pragma once

#include <array>
#include <utility>

#include "Kernels/Convolution/Feed.cuh"
#include "Kernels/Cuda/Activate.cuh"

// Convolution on the tensor cores, as an implicit GEMM: a matrix product whose left-hand rows are the windows, gathered
// on their way into a ring of stages in shared memory. Every thread both loads and multiplies.
//
// `Cores` has what differs between Hopper and the other cards: how a stage is multiplied, and split-K.
namespace keel::kernels::implicit {

/// Each thread's sums, where other code can index them. It takes the place of the ring once that is done with.
template <Tiling Tile>
using Parked = float4[Tile.features / 8][Tile.threads()];

/// A thread's share of a tile: in two lines, a pack of every 32 features.
template <class T, Tiling Tile>
class Sums {
public:
    static constexpr int count = Tile.features / 2;

    __device__ Sums(const ConvolutionProblem& p, const Job<Tile>& job, bool isOwner)
        : p_(p),
          place_(job.place + warpIndex() * 16 + fragmentRow()),
          feature_(job.group * p.groupFeatures + job.feature + fragmentPair() * pack),
          endFeature_(isOwner ? (job.group + 1) * p.groupFeatures : 0) {}

    // The sums start as the bias plus the residual, whose loads then need neither time nor registers of their own.

    __device__ void startWithBias() {
#pragma unroll
        for (int i = 0; i < 2 * packs; ++i) {
            const int feature = featureOf(i / 2) + i % 2 * 4;
            const Floats<4> bias = loadPackOrZeros<float, 4>(feature < endFeature_ ? p_.bias : nullptr, feature);
#pragma unroll
            for (int j = 0; j < 4; ++j) sum(0, i / 2, i % 2 * 4 + j) = sum(1, i / 2, i % 2 * 4 + j) = bias[j];
        }
    }

    __device__ void addResidual() {
        if (p_.residual == nullptr) return;
        uint4 bits[2][packs];
        forEachPack([&](int line, int index) {
            const T* const from = static_cast<const T*>(p_.residual) + offsetOf(line, index);
            bits[line][index] = has(line, index) ? *reinterpret_cast<const uint4*>(from) : uint4{};
        });
        forEachPack([&](int line, int index) {
            const Floats<pack> residual = unpack<T>(bits[line][index]);
#pragma unroll
            for (int i = 0; i < pack; ++i) sum(line, index, i) += residual[i];
        });
    }

    __device__ void park(Parked<Tile>& parked) const {
#pragma unroll
        for (int i = 0; i < count; i += 4)
            parked[i / 4][threadIdx.x] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    }

    /// Any activation but ReLU is long, so it is compiled once, in a loop over parked sums.
    __device__ void activateAll(Parked<Tile>& parked) {
        if (p_.activation == Activation::Relu) {
#pragma unroll
            for (float& value : values) value = activate(Activation::Relu, value);
        } else if (p_.activation != Activation::None) {
            park(parked);
#pragma unroll 1
            for (auto& fours : parked) {
                float4& four = fours[threadIdx.x];
                four = {activate(p_.activation, four.x), activate(p_.activation, four.y),
                        activate(p_.activation, four.z), activate(p_.activation, four.w)};
            }
#pragma unroll
            for (int i = 0; i < count; i += 4) {
                const float4 four = parked[i / 4][threadIdx.x];
                values[i] = four.x;
                values[i + 1] = four.y;
                values[i + 2] = four.z;
                values[i + 3] = four.w;
            }
        }
    }

    __device__ void store() {
        forEachPack([&](int line, int index) {
            Floats<pack> results;
#pragma unroll
            for (int i = 0; i < pack; ++i) results[i] = sum(line, index, i);
            if (has(line, index)) storePack<T, pack>(p_.y, offsetOf(line, index), results);
        });
    }

    float values[count];  ///< In the tensor cores' order.

private:
    static constexpr int packs = Tile.features / quadFeatures;

    template <class Visit>
    __device__ static void forEachPack(Visit visit) {
#pragma unroll
        for (int i = 0; i < 2 * packs; ++i) visit(i / packs, i % packs);
    }

    __device__ float& sum(int line, int index, int i) {
        return values[index * 2 * pack + i / 2 * 4 + line * 2 + i % 2];
    }
    __device__ int placeOf(int line) const { return place_ + line * 8; }
    __device__ int featureOf(int index) const { return feature_ + index * quadFeatures; }
    __device__ std::int64_t offsetOf(int line, int index) const {
        return std::int64_t{placeOf(line)} * p_.features() + feature_ + index * quadFeatures;
    }
    __device__ bool has(int line, int index) const {
        return placeOf(line) < p_.window.places() && featureOf(index) < endFeature_;
    }

    const ConvolutionProblem& p_;
    int place_;
    int feature_;
    int endFeature_;
};

template <class Cores, class T, int Index>
__global__ __launch_bounds__(tilings[Index].threads(), tilings[Index].residents) void implicitGemmKernel(
    const __grid_constant__ ConvolutionProblem p, int clusterBlocks) {
    constexpr Tiling tile = tilings[Index];
    constexpr int ahead = tile.stages - 1;
    constexpr bool maySplit = Cores::isHopper && tile.mostSplits > 1;
    extern __shared__ __align__(1024) uint4 memory[];
    auto* const stages = reinterpret_cast<Stage<T, tile>*>(memory);
    auto& parked = *reinterpret_cast<Parked<tile>*>(memory);
    static_assert(sizeof parked <= tile.stages * sizeof *stages);

    // Of a split tile, each block finishes the places of some of the warps.
    const int splits = maySplit ? clusterBlocks : 1;
    const Job<tile> job{p, static_cast<unsigned>(splits)};
    const bool isOwner = warpIndex() % splits == job.split;
    const Feed<T, tile> feed{p, job};
    Sums<T, tile> sums{p, job, isOwner};

    // With PDL, the first filters load before the previous kernel has ended.
#pragma unroll 1
    for (int step = 0; step < min(ahead, job.steps); ++step) feed.loadFilters(stages[step], step);
    sums.startWithBias();
    pdlWaitAndTrigger();
#pragma unroll 1
    for (int step = 0; step < ahead; ++step) {
        if (step < job.steps) feed.loadWindows(stages[step], step);
        closeCopyGroup();
    }
    sums.addResidual();

    __builtin_assume(job.steps > 0);
#pragma unroll 1
    for (int step = 0, slot = 0, freeSlot = ahead; step < job.steps; ++step) {
        awaitCopyGroups<ahead - 1>(ahead - 1);
        Cores::publishCopies();
        __syncthreads();  // This step's stage is full, and nobody still reads the last one's.
        Cores::multiply(sums.values, stages[slot], [&] {
            if (step + ahead < job.steps) {
                feed.loadFilters(stages[freeSlot], step + ahead);
                feed.loadWindows(stages[freeSlot], step + ahead);
            }
            closeCopyGroup();
        });
        freeSlot = slot;
        slot = slot == ahead ? 0 : slot + 1;
    }

    __syncthreads();  // The ring makes way for parked sums.
    if constexpr (maySplit) {
        if (splits > 1) Cores::addSplits(sums, parked, job.split, splits, isOwner);
    }
    sums.activateAll(parked);
    sums.store();
}

template <class Cores, class T, int... Indices>
void launchAmong(const CudaQueue& queue, const ConvolutionProblem& p, const Choice& choice,
                 std::integer_sequence<int, Indices...>) {
    const std::array choices{implicitGemmKernel<Cores, T, Indices>...};
    const Tiling& tiling = tilings[choice.tiling];
    launchKernel(queue, choices.at(choice.tiling),
                 {.blocks = countBlocks(p, choice),
                  .threads = tiling.threads(),
                  .sharedBytes = tiling.stages * (tiling.places + tiling.features) * stepDepth * sizeof(T),
                  .sharesMultiprocessor = !tiling.gathers,  // A gather needs the room for L1.
                  .clusterBlocks = choice.splits},
                 p, choice.splits);
}

template <class Cores>
void launchOn(const CudaQueue& queue, const ConvolutionProblem& p, const Choice& choice) {
    constexpr std::make_integer_sequence<int, tilingCount> indices;
    withNarrowElement(p.type, [&]<class T>() { launchAmong<Cores, T>(queue, p, choice, indices); });
}

}  // namespace keel::kernels::implicit
