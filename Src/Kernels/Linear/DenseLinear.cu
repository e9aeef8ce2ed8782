// The warp-specialized GEMM for unquantized 16-bit layers on Hopper, with the bias and either the residual or the exact
// GELU fused in.
//
// One producer thread fills a ring buffer of stages by TMA, and a consumer warpgroup multiplies a tile at a time with
// wgmma. With many rows the blocks are persistent, and two consumers take turns at the tensor cores (ping-pong), so
// that one runs its epilogue while the other multiplies. With few rows the time goes to latency: tiles are small, each
// has a block of its own, and a thread block cluster may split the inputs (split-K).

#include <array>
#include <utility>

#include "Kernels/Cuda/WarpgroupProduct.cuh"
#include "Kernels/Linear/DenseFeed.cuh"
#include "Kernels/Linear/LinearCuda.h"

namespace keel::kernels {
namespace dense {
namespace {

/// The erf form. The normal tail is two to the power of a minimax polynomial, within a relative 1e-5 over fp16's range
/// and 1e-4 over bf16's, and beyond them it only falls.
__device__ float gelu(float x) {
    constexpr float fit[]{-2.29140951e-9F, 1.619008e-7F,   -5.02680996e-6F, 9.09343289e-5F, -1.07567024e-3F,
                          8.90744943e-3F,  -0.0545504242F, -0.458048344F,   -1.15135527F,   -0.999992549F};
    float tail = fit[0];
#pragma unroll
    for (int i = 1; i < sizeof fit / sizeof *fit; ++i) tail = fmaf(tail, fabsf(x), fit[i]);
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
    return x * (x < 0 ? tail : 1 - tail);
}

/// A predicated store. Unlike a branch, it lets the work on neighbouring packs interleave.
__device__ void storeIf(bool condition, void* to, const uint4& bits) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
                 "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "r"(int{condition}));
}

/// A thread's share of one tile: a pack of eight outputs from each group, in two lines of each subtile of 64 rows.
template <class T, Tiling Tile>
class TileShare {
    static constexpr int subtileRows = 64;
    static constexpr int warpRows = subtileRows / warpgroupWarps;
    static constexpr int subtiles = Tile.rows / subtileRows;
    static constexpr int lines = 2 * subtiles;
    static constexpr int groups = Tile.outputs / denseGroup;
    static constexpr int pack = widePack<T>;

public:
    __device__ TileShare(const LinearProblem& p, const Cut& cut, const Place<Tile>& tile, int warp)
        : p_(p),
          warp_(warp),
          row_(tile.row + warp * warpRows + fragmentRow()),
          column_(tile.output + fragmentPair() * pack),
          endRow_(min(tile.row + cut.tileRows, static_cast<int>(p.rows))) {}

    /// Of a split tile, each block finishes the rows of some of the warps.
    __device__ int owner() const { return warp_ % Tile.splits; }
    __device__ bool isOwn() const { return owner() == Place<Tile>::split(); }

    /// The sums start as the bias plus the residual, whose loads then need neither time nor registers of their own.
    __device__ void start(bool isFirst) {
        uint4 bias[groups];
#pragma unroll
        for (int group = 0; group < groups; ++group) bias[group] = load(p_.bias, columnOf(group), hasGroup(group));
        if (isFirst) pdlWaitAndTrigger();

        const auto startWith = [&](auto term) {
            forEachPack([&](int line, int group) {
                const Floats<pack> biases = unpack<T>(bias[group]);
#pragma unroll
                for (int i = 0; i < pack; ++i) sum(line, group, i) = term(biases[i], line, group, i);
            });
        };
        if (p_.residual == nullptr) {
            startWith([](float value, auto...) { return value; });
        } else {
            uint4 residual[lines][groups];
            forEachPack([&](int line, int group) {
                residual[line][group] = load(p_.residual, indexOf(line, group), hasPack(line, group));
            });
            startWith(
                [&](float value, int line, int group, int i) { return value + unpack<T>(residual[line][group])[i]; });
        }
        pin(sums_);
    }

