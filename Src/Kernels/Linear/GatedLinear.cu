// The GEMM of a gated layer with many rows on Hopper. A thread has the sums of both the gate and its factor, so the
// double-width product is never read, and written only for training.
//
// Blocks are persistent, in pairs that multicast their weights: one loads the gate's rows and the other the factors'.
// A producer thread fills a ring buffer by TMA, and two consumer warpgroups each multiply 64 rows of x by the
// same weights. Tiles are as large as registers allow, because such products run at the card's power limit, where
// moving fewer bytes buys a faster clock.

#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Cuda/Cluster.cuh"
#include "Kernels/Cuda/TensorMap.cuh"
#include "Kernels/Cuda/WarpgroupProduct.cuh"
#include "Kernels/Linear/GatedTiling.h"
#include "Kernels/Linear/LinearCuda.h"
#include "Kernels/Linear/WeightFormats.cuh"

namespace keel::kernels {
namespace gated {
namespace {

constexpr int feedWarp = consumers * warpgroupWarps;
constexpr int threads = (feedWarp + 1) * warpLanes;

template <int Outputs>
struct Shared {
    static constexpr int stages = Outputs == wideTile ? 4 : 5;

    struct Stage {
        Panel<std::uint16_t, consumerRows> x[consumers];
        Panel<std::uint16_t, 2 * Outputs> weights;
    };

    __device__ Stage& stageOf(unsigned item) { return slots[ring.slotOf(item)]; }

    Stage slots[stages];
    ClusterRing<stages, sharers> ring;
};

struct Cut {
    CUtensorMap x;
    CUtensorMap weight;
    int tilesDown;
    int tilesAcross;
    int bandHeight;  ///< In tiles. A band of x stays in L2 while all the weights pass it once.
    int steps;
};

__device__ int sharer() {
    return blockIdx.x % sharers;
}

struct Tile {
    int row;
    int output;

    /// The sharers take turns, so that both have one consumer at work in a tile that is half full.
    __device__ int rowOf(int consumer) const { return row + (consumer * sharers + sharer()) * consumerRows; }
};

/// Tiles go down a band first. Each wave starts one lower, so that the short tiles do not all fall to the same blocks.
template <int Outputs, class Visit>
__device__ void forEachTile(const Cut& cut, Visit visit) {
    const int clusters = gridDim.x / sharers;
#pragma unroll 1
    for (int tile = blockIdx.x / sharers; tile < cut.tilesDown * cut.tilesAcross; tile += clusters) {
        const int top = tile / (cut.bandHeight * cut.tilesAcross) * cut.bandHeight;
        const int height = min(cut.bandHeight, cut.tilesDown - top);
        const int inBand = tile - top * cut.tilesAcross;
        const int across = inBand / height;
        const int turn = clusters % height == 0 ? across * height / clusters : 0;
        visit(Tile{(top + (inBand + turn) % height) * tileRows, across * Outputs});
    }
}

/// The producer thread. With PDL, its first weights load before the previous kernel has ended.
template <int Outputs>
__device__ void feed(const LinearProblem& p, const Cut& cut, Shared<Outputs>& shared) {
    using Stage = typename Shared<Outputs>::Stage;
    const auto liveConsumers = [&](const Tile& tile) {
        return int{tile.rowOf(0) < p.rows} + int{tile.rowOf(1) < p.rows};
    };
    const auto loadWeights = [&](const Tile& tile, int step, unsigned item) {
        Barrier& arrival = shared.ring.claim(item);
        arrival.arriveExpecting(sizeof(Stage::weights) + liveConsumers(tile) * sizeof(Stage::x[0]));
        copyBoxToPair(shared.stageOf(item).weights.rows[sharer() * Outputs], cut.weight,
                      {step * panelWidth, tile.output, sharer()}, arrival);
    };

    prefetchMap(cut.x);
    const int early = min(shared.stages, cut.steps);
    unsigned item = 0;
    forEachTile<Outputs>(cut, [&](const Tile& tile) {
        if (item == 0) {
#pragma unroll 1
            for (int step = 0; step < early; ++step) loadWeights(tile, step, step);
            pdlWaitAndTrigger();
        }
#pragma unroll 1
        for (int step = 0; step < cut.steps; ++step, ++item) {
            if (item >= early) loadWeights(tile, step, item);
#pragma unroll 1
            for (int consumer = 0; consumer < liveConsumers(tile); ++consumer) {
                copyBox(&shared.stageOf(item).x[consumer], cut.x, {step * panelWidth, tile.rowOf(consumer), 0},
                        shared.ring.arrivalOf(item));
            }
        }
    });
    shared.ring.close(item);
}

/// A thread's share of a tile: a pair of outputs from each run of eight, in two lines that are eight rows apart.
template <class T, bool IsFp8, int Outputs>
class TileShare {
public:
    __device__ TileShare(const LinearProblem& p, const Tile& tile, int warp)
        : p_(p),
          row_(tile.rowOf(warp / warpgroupWarps) + warp % warpgroupWarps * 16 + fragmentRow()),
          output_(tile.output) {
        if constexpr (IsFp8) {
            const int output = min(output_ + laneIndex() / 2 * 8, outputs() - 1);
            prefetchToL1(weightScales() + laneIndex() % 2 * outputs() + output);
            prefetchToL1(inputScales() + min(row_ + laneIndex() % 2 * 8, rows() - 1));
        }
    }

