// A tournament. Each thread finds the best of its share of the row, and the team takes the best of those. Only the
// winner's share is then read again, by its warp, so each result after the first costs little.

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Teams.cuh"
#include "Kernels/TopK/TopK.h"

namespace keel::kernels {
namespace {

constexpr int largestTeam = 1024;

template <class T, int N>
__global__ __launch_bounds__(largestTeam) void topKernel(TopKProblem p, int team) {
    pdlWaitAndTrigger();
    const std::int64_t row = gridThread() >> (__ffs(team) - 1);
    const unsigned member = threadIdx.x & (team - 1);
    const auto width = static_cast<unsigned>(row < p.rows ? p.width : 0);
    const T* const x = static_cast<const T*>(p.x) + row * p.width;

    TopKey best = 0;
#pragma unroll 4
    for (std::int64_t column = member * N; column < width; column += team * N) {
        const Floats<N> pack = loadPack<T, N>(x, column);
#pragma unroll
        for (int i = 0; i < N; ++i) best = max(best, topKeyOf(pack[i], column + i));
    }

    const unsigned helpers = min(team, warpLanes);
    for (std::int64_t place = 0;;) {
        const TopKey top = reduceTeam(best, team, Max{});
        const unsigned winner = indexOfKey(top) / N & (team - 1);
        if (member == winner && row < p.rows) {
            p.indices[row * p.k + place] = static_cast<std::int32_t>(indexOfKey(top));
            if (p.values != nullptr) static_cast<T*>(p.values)[row * p.k + place] = x[indexOfKey(top)];
        }
        if (++place == p.k) return;
        if (member / warpLanes != winner / warpLanes) continue;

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

}  // namespace

void launch(const CudaQueue& queue, const TopKProblem& p) {
    // Once the rows alone fill the device, smaller teams meet at fewer barriers.
    const int most = p.rows >= 8 * queue.multiprocessors ? largestTeam / 4 : largestTeam;
    withPack(p.type, allowsWidePacks(p.type, p.width, p.x), [&]<class T, int N>() {
        const int team = teamFor(p.width / N, most);
        LaunchShape shape = teamPerRow(p.rows, team);
        shape.feedsEarlyReads = true;
        launchKernel(queue, topKernel<T, N>, shape, p, team);
    });
}

}  // namespace keel::kernels