    /// Adds the products of this item of the ring and those after it. Calls `allStarted` ahead of the last wait.
    template <class Signal>
    __device__ void multiply(Shared<T, Tile>& shared, unsigned item, int steps, Signal allStarted) {
        __builtin_assume(steps > 0);  // Otherwise the compiler waits after every product.
#pragma unroll 1
        for (int step = 0; step < steps; ++step, ++item) {
            shared.ring.await(item);
            const auto& stage = shared.stages[shared.ring.slotOf(item)];
            const SharedMatrix x{&stage.x};
            const SharedMatrix weight{&stage.weight};
            startProducts(sums_, [&] {
#pragma unroll
                for (int input = 0; input < stepInputs; input += 16) {
#pragma unroll
                    for (int subtile = 0; subtile < subtiles; ++subtile) {
                        multiplyTransposed<T, true, Tile.outputs / 2>(
                            &sum(2 * subtile, 0, 0), x.at(subtile * subtileRows, input), weight.at(0, input));
                    }
                }
            });
            awaitProducts<1>(sums_);
            if (step > 0) shared.ring.release(item - 1);
        }
        allStarted();
        awaitProducts<0>(sums_);
        shared.ring.release(item - 1);
    }

    /// The split-K reduction: sums go through distributed shared memory to their owner, which adds them in fixed order.
    __device__ void gather(Shared<T, Tile>& shared) {
        constexpr int others = Tile.splits - 1;
        auto* const parts = &shared.parts[warp_ / Tile.splits * others];
        Barrier& gathered = shared.gathered[warp_];
        if (!isOwn()) {
            auto& part = parts[(Place<Tile>::split() + others - owner()) % Tile.splits];
#pragma unroll
            for (int i = 0; i < count; i += 4) {
                sendTo(owner(), part[i / 4][laneIndex()], {sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]},
                       gathered);
            }
            return;
        }
        if (laneIndex() == 0) gathered.arriveExpecting(others * sizeof *parts);
        gathered.awaitPhase(0);
#pragma unroll
        for (int i = 0; i < others * count; i += 4) {
            const Floats<4> four = loadPack<float, 4>(&parts[i / count][i % count / 4][laneIndex()], 0);
#pragma unroll
            for (int j = 0; j < 4; ++j) sums_[i % count + j] += four[j];
        }
    }

    template <class Activate>
    __device__ void store(Activate activate) {
#pragma unroll
        for (int line = 0; line < lines; ++line) {
#pragma unroll
            for (int group = 0; group < groups; ++group) {
                Floats<pack> values;
#pragma unroll
                for (int i = 0; i < pack; ++i) values[i] = activate(sum(line, group, i));
                uint4 bits;
                storePack<T, pack>(&bits, 0, values);
                storeIf(hasPack(line, group), static_cast<T*>(p_.y) + indexOf(line, group), bits);
            }
        }
    }

private:
    static constexpr int count = lines * groups * pack;

    template <class Visit>
    __device__ static void forEachPack(Visit visit) {
#pragma unroll
        for (int i = 0; i < groups * lines; ++i) visit(i % lines, i / lines);
    }

    __device__ static uint4 load(const void* from, std::int64_t index, bool exists) {
        return exists && from != nullptr ? *reinterpret_cast<const uint4*>(static_cast<const T*>(from) + index)
                                         : uint4{};
    }

    /// The tensor cores' order, undone by mapShuffledWeight.
    __device__ float& sum(int line, int group, int i) {
        return sums_[(line / 2 * groups + group) * 2 * pack + i / 2 * 4 + line % 2 * 2 + i % 2];
    }
    __device__ int rowOf(int line) const { return row_ + line / 2 * subtileRows + line % 2 * 8; }
    __device__ int columnOf(int group) const { return column_ + group * denseGroup; }
    __device__ std::int64_t indexOf(int line, int group) const {
        return std::int64_t{rowOf(line)} * static_cast<int>(p_.outputs) + column_ + group * denseGroup;
    }
    __device__ bool hasGroup(int group) const { return isOwn() && columnOf(group) < static_cast<int>(p_.outputs); }
    __device__ bool hasPack(int line, int group) const { return hasGroup(group) && rowOf(line) < endRow_; }

