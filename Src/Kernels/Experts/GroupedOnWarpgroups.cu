// The grouped product on Hopper: persistent and warp-specialized, with the consumers' loops of SwappedLinear.cu.
//
// Even a long prompt gives an expert so few rows that reading its weights takes longer than multiplying them. So a job
// is tall in weights, which makes the traffic in x the smaller part, and it takes the lowest wgmma that holds its
// slots. The weights arrive by TMA, already arranged in bands. The producers gather the rows of x with cp.async, so no
// sorted copy of x is ever written, and they run on into the next job while the consumers finish the last.

#include <iterator>

#include "Kernels/Experts/Grouped.cuh"
#include "Kernels/Linear/LinearCuda.h"
#include "Kernels/Linear/SwappedProducts.cuh"

namespace keel::kernels {
namespace {

using swapped::Cursor;
using swapped::Cut;

/// With three consumers, ptxas makes each wgmma on widened weights wait for the last. They are still a tenth faster
/// than two that need not wait.
constexpr int consumerWarps = 3 * warpgroupWarps;
constexpr int threads = consumerWarps * warpLanes + warpgroupThreads;
constexpr int heights = std::size(warpgroupHeights);
constexpr int panelRowBytes = 2 * panelWidth;

template <int Index>
constexpr int heightAt = warpgroupHeights[Index];

/// The least that holds the slots.
template <int Index = 0>
__device__ int heightOf(int slots) {
    if constexpr (Index + 1 < heights) {
        if (slots > heightAt<Index>) return heightOf<Index + 1>(slots);
    }
    return heightAt<Index>;
}

struct Job {
    SlotTile tile;
    int firstBand;
};

/// The block's jobs. Those that share weights or rows run at the same time, and each one's tile is asked for early.
class Jobs {
public:
    __device__ explicit Jobs(const GroupedProduct& product)
        : tiles_(product.problem), across_(ceilDiv(product.bands.count, consumerWarps)) {
        request();
    }

    __device__ bool hasMore() const { return uniform(next_.count) > 0; }

    __device__ Job take() {
        const Job job{{uniform(next_.expert), uniform(next_.first), uniform(next_.count)},
                      static_cast<int>(index_ % across_) * consumerWarps};
        index_ += gridDim.x;
        request();
        return job;
    }

private:
    __device__ void request() { next_ = index_ / across_ < tiles_.count() ? tiles_[index_ / across_] : SlotTile{}; }

    OwnTiles tiles_;
    unsigned across_;
    unsigned index_ = blockIdx.x;
    SlotTile next_;
};

/// The axes of the map are a row's columns, a line's rows, a band's lines, a matrix's bands, and the experts.
__device__ void copyBands(void* to, const CUtensorMap& from, int column, int band, int expert, Barrier& arrived) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, %7, %7, %3, %4}], [%5], %6;" ::"r"(sharedAddress(to)),
        "l"(&from), "r"(column), "r"(band), "r"(expert), "r"(sharedAddress(&arrived)), "l"(readOncePolicy()), "r"(0)
        : "memory");
}

/// Each producer copies the same 16 bytes of every sixteenth row of a panel.
template <class Operands>
__device__ void produce(const GroupedProduct& product, const CUtensorMap& weights, const Cut& cut, Cursor at) {
    constexpr int rowsAtOnce = warpgroupThreads / 8;
    constexpr int passes = heightAt<heights - 1> / rowsAtOnce;
    const ExpertProductProblem& p = product.problem;
    const int producer = static_cast<int>(threadIdx.x % warpgroupThreads);
    const int pack = producer % 8;
    const int firstRow = producer / 8;
    const int swizzled = firstRow * panelRowBytes + (pack ^ firstRow % 8) * 16;
    const int rowBytes = 2 * static_cast<int>(p.matrices.inputs);

#pragma unroll 1
    for (Jobs jobs{product}; jobs.hasMore();) {
        const auto [tile, firstBand] = jobs.take();
        int rows[passes];
#pragma unroll
        for (int i = 0; i < passes; ++i)
            rows[i] =
                firstRow + i * rowsAtOnce < tile.count ? inputRowOf(p, tile.first + firstRow + i * rowsAtOnce) : 0;
        const int panelBytes = heightOf(tile.count) * panelRowBytes;
#pragma unroll 1
        for (int step = 0; step < cut.steps; ++step, at.advance()) {
            at.awaitRoom();
            if (producer == 0) {
                at.filled().arriveExpecting(cut.copiedBytes);
                copyBands(at.stage() + Operands::panels * panelBytes, weights, step * Operands::weightBytes / 2,
                          firstBand, tile.expert, at.filled());
            }
#pragma unroll
            for (int panel = 0; panel < Operands::panels; ++panel) {
                const int offset = (step * Operands::panels + panel) * panelRowBytes + pack * 16;
                char* const to = at.stage() + panel * panelBytes + swizzled;
                const char* const from = static_cast<const char*>(p.x) + offset;
#pragma unroll
                for (int i = 0; i < passes; ++i) {
                    if (firstRow + i * rowsAtOnce >= tile.count) break;
                    copyToShared(to + i * rowsAtOnce * panelRowBytes, from + std::int64_t{rows[i]} * rowBytes,
                                 offset < rowBytes);
                }
            }
            asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(sharedAddress(&at.filled()))
                         : "memory");
        }
    }
    pdlTrigger();
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/// What the consumers' loops ask of a thread's place, as swapped::Share answers it.
template <class Operands>
struct BandShare {
    struct Weight {
        Quantization quantization;
        const void* weight;
        std::int64_t rows;
        std::int64_t columns;

