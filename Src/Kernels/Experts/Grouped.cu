// The grouped product on mma.sync, and a plain one for whatever tensor cores cannot take. Grids hold the most tiles
// that any routing can make, and the blocks that find none end at once.

#include "Kernels/Experts/Grouped.cuh"
#include "Kernels/Linear/LinearCuda.h"
#include "Kernels/Linear/WeightSlab.cuh"

namespace keel::kernels {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * warpLanes;

/// A warp takes one output, for a few slots at a time.
template <class T>
__global__ __launch_bounds__(threads) void plainKernel(const __grid_constant__ ExpertProductProblem p) {
    constexpr int batch = 8;
    pdlWaitAndTrigger();
    const ExpertMatrices& m = p.matrices;
    const std::int64_t across = ceilDiv(p.outputs(), warps);
    const std::int64_t output = blockIdx.x % across * warps + warpIndex();
    const OwnTiles tiles{p};
    if (blockIdx.x / across >= tiles.count() || output >= p.outputs()) return;
    const SlotTile tile = tiles[static_cast<int>(blockIdx.x / across)];
    const QuantizedMatrix layout{m.quantization, m.experts * m.rows, m.inputs};

    for (int first = 0; first < tile.count; first += batch) {
        std::int64_t starts[batch];
#pragma unroll
        for (int i = 0; i < batch; ++i)
            starts[i] = inputRowOf(p, tile.first + min(first + i, tile.count - 1)) * m.inputs;
        // Each of the first lanes gets the result for its slot.
        const auto multiply = [&](std::int64_t row) {
            float sums[batch]{};
            for (std::int64_t column = laneIndex(); column < m.inputs; column += warpLanes) {
                const float weight = m.quantization == Quantization::None
                                         ? loadElement<T>(m.weight, row * m.inputs + column)
                                         : layout.at(m.weight, row, column);
#pragma unroll
                for (int i = 0; i < batch; ++i) sums[i] += weight * loadElement<T>(p.x, starts[i] + column);
            }
            float own = 0;
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                const float sum = reduceLanes(sums[i], Sum{});
                if (i == laneIndex()) own = sum;
            }
            return own + loadPackOrZeros<T, 1>(m.bias, row)[0];
        };
        const std::int64_t row = tile.expert * m.rows + output;
        float result = multiply(row);
        if (p.gated) result = applyGate(p.gate, result, multiply(row + p.outputs()));
        if (laneIndex() < min(batch, tile.count - first))
            storeElement<T>(p.y, (tile.first + first + laneIndex()) * p.outputs() + output, result);
    }
}

/// A slab of each warp's band, and the columns of x that meet them.
template <class Format, int Height>
struct Stage {
    Slabs<Format, warps> slabs;
    typename Format::Element x[Height][slabColumns<Format> + Format::inputPadding / 2];
};

