// The way to the experts and back: choosing them, sorting the pairs by expert, and mixing the results.

#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Experts/Choice.cuh"

namespace keel::kernels {
namespace {

constexpr int choosingWarps = 4;
constexpr int sortThreads = 1024;

template <class T>
__global__ void chooseKernel(const __grid_constant__ RoutingProblem p) {
    pdlWaitAndTrigger();
    const std::int64_t row = gridThread() / warpLanes;
    if (row >= p.rows) return;
    const Choice choice = choose(p, row);
    if (laneIndex() >= p.chosen) return;
    p.expertOfPair[row * p.chosen + laneIndex()] = choice.expert;
    p.shareOfPair[row * p.chosen + laneIndex()] = choice.share<T>(p);
}

/// A counting sort, with a block to each expert. Every block counts all the pairs, so none waits for another, and each
/// warp then numbers the expert's pairs in its own stretch of them.
__global__ __launch_bounds__(sortThreads) void sortKernel(const __grid_constant__ RoutingProblem p) {
    __shared__ int counts[mostExperts];
    __shared__ int ofWarp[warpLanes];
    const int own = static_cast<int>(blockIdx.x);
    const int thread = static_cast<int>(threadIdx.x);
    if (thread < mostExperts) counts[thread] = 0;
    __syncthreads();
    pdlWaitAndTrigger();

    const int pairs = static_cast<int>(p.pairs());
    const int stretch = ceilDiv(pairs, sortThreads) * warpLanes;
    const std::int32_t* const experts = p.expertOfPair;
    const auto forOwnStretch = [&](auto visit) {
        constexpr int batch = 8;
        const int end = min((warpIndex() + 1) * stretch, pairs);
        for (int first = warpIndex() * stretch; first < end; first += batch * warpLanes) {
            const auto pairAt = [&](int i) { return first + i * warpLanes + laneIndex(); };
            int loaded[batch];
#pragma unroll
            for (int i = 0; i < batch; ++i) loaded[i] = pairAt(i) < end ? experts[pairAt(i)] : -1;
#pragma unroll
            for (int i = 0; i < batch; ++i) visit(pairAt(i), loaded[i]);
        }
    };
    int found = 0;
    forOwnStretch([&](int, int expert) {
        if (expert >= 0) atomicAdd(&counts[expert], 1);
        found += expert == own ? 1 : 0;
    });
    ofWarp[warpIndex()] = __reduce_add_sync(wholeWarp, found);
    __syncthreads();

    const int earlier = thread < own ? counts[thread] : 0;
    const int firstSlot = reduceBlock(earlier, Sum{});
    const int firstTile = reduceBlock(ceilDiv(earlier, p.tileSlots), Sum{});
    const int tiles = ceilDiv(counts[own], p.tileSlots);
    for (int tile = thread; tile < tiles; tile += sortThreads) {
        const int done = tile * p.tileSlots;
        p.tiles[firstTile + tile] = {own, firstSlot + done, min(p.tileSlots, counts[own] - done)};
    }
    if (thread == 0) p.firstTileOfExpert[own] = firstTile;
    if (thread == 0 && own == p.experts - 1) p.firstTileOfExpert[p.experts] = firstTile + tiles;

    int next = firstSlot + __reduce_add_sync(wholeWarp, laneIndex() < warpIndex() ? ofWarp[laneIndex()] : 0);
    forOwnStretch([&](int pair, int expert) {
        const unsigned matches = __ballot_sync(wholeWarp, expert == own);
        if (expert == own) {
            const int slot = next + __popc(matches & (1U << laneIndex()) - 1);
            p.slotOfPair[pair] = slot;
            p.rowOfSlot[slot] = pair / p.chosen;
        }
        next += __popc(matches);
    });
}

template <class T, int N>
__global__ void mixKernel(const __grid_constant__ MixProblem p) {
    pdlWaitAndTrigger();
    const RoutingProblem& routing = p.routing;
    const auto [row, column] = placeOfThread<N>(p.width);
    if (row >= routing.rows) return;
    const std::int32_t* const slots = routing.slotOfPair + row * routing.chosen;
    const float* const shares = routing.shareOfPair + row * routing.chosen;
    const Floats<N> residual = loadPackOrZeros<T, N>(p.residual, row * p.width + column);
    Floats<N> sum{};
#pragma unroll 4
    for (int rank = 0; rank < routing.chosen; ++rank) {
        const Floats<N> result = loadPack<T, N>(p.x, slots[rank] * p.width + column);
#pragma unroll
        for (int i = 0; i < N; ++i) sum[i] += result[i] * shares[rank];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += residual[i];
    storePack<T, N>(p.y, row * p.width + column, sum);
}

}  // namespace

void launch(const CudaQueue& queue, const RoutingProblem& p) {
    withElement(p.type, [&]<class T>() {
        launchKernel(queue, chooseKernel<T>, {ceilDiv(p.rows, choosingWarps), choosingWarps * warpLanes}, p);
    });
    launchKernel(queue, sortKernel, {.blocks = p.experts, .threads = sortThreads, .sharesMultiprocessor = true}, p);
}

void launch(const CudaQueue& queue, const MixProblem& p) {
    const DType type = p.routing.type;
    withPack(type, allowsWidePacks(type, p.width, p.x, p.residual, p.y), [&]<class T, int N>() {
        launchKernel(queue, mixKernel<T, N>, threadPerPack(p.routing.rows * p.width / N), p);
    });
}

}  // namespace keel::kernels
