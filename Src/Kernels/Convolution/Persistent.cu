// The implicit GEMM for large batches on Hopper: the persistent form of DenseLinear.cu, whose rows TMA gathers from the
// images (im2col mode). A block of ImplicitGemm.cuh spends as long on starting and ending as on four steps. Here the
// loads run ahead across tiles, and one consumer stores its tile while the other multiplies.

#include <algorithm>
#include <cstdlib>

#include "Kernels/Convolution/ImplicitGemm.h"
#include "Kernels/Convolution/Sums.cuh"
#include "Kernels/Cuda/WarpgroupProduct.cuh"
#include "Kernels/Linear/DenseFeed.cuh"

namespace keel::kernels::implicit {
namespace {

using dense::Cut;

/// The second is for 64 features or fewer.
constexpr dense::Tiling shapes[]{
    {.rows = 128, .outputs = 128, .stages = 7, .persistent = true},
    {.rows = 256, .outputs = 64, .stages = 5, .persistent = true},
};

/// TMA's bounding box, in which the windows' corners lie, as offsets from the first pixel and from the last.
struct Margins {
    int first;
    int last;

    explicit Margins(const WindowAxis& axis)
        : first(-axis.padding), last(first + (axis.outputs - 1) * axis.stride - (axis.inputs - 1)) {}
};

bool fitsMap(const WindowAxis& axis) {
    constexpr int mostOffset = 127;
    constexpr int mostStride = 8;
    const Margins margins{axis};
    return std::max({std::abs(margins.first), std::abs(margins.last), (axis.size - 1) * axis.dilation}) <= mostOffset &&
           axis.stride <= mostStride;
}

/// Each copy takes a panel's width of channels, from the same element of the windows at so many places.
CUtensorMap mapWindows(const ConvolutionProblem& p, int places) {
    const SlidingWindow& window = p.window;
    const cuuint64_t sizes[]{cuuint64_t(window.channels), cuuint64_t(window.across.inputs),
                             cuuint64_t(window.down.inputs), cuuint64_t(window.images)};
    const cuuint64_t strides[]{2 * sizes[0], 2 * sizes[0] * sizes[1], 2 * sizes[0] * sizes[1] * sizes[2]};
    const int firsts[]{Margins{window.across}.first, Margins{window.down}.first};
    const int lasts[]{Margins{window.across}.last, Margins{window.down}.last};
    const cuuint32_t steps[]{1, cuuint32_t(window.across.stride), cuuint32_t(window.down.stride), 1};
    CUtensorMap map;
    const CUresult status = KEEL_DRIVER(cuTensorMapEncodeIm2col, 12000)(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(p.x), sizes, strides, firsts, lasts, panelWidth,
        places, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
        throwLibraryError("CUDA", "describing a convolution's images to the TMA", "status " + std::to_string(status));
    return map;
}

/// A tile's windows, a step at a time: through a pixel's channels, then across, then down.
class WindowWalk {
public:
    __device__ WindowWalk(const SlidingWindow& window, unsigned place) : window_(window) {
        const unsigned line = place / window.across.outputs;
        image_ = static_cast<int>(line / window.down.outputs);
        row_ = static_cast<int>(line % window.down.outputs) * window.down.stride - window.down.padding;
        column_ = static_cast<int>(place % window.across.outputs) * window.across.stride - window.across.padding;
    }

    __device__ void copyNext(void* to, const CUtensorMap& from, Barrier& arrived) {
        asm volatile(
            "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
            "[%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(sharedAddress(to)),
            "l"(&from), "r"(channel_), "r"(column_), "r"(row_), "r"(image_), "r"(sharedAddress(&arrived)),
            "h"(static_cast<std::uint16_t>(across_ * window_.across.dilation)),
            "h"(static_cast<std::uint16_t>(down_ * window_.down.dilation))
            : "memory");
        if ((channel_ += panelWidth) < window_.channels) return;
        channel_ = 0;
        if (++across_ < window_.across.size) return;
        across_ = 0;
        ++down_;
    }

private:
    const SlidingWindow& window_;
    int image_;
    int row_;
    int column_;
    int channel_ = 0;
    int across_ = 0;
    int down_ = 0;
};

template <class T, dense::Tiling Tile>
__device__ void produce(const SlidingWindow& window, const Cut& cut, const dense::TensorMaps& maps,
                        dense::Shared<T, Tile>& shared) {
    using Place = dense::Place<Tile>;
    const int share = Place::sharer() * Tile.outputs / Tile.sharers();
    prefetchMap(maps.x);
    pdlWaitAndTrigger();
    unsigned item = 0;
    for (unsigned n = 0; Place::job(n) < cut.jobs; ++n) {
        const Place tile{cut, Place::job(n)};
        WindowWalk walk{window, static_cast<unsigned>(min(tile.row, window.places() - 1))};
#pragma unroll 1
        for (int step = 0; step < cut.steps; ++step, ++item) {
            auto& stage = shared.stages[shared.ring.slotOf(item)];
            Barrier& arrival = shared.ring.claim(item);
            arrival.arriveExpecting((cut.tileRows + Tile.outputs) * stepDepth * sizeof(T));
            walk.copyNext(&stage.x, maps.x, arrival);
            dense::copyWeights<Tile.sharers()>(stage.weight.rows[share], maps.weight, step * stepDepth,
                                               tile.output + share, arrival);
        }
    }
    shared.ring.close(item);
}

/// A layer with a residual is shallow as a rule, and would otherwise wait for it longer than it multiplies.
template <class T, dense::Tiling Tile>
__device__ void prefetchResidual(const ConvolutionProblem& p, const dense::Place<Tile>& tile) {
    constexpr int linesAcross = Tile.outputs / panelWidth;
    if (p.residual == nullptr) return;
#pragma unroll
    for (int first = 0; first < Tile.rows * linesAcross; first += warpgroupThreads) {
        const int line = first + threadIdx.x % warpgroupThreads;
        const int place = tile.row + line / linesAcross;
        const int feature = tile.output + line % linesAcross * panelWidth;
        if (place < p.window.places() && feature < p.features())
            prefetchToL2(static_cast<const T*>(p.residual) + std::int64_t{place} * p.features() + feature);
    }
}

template <class T, dense::Tiling Tile>
__device__ void consume(const ConvolutionProblem& p, const Cut& cut, dense::Shared<T, Tile>& shared, int consumer,
                        int warp) {
    using Place = dense::Place<Tile>;
    constexpr int subtiles = Tile.rows / subtilePlaces;
    constexpr int subtileSums = Tile.outputs / 2;
    pdlWaitAndTrigger();
    for (unsigned n = consumer; Place::job(n) < cut.jobs; n += Tile.consumers()) {
        const Place tile{cut, Place::job(n)};
        Sums<T, Tile.outputs, subtiles> sums{
            p, {tile.row + warp * 16, min(tile.row + cut.tileRows, p.window.places())}, {tile.output, p.features()}};
        sums.startWithBias();
        sums.addResidual();
        pin(sums.values);
        prefetchResidual<T, Tile>(p, {cut, Place::job(n + Tile.consumers())});
        if (n > 0) shared.turns[consumer].awaitPhase((n - 1) / 2 % 2);

        unsigned item = n * cut.steps;
        __builtin_assume(cut.steps > 0);  // Otherwise the compiler waits after every product.
#pragma unroll 1
        for (int step = 0; step < cut.steps; ++step, ++item) {
            shared.ring.await(item);
            const auto& stage = shared.stages[shared.ring.slotOf(item)];
            const SharedMatrix x{&stage.x};
            const SharedMatrix filters{&stage.weight};
            startProducts(sums.values, [&] {
#pragma unroll
                for (int k = 0; k < stepDepth; k += 16) {
#pragma unroll
                    for (int i = 0; i < subtiles; ++i) {
                        multiplyTransposed<T, true, subtileSums>(&sums.values[i * subtileSums],
                                                                 x.at(i * subtilePlaces, k), filters.at(0, k));
                    }
                }
            });
            awaitProducts<1>(sums.values);
            if (step > 0) shared.ring.release(item - 1);
        }
        shared.turns[1 - consumer].arrive();
        awaitProducts<0>(sums.values);
        shared.ring.release(item - 1);
        sums.rectify();
        sums.store();
    }
}

constexpr int threads = 3 * warpgroupThreads;

template <class T, int Shape>
__global__ __launch_bounds__(threads, 1) __cluster_dims__(shapes[Shape].clusterBlocks()) void persistentKernel(
    const __grid_constant__ ConvolutionProblem p, const __grid_constant__ dense::TensorMaps maps,
    const __grid_constant__ Cut cut) {
    constexpr dense::Tiling tile = shapes[Shape];
    constexpr int producerWarp = tile.consumers() * warpgroupWarps;
    extern __shared__ __align__(1024) uint4 memory[];
    auto& shared = reinterpret_cast<dense::Shared<T, tile>&>(*memory);
    const int warp = uniformWarpIndex();
    if (threadIdx.x == 0) shared.initialise();
    if (threadIdx.x == warpLanes) prefetchMap(maps.weight);
    syncCluster();

    if (warp >= producerWarp) {
        yieldRegisters<40>();
        if (warp == producerWarp && isElected()) produce(p.window, cut, maps, shared);
    } else {
        claimRegisters<232>();
        consume(p, cut, shared, warp / warpgroupWarps, warp % warpgroupWarps);
    }
}

template <class T, int Shape>
void launchShape(const CudaQueue& queue, const ConvolutionProblem& p) {
    constexpr dense::Tiling tile = shapes[Shape];
    LinearProblem product;
    product.rows = p.window.places();
    product.inputs = p.depth();
    product.outputs = p.features();
    product.weight = p.filters;
    const Cut cut{product, tile};
    const dense::TensorMaps maps{mapWindows(p, cut.tileRows),
                                 dense::mapShuffledWeight(product, tile.outputs / tile.sharers())};
    const int clusters = std::min(cut.jobs, queue.multiprocessors / tile.clusterBlocks());
    launchKernel(queue, persistentKernel<T, Shape>,
                 {.blocks = std::int64_t{clusters} * tile.clusterBlocks(),
                  .threads = threads,
                  .sharedBytes = sizeof(dense::Shared<T, tile>),
                  .sharesMultiprocessor = true},
                 p, maps, cut);
}

}  // namespace

bool canPersist(const ConvolutionProblem& p) {
    constexpr std::int64_t leastElements = 1 << 16;  // Some drivers' im2col maps are wrong under 128 KiB.
    const SlidingWindow& window = p.window;
    return p.groups == 1 && !window.channelsFirst && window.channels % stepDepth == 0 &&
           p.features() % quadFeatures == 0 && isReluOrNone(p.activation) && fitsMap(window.down) &&
           fitsMap(window.across) && window.elements() >= leastElements && allowsWidePacks(p.type, 0, p.x);
}

void launchPersistent(const CudaQueue& queue, const ConvolutionProblem& p) {
    withNarrowElement(p.type, [&]<class T>() {
        (p.features() > shapes[1].outputs ? launchShape<T, 0> : launchShape<T, 1>)(queue, p);
    });
}

}  // namespace keel::kernels::implicit
