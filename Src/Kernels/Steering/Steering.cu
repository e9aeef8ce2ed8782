#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/Sampling/Ranking.cuh"
#include "Kernels/Steering/Steering.h"

namespace keel::kernels {
namespace {

constexpr int rowThreads = 1024;

__global__ void steerEveryToken(SteerProblem p) {
    pdlWaitAndTrigger();
    const auto [row, token] = placeOfThread<1>(p.width);
    if (row < p.rows) p.apply(row, {static_cast<std::int32_t>(token)});
}

__global__ __launch_bounds__(rowThreads) void steerEditedTokens(SteerProblem p) {
    pdlWaitAndTrigger();
    const RowSteering steering = p.steering[blockIdx.x];
    for (std::int64_t i = threadIdx.x; i < steering.edits; i += rowThreads) {
        p.apply(blockIdx.x, p.edits[steering.firstEdit + i]);
    }
}

/// The best of this thread's share of a row, among the entries below `ceiling`.
__device__ TopKey bestBelow(TopKey ceiling, const float* logits, std::int64_t width) {
    TopKey best = 0;
#pragma unroll 8
    for (std::int64_t id = threadIdx.x; id < width; id += rowThreads) {
        const TopKey entry = entryOf(logits[id], id);
        if (entry < ceiling) best = max(best, entry);
    }
    return best;
}

// Each thread holds the best of its share, and only the winner of a round looks for its next.
__global__ __launch_bounds__(rowThreads) void likeliestKernel(LikeliestProblem p) {
    pdlWaitAndTrigger();
    const int wanted = p.steering[blockIdx.x].logProbs;
    if (wanted == 0) return;
    const float* const logits = p.logits + blockIdx.x * p.width;
    TopKey own = bestBelow(~TopKey{0}, logits, p.width);
    const std::int32_t likeliest = idOf(reduceBlock(own, Max{}));
    const float largest = likeliest >= 0 ? logits[likeliest] : 0;

    float share = 0;
#pragma unroll 8
    for (std::int64_t id = threadIdx.x; id < p.width; id += rowThreads) share += __expf(logits[id] - largest);
    const float logTotal = logf(reduceBlock(share, Sum{}));

    for (int place = 0; place < wanted; ++place) {
        const TopKey winner = place > 0 ? reduceBlock(own, Max{}) : 0;
        const std::int32_t id = place > 0 ? idOf(winner) : p.drawn[blockIdx.x];
        if (threadIdx.x == 0) {
            p.y[blockIdx.x * p.places + place] = {id, id >= 0 ? logits[id] - largest - logTotal : -INFINITY};
        }
        if (place > 0 && id >= 0 && own == winner) own = bestBelow(winner, logits, p.width);
    }
}

}  // namespace

void launch(const CudaQueue& queue, const SteerProblem& p) {
    launchKernel(queue, steerEveryToken, threadPerPack(p.rows * p.width), p);
    launchKernel(queue, steerEditedTokens, {p.rows, rowThreads}, p);
}

void launch(const CudaQueue& queue, const LikeliestProblem& p) {
    launchKernel(queue, likeliestKernel, {p.rows, rowThreads}, p);
}

}  // namespace keel::kernels
