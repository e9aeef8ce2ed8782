// A tournament. Each thread finds the best two of its share of the row, and the team takes the best of all. Only the
// share of a thread that wins twice is read again, by its warp, so each result after the first costs little.

#include <algorithm>

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Cuda/Teams.cuh"
#include "Kernels/TopK/TopK.h"

namespace keel::kernels {
namespace {

constexpr int largestTeam = 1024;

struct BestTwo {
    TopKey best = 0;
    TopKey second = 0;

    __device__ void offer(TopKey key) {
        second = max(second, min(best, key));
        best = max(best, key);
    }
};

/// Keys cost more than the memory does, so a pack has one for its maximum, and only the best packs are looked into.
template <class T, int N>
__device__ BestTwo bestOfShare(const T* x, unsigned width, unsigned member, int team, bool wantsSecond) {
    BestTwo packs;
#pragma unroll 4
    for (std::int64_t column = member * N; column < width; column += team * N) {
        const Floats<N> pack = loadPack<T, N>(x, column);
        float largest = pack[0];
#pragma unroll
        for (int i = 1; i < N; ++i) largest = MaxOrNan{}(largest, pack[i]);
        packs.offer(topKeyOf(largest, column));
    }
    if (N == 1) return packs;

    BestTwo elements;
    const auto lookInto = [&](TopKey key) {
        if (key == 0) return;
        const Floats<N> pack = loadPack<T, N>(x, indexOfKey(key));
#pragma unroll
        for (int i = 0; i < N; ++i) elements.offer(topKeyOf(pack[i], indexOfKey(key) + i));
    };
    lookInto(packs.best);
    if (wantsSecond) lookInto(packs.second);
    return elements;
}

template <class T, int N>
__global__ __launch_bounds__(largestTeam) void topKernel(TopKProblem p, int team) {
    pdlWaitAndTrigger();
    const std::int64_t row = gridThread() >> (__ffs(team) - 1);
    const unsigned member = threadIdx.x & (team - 1);
    const auto width = static_cast<unsigned>(row < p.rows ? p.width : 0);
    const T* const x = static_cast<const T*>(p.x) + row * p.width;

    const BestTwo own = bestOfShare<T, N>(x, width, member, team, p.k > 1);
    TopKey best = own.best;
    const unsigned helpers = min(team, warpLanes);
    for (std::int64_t place = 0;;) {
        const TopKey top = reduceTeam(best, team, Max{});
        const unsigned winner = indexOfKey(top) / N & (team - 1);
        if (member == winner && row < p.rows) {
            p.indices[row * p.k + place] = static_cast<std::int32_t>(indexOfKey(top));
            if (p.values != nullptr) static_cast<T*>(p.values)[row * p.k + place] = x[indexOfKey(top)];
        }
        if (++place == p.k) return;
        const bool winsAgain = member == winner && best != own.best;
        if (member == winner) best = own.second;
        if (!__any_sync(wholeWarp, winsAgain)) continue;

        const auto columnOf = [&](unsigned i) { return (i / N * team + winner) * N + i % N; };
        TopKey next = 0;
        for (unsigned i = member % warpLanes; columnOf(i) < width; i += helpers) {
            const TopKey key = topKeyOf(loadElement<T>(x, columnOf(i)), columnOf(i));
            if (key < top) next = max(next, key);
        }
        next = reduceTeam(next, helpers, Max{});
        if (member == winner) best = next;
    }
}

__global__ void topGradientKernel(TopKGradientProblem p) {
    pdlWaitAndTrigger();
    if (gridThread() < p.rows * p.k) p(gridThread());
}

}  // namespace

void launch(const CudaQueue& queue, const TopKProblem& p) {
    // Every member repeats the work of a round, so teams are no larger than it takes to fill the device twice.
    const std::int64_t filling = ceilDiv(std::int64_t{4096} * queue.multiprocessors, std::max<std::int64_t>(p.rows, 1));
    const auto most = static_cast<int>(std::clamp<std::int64_t>(filling, warpLanes, largestTeam));
    withPack(p.type, allowsWidePacks(p.type, p.width, p.x), [&]<class T, int N>() {
        const int team = teamFor(p.width / N, most);
        LaunchShape shape = teamPerRow(p.rows, team);
        shape.feedsEarlyReads = true;
        launchKernel(queue, topKernel<T, N>, shape, p, team);
    });
}

void launch(const CudaQueue& queue, const TopKGradientProblem& p) {
    launchKernel(queue, topGradientKernel, threadPerPack(p.rows * p.k), p);
}

}  // namespace keel::kernels