/// A block takes up to `Height` slots of a tile, and a band for each warp.
template <class Format, int Height>
__global__ __launch_bounds__(threads) void warpsKernel(const __grid_constant__ GroupedProduct product,
                                                       const __grid_constant__ WeightRows weight, int depth) {
    using T = typename Format::Element;
    extern __shared__ uint4 memory[];
    __shared__ int inputRows[Height];
    auto* const stages = reinterpret_cast<Stage<Format, Height>*>(memory);
    const ExpertProductProblem& p = product.problem;
    pdlWaitAndTrigger();

    const int across = ceilDiv(product.bands.count, warps);
    const int down = ceilDiv(p.routing.tileSlots, Height);
    const OwnTiles tiles{p};
    if (blockIdx.x / across / down >= tiles.count()) return;
    SlotTile tile = tiles[blockIdx.x / across / down];
    const int skipped = blockIdx.x / across % down * Height;
    if (skipped >= tile.count) return;
    tile = {tile.expert, tile.first + skipped, min(tile.count - skipped, Height)};
    if (threadIdx.x < tile.count) inputRows[threadIdx.x] = inputRowOf(p, tile.first + threadIdx.x);
    __syncthreads();

    const int band = blockIdx.x % across * warps + warpIndex();
    const auto fetch = [&](Stage<Format, Height>& stage, int slab) {
        if (slab < weight.slabs) {
            const auto rowOf = [&](int row) { return product.bands.weightRow(tile.expert, band, row / 8, row % 8); };
            stage.slabs.fetchCodes(warpIndex(), weight, slab, rowOf);
            stage.slabs.fetchGroups(warpIndex(), weight, slab, rowOf);
            constexpr int columns = slabColumns<Format>;
            for (int i = threadIdx.x * 8; i < tile.count * columns; i += threads * 8) {
                const int column = slab * columns + i % columns;
                copyToShared(&stage.x[i / columns][i % columns],
                             static_cast<const T*>(p.x) + inputRows[i / columns] * p.matrices.inputs + column,
                             column < p.matrices.inputs);
            }
        }
        closeCopyGroup();
    };
#pragma unroll 1
    for (int stage = 0; stage < depth; ++stage) fetch(stages[stage], stage);
    const BandOutput<Format> output{product, tile, band};
    float sums[Height / 8][4]{};
#pragma unroll 1
    for (int slab = 0, stage = 0; slab < weight.slabs; ++slab, stage = stage + 1 == depth ? 0 : stage + 1) {
        awaitCopyGroups(depth - 1);
        __syncthreads();
        stages[stage].slabs.hold(warpIndex(), cacheLineBytes).multiply(sums, tile.count, [&](int eight) {
            return &stages[stage].x[min(eight * 8 + Format::inputRow(), tile.count - 1)][Format::inputColumn()];
        });
        __syncthreads();
        fetch(stages[stage], slab + depth);
    }
    output.template store<Height>(sums[0]);
}

template <class Format, int Height>
void launchOnWarps(const CudaQueue& queue, const GroupedProduct& product) {
    // Two blocks to a multiprocessor where each still has two stages, so that one computes while the other waits.
    constexpr std::size_t bytes = sizeof(Stage<Format, Height>);
    const int room = countStages(queue, bytes, 4096);
    const int depth = std::min(room >= 4 ? room / 2 : room, maxOpenCopyGroups);
    const RoutingProblem& routing = product.problem.routing;
    const std::int64_t blocks =
        routing.mostTiles() * ceilDiv(routing.tileSlots, Height) * ceilDiv(product.bands.count, warps);
    launchKernel(queue, warpsKernel<Format, Height>, {blocks, threads, depth * bytes}, product,
                 WeightRows{product.stacked}, depth);
}

bool suitsTensorCores(const ExpertProductProblem& p) {
    return p.routing.type != DType::F32 && p.matrices.rows % 16 == 0 && (!p.gated || SigmoidGate::covers(p.gate)) &&
           allowsWidePacks(p.routing.type, p.matrices.inputs, p.x, p.matrices.weight, p.y);
}

}  // namespace

void launch(const CudaQueue& queue, const ExpertProductProblem& p) {
    if (!suitsTensorCores(p)) {
        return withElement(p.routing.type, [&]<class T>() {
            launchKernel(queue, plainKernel<T>, {p.routing.mostTiles() * ceilDiv(p.outputs(), warps), threads}, p);
        });
    }
    const GroupedProduct product{p};
    // With so few rows to an expert the time goes on unpacking its weights, which wgmma would only hold up.
    const bool isSparse = p.matrices.quantization != Quantization::None &&
                          p.routing.pairs() <= std::int64_t{warpHeights[0] / 2} * p.routing.experts;
    if (!isSparse && tryGroupedOnWarpgroups(queue, product)) return;
    withNarrowFormat(product.stacked, [&]<class Format>() {
        isSparse || p.routing.tileSlots <= warpHeights[0] ? launchOnWarps<Format, warpHeights[0]>(queue, product)
                                                          : launchOnWarps<Format, warpHeights[1]>(queue, product);
    });
}

}  // namespace keel::kernels