    /// It waits for each step's products, while the other consumer keeps the tensor cores busy. That frees a stage
    /// sooner, and the ring has few.
    __device__ void multiply(Shared<Outputs>& shared, int consumer, unsigned item, int steps) {
#pragma unroll 1
        for (int step = 0; step < steps; ++step, ++item) {
            shared.ring.await(item);
            const auto& stage = shared.stageOf(item);
            multiplyPanels<T, IsFp8>(sums_, SharedMatrix{&stage.x[consumer]}, SharedMatrix{&stage.weights});
            awaitProducts<0>(sums_);
            shared.ring.release(item);
        }
    }

    __device__ void finish() {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if constexpr (IsFp8) scale(half);
            if (p_.bias != nullptr) add(half, 0b11, p_.bias, half);
            if (p_.sums != nullptr) store(half, p_.sums, 2 * p_.outputs);
        }
        switch (p_.activation) {
            case Activation::Silu: applyGate<Activation::Silu>(); break;
            case Activation::GeluTanh: applyGate<Activation::GeluTanh>(); break;
            default: applyGate<Activation::Gelu>();
        }
#pragma unroll
        for (int line = 0; line < 2; ++line) {
            if (p_.residual != nullptr) add(0, 1 << line, p_.residual, rowOf(line));
        }
        store(0, p_.y, p_.outputs);
    }

private:
    static constexpr int runs = Outputs / 8;  ///< Of the gate. As many of its factors follow.

    __device__ int rows() const { return static_cast<int>(p_.rows); }
    __device__ int outputs() const { return static_cast<int>(p_.outputs); }
    __device__ const float* weightScales() const { return p_.quantized().template scales<float>(p_.weight); }
    __device__ const float* inputScales() const { return p_.roundedInput().template scales<float>(p_.x); }

    /// Calls `visit(terms, line, first, second)` for the pairs of sums of the gate (half 0) or of its factors. The
    /// terms are the same pair of `row`, which has one for each output, or zeros past the last.
    template <class Pair, class Element, class Visit>
    __device__ void forEachPair(int half, const Element* row, Visit visit) {
        const auto* const own = reinterpret_cast<const Pair*>(row + output_) + fragmentPair();
#pragma unroll
        for (int run = 0; run < runs; ++run) {
            const Pair terms = 8 * run < outputs() - output_ ? own[4 * run] : Pair{};
            float* const sums = sums_ + 4 * (half * runs + run);
            visit(terms, 0, sums[0], sums[1]);
            visit(terms, 1, sums[2], sums[3]);
        }
    }

    /// A line past the last row stands for that one.
    __device__ int rowOf(int line) const { return min(row_ + 8 * line, rows() - 1); }

    __device__ void scale(int half) {
        const float ofLine[]{inputScales()[rowOf(0)], inputScales()[rowOf(1)]};
        forEachPair<float2>(half, weightScales() + half * p_.outputs,
                            [&](float2 scales, int line, float& first, float& second) {
                                first *= ofLine[line] * scales.x;
                                second *= ofLine[line] * scales.y;
                            });
    }

    /// Adds a row of the bias or the residual to the lines whose bits are set.
    __device__ void add(int half, unsigned lines, const void* matrix, std::int64_t row) {
        forEachPair<PairOf<T>>(half, static_cast<const T*>(matrix) + row * p_.outputs,
                               [&](PairOf<T> terms, int line, float& first, float& second) {
                                   if ((lines >> line & 1) == 0) return;
                                   first += static_cast<float>(terms.x);
                                   second += static_cast<float>(terms.y);
                               });
    }

    template <Activation Kind>
    __device__ void applyGate() {
#pragma unroll
        for (int i = 0; i < Outputs / 2; ++i) sums_[i] = activate(Kind, sums_[i]) * sums_[Outputs / 2 + i];
    }