        /// It only has to find the scales. A format that is not a constant would cost a division, and so a call.
        __device__ QuantizedMatrix quantized() const {
            return {Operands::weightBytes == 64 ? Quantization::Int4 : Quantization::Fp8Block, rows, columns};
        }
    };
    struct Steps {
        int firstStep;
        int steps;
    };

    Weight p;
    const Cut& cut;
    Steps tile;
    const Bands& bands;
    int warp;
    int expert;
    int band;

    __device__ int consumer() const { return warp / warpgroupWarps; }
    __device__ int tileRow(int line) const { return warp * 16 + line * 8 + fragmentRow(); }
    __device__ int weightRow(int line) const { return bands.weightRow(expert, band, line, fragmentRow()); }
};

/// A call would make every wgmma wait for the last, so all of the consumers' code is inlined by force.
template <class Operands, int Index = 0>
__device__ __forceinline__ void multiplyJob(int slots, const BandShare<Operands>& share,
                                            const BandOutput<Operands>& output, Cursor& at) {
    if constexpr (Index + 1 < heights) {
        if (slots > heightAt<Index>) return multiplyJob<Operands, Index + 1>(slots, share, output, at);
    }
    float sums[heightAt<Index> / 2]{};
    Operands::multiply(sums, share, at);
#pragma unroll 1
    for (int step = 1; step < share.cut.steps; ++step) at.advance();
    if (laneIndex() == 0) at.trailer().drained[at.slot()].arrive();
    at.advance();
    output.template store<heightAt<Index>>(sums);
}

template <class Operands>
__device__ __forceinline__ void consume(const GroupedProduct& product, const Cut& cut, Cursor at, int warp) {
#pragma unroll 1
    for (Jobs jobs{product}; jobs.hasMore();) {
        const auto [tile, firstBand] = jobs.take();
        const LinearProblem& stacked = product.stacked;
        const BandShare<Operands> share{{stacked.quantization, stacked.weight, stacked.outputs, stacked.inputs},
                                        cut,
                                        {0, cut.steps},
                                        product.bands,
                                        warp,
                                        tile.expert,
                                        firstBand + warp};
        multiplyJob(tile.count, share, BandOutput<Operands>{product, tile, share.band}, at);
    }
}

template <class Operands>
__global__ __launch_bounds__(threads, 1) void warpgroupsKernel(const __grid_constant__ GroupedProduct product,
                                                               const __grid_constant__ CUtensorMap weights,
                                                               const __grid_constant__ Cut cut) {
    extern __shared__ __align__(1024) uint4 memory[];
    const Cursor start{static_cast<char*>(__cvta_shared_to_generic(uniform(sharedAddress(memory)))), cut};
    const int warp = uniformWarpIndex();
    if (threadIdx.x < cut.stages) {
        start.trailer().filled[threadIdx.x].initialise(warpgroupThreads + 1);
        start.trailer().drained[threadIdx.x].initialise(consumerWarps);
    }
    if (threadIdx.x == warpLanes) prefetchMap(weights);
    __syncthreads();
    pdlWait();
    if (warp >= consumerWarps) {
        yieldRegisters<56>();
        produce<Operands>(product, weights, cut, start);
    } else {
        claimRegisters<152>();
        consume<Operands>(product, cut, start, warp);
    }
}

template <class Operands>
void launchOperands(const CudaQueue& queue, const GroupedProduct& product) {
    const LinearProblem& stacked = product.stacked;
    const RoutingProblem& routing = product.problem.routing;
    Cut cut{.steps = static_cast<int>(swapped::countSteps(stacked)),
            .copiedBytes = consumerWarps * 16 * Operands::weightBytes};
    cut.stageBytes =
        Operands::panels * heightFor(routing.tileSlots, warpgroupHeights) * panelRowBytes + cut.copiedBytes;
    cut.stages = std::min(countStages(queue, cut.stageBytes, sizeof(swapped::Trailer) + 1024), swapped::mostStages);
    cut.ringBytes = cut.stages * cut.stageBytes;

    // TMA is told that everything has 16 bits.
    const std::int64_t width =
        stacked.quantization == Quantization::None ? stacked.inputs : stacked.quantized().rowBytes() / 2;
    const Bands& bands = product.bands;
    const CUtensorMap weights = mapPanels<4>(stacked.weight, static_cast<int>(width),
                                             {{8, bands.rowStep * width, 8},
                                              {2, bands.lineStep * width, 2},
                                              {bands.count, bands.bandStep * width, consumerWarps},
                                              {product.problem.matrices.experts, 16 * bands.count * width, 1}},
                                             Operands::weightBytes / 2);
    const std::int64_t mostJobs = routing.mostTiles() * ceilDiv(bands.count, consumerWarps);
    launchKernel(queue, warpgroupsKernel<Operands>,
                 {.blocks = std::min<std::int64_t>(queue.multiprocessors, mostJobs),
                  .threads = threads,
                  .sharedBytes = cut.ringBytes + sizeof(swapped::Trailer),
                  .sharesMultiprocessor = true},
                 product, weights, cut);
}

}  // namespace

bool tryGroupedOnWarpgroups(const CudaQueue& queue, const GroupedProduct& product) {
    if (product.stacked.inputs < 128 || !hasWarpgroups(queue)) return false;
    swapped::withOperands(product.stacked, [&]<class Operands>() {
        if constexpr (!Operands::roundsInput) launchOperands<Operands>(queue, product);
    });
    return true;
}

}  // namespace keel::kernels