    const LinearProblem& p_;
    int warp_;
    int row_;
    int column_;
    int endRow_;
    float sums_[count];
};

template <class T, Tiling Tile>
__device__ void consume(const LinearProblem& p, const Cut& cut, Shared<T, Tile>& shared, int consumer, int warp) {
    for (unsigned n = consumer; Place<Tile>::job(n) < cut.jobs; n += Tile.consumers()) {
        TileShare<T, Tile> share{p, cut, {cut, Place<Tile>::job(n)}, warp};
        share.start(n == consumer);
        if (Tile.persistent && n > 0) shared.turns[consumer].awaitPhase((n - 1) / 2 % 2);
        share.multiply(shared, n * cut.steps, cut.steps, [&] {
            if constexpr (Tile.persistent) shared.turns[1 - consumer].arrive();
        });
        if constexpr (Tile.splits > 1) share.gather(shared);
        if (!share.isOwn()) return;
        if (p.activation == Activation::Gelu) {
            share.store([](float value) { return gelu(value); });
        } else {
            share.store([](float value) { return value; });
        }
        if (!Tile.persistent) return;
    }
}

/// A persistent block's producer gives up registers, which change hands only between whole warpgroups.
template <int Choice>
constexpr int blockThreads = tilings[Choice].persistent ? 3 * warpgroupThreads : warpgroupThreads + warpLanes;

template <class T, int Choice>
__global__ __launch_bounds__(blockThreads<Choice>, 1)
    __cluster_dims__(tilings[Choice].clusterBlocks()) void denseKernel(const __grid_constant__ LinearProblem p,
                                                                       const __grid_constant__ TensorMaps maps,
                                                                       const __grid_constant__ Cut cut) {
    constexpr Tiling tile = tilings[Choice];
    constexpr int feedWarp = tile.consumers() * warpgroupWarps;
    extern __shared__ __align__(1024) uint4 memory[];
    auto& shared = reinterpret_cast<Shared<T, tile>&>(*memory);
    const int warp = uniformWarpIndex();
    if (threadIdx.x == 0) shared.initialise();
    if (threadIdx.x == warpLanes) prefetchMap(maps.weight);
    tile.clusterBlocks() > 1 ? syncCluster() : __syncthreads();

    if (warp >= feedWarp) {
        if constexpr (tile.persistent) yieldRegisters<24>();
        if (warp == feedWarp && isElected()) feed(cut, maps, shared);
    } else {
        if constexpr (tile.persistent) claimRegisters<240>();
        consume(p, cut, shared, warp / warpgroupWarps, warp % warpgroupWarps);
    }
}

template <class T, int Choice>
void launchTiling(const CudaQueue& queue, const LinearProblem& p) {
    constexpr Tiling tile = tilings[Choice];
    const Cut cut{p, tile};
    const TensorMaps maps{
        mapPanels(p.x, static_cast<int>(p.inputs), {p.rows, p.inputs, cut.tileRows}, {1, p.inputs, 1}),
        mapShuffledWeight(p, tile.outputs / tile.sharers())};
    const int clusters = tile.persistent ? std::min(cut.jobs, queue.multiprocessors / tile.clusterBlocks()) : cut.jobs;
    launchKernel(queue, denseKernel<T, Choice>,
                 {.blocks = std::int64_t{clusters} * tile.clusterBlocks(),
                  .threads = blockThreads<Choice>,
                  .sharedBytes = sizeof(Shared<T, tile>),
                  .sharesMultiprocessor = true},
                 p, maps, cut);
}

template <class T, int... Choices>
void launchChosen(const CudaQueue& queue, const LinearProblem& p, std::integer_sequence<int, Choices...>) {
    constexpr std::array launchers{launchTiling<T, Choices>...};
    launchers[chooseTiling(p, queue.multiprocessors)](queue, p);
}

}  // namespace
}  // namespace dense

bool tryDense(const CudaQueue& queue, const LinearProblem& p) {
    constexpr std::int64_t mostRowsWithoutBias = 512;  // Past it, a decoder's bare products are as quick in cuBLASLt.
    const bool activates = p.activation != Activation::None;
    if (activates ? p.residual != nullptr : p.bias == nullptr && p.rows > mostRowsWithoutBias) return false;
    if (!allowsWidePacks(p.type, p.inputs, p.x, p.weight, p.bias, p.residual, p.y)) return false;
    if (!hasWarpgroups(queue)) return false;
    constexpr std::make_integer_sequence<int, std::size(dense::tilings)> choices;
    withNarrowElement(p.type, [&]<class T>() { dense::launchChosen<T>(queue, p, choices); });
    return true;
}

}  // namespace keel::kernels