    /// Neighbouring lanes trade pairs of two runs, so that each has four outputs and a quad fills a sector.
    __device__ void store(int half, void* matrix, std::int64_t pitch) const {
        const bool isOdd = fragmentPair() % 2 != 0;
        const int first = output_ + fragmentPair() / 2 * 4 + (isOdd ? 8 : 0);
#pragma unroll
        for (int line = 0; line < 2; ++line) {
            T* const y = static_cast<T*>(matrix) + (row_ + 8 * line) * pitch + half * p_.outputs + first;
#pragma unroll
            for (int run = 0; run < runs; run += 2) {
                const float* const own = sums_ + 4 * (half * runs + run) + 2 * line;
                const std::uint32_t left = packPair<T>(own[0], own[1]);
                const std::uint32_t right = packPair<T>(own[4], own[5]);
                const std::uint32_t other = __shfl_xor_sync(wholeWarp, isOdd ? left : right, 1);
                if (row_ + 8 * line < rows() && first + 8 * run < outputs())
                    *reinterpret_cast<uint2*>(y + 8 * run) = {isOdd ? other : left, isOdd ? right : other};
            }
        }
    }

    const LinearProblem& p_;
    int row_;
    int output_;
    float sums_[Outputs]{};
};

template <class T, bool IsFp8, int Outputs>
__device__ void consume(const LinearProblem& p, const Cut& cut, Shared<Outputs>& shared, int warp) {
    const int consumer = warp / warpgroupWarps;
    pdlWait();
    unsigned item = 0;
    forEachTile<Outputs>(cut, [&](const Tile& tile) {
        if (tile.rowOf(consumer) < p.rows) {
            TileShare<T, IsFp8, Outputs> share{p, tile, warp};
            share.multiply(shared, consumer, item, cut.steps);
            share.finish();
        } else {
#pragma unroll 1
            for (int step = 0; step < cut.steps; ++step) {
                shared.ring.await(item + step);
                __syncwarp();
                shared.ring.release(item + step);
            }
        }
        item += cut.steps;
    });
}

template <class T, bool IsFp8, int Outputs>
__global__ __launch_bounds__(threads, 1)
    __cluster_dims__(sharers) void gatedKernel(const __grid_constant__ LinearProblem p,
                                               const __grid_constant__ Cut cut) {
    extern __shared__ __align__(1024) uint4 memory[];
    auto& shared = reinterpret_cast<Shared<Outputs>&>(*memory);
    const int warp = uniformWarpIndex();
    if (threadIdx.x == 0) shared.ring.initialise(feedWarp);
    if (threadIdx.x == warpLanes) prefetchMap(cut.weight);
    syncCluster();

    if (warp < feedWarp) {
        consume<T, IsFp8>(p, cut, shared, warp);
    } else if (isElected()) {
        feed(p, cut, shared);
    }
}

template <class T, bool IsFp8, int Outputs>
void launchWidth(const CudaQueue& queue, const LinearProblem& p) {
    constexpr std::int64_t bandBytes = 16 << 20;
    // TMA is told that everything has 16 bits.
    const std::int64_t width = IsFp8 ? p.quantized().rowBytes() / 2 : p.inputs;
    const std::int64_t tilesDown = ceilDiv(p.rows, tileRows);
    const Cut cut{
        .x = mapPanels(p.x, static_cast<int>(width), {p.rows, width, consumerRows}, {1, width, 1}),
        .weight = mapPanels(p.weight, static_cast<int>(width), {p.outputs, width, Outputs}, {2, p.outputs * width, 1}),
        .tilesDown = static_cast<int>(tilesDown),
        .tilesAcross = static_cast<int>(ceilDiv(p.outputs, Outputs)),
        .bandHeight = static_cast<int>(std::min(ceilDiv(bandBytes, tileRows * width * 2), tilesDown)),
        .steps = static_cast<int>(ceilDiv(width, panelWidth))};
    launchKernel(queue, gatedKernel<T, IsFp8, Outputs>,
                 {.blocks = sharers * std::min(cut.tilesDown * cut.tilesAcross, queue.multiprocessors / sharers),
                  .threads = threads,
                  .sharedBytes = sizeof(Shared<Outputs>),
                  .sharesMultiprocessor = true},
                 p, cut);
}

template <class T, bool IsFp8>
void launchOperands(const CudaQueue& queue, const LinearProblem& p) {
    if (chooseTileOutputs(p, queue.multiprocessors) == wideTile) return launchWidth<T, IsFp8, wideTile>(queue, p);
    launchWidth<T, IsFp8, narrowTile>(queue, p);
}

}  // namespace
}  // namespace gated

void launchGated(const CudaQueue& queue, const LinearProblem& problem) {
    const LinearProblem p = withPreparedInput(queue, problem);
    withNarrowElement(p.type, [&]<class T>() {
        (roundsInputToFp8(p) ? gated::launchOperands<T, true> : gated::launchOperands<T, false>)(queue, p);
    });
}

}  // namespace keel::kernels
