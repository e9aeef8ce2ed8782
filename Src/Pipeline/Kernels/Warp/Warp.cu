// A block makes a stretch of some rows. The sources of a row's pixels are a chain of sums, so first a thread for each
// row and coordinate runs along it and leaves milestones. Then each thread takes a pixel, from the milestone before it.
// A warp's pixels are a patch and not a line, so that they share cache lines however the image is turned.

#include "Devices/Cuda/Launch.cuh"
#include "Pipeline/Kernels/Batch/Tasks.h"
#include "Pipeline/Kernels/Warp/Sampler.h"

namespace keel::kernels {
namespace {

constexpr int patchWidth = 16;
constexpr int rowsInTask = 16;
constexpr int threads = patchWidth * rowsInTask;
constexpr int milestoneGap = 4;
constexpr int milestonesInRow = warpStretch / milestoneGap;

template <class Sampler>
__global__ __launch_bounds__(threads) void warpKernel(WarpRule rule, TaskOwners<Warping> frames) {
    constexpr int rank = Sampler::rank;
    // The padding keeps rows in different banks.
    __shared__ float milestones[rank][rowsInTask][milestonesInRow + patchWidth / milestoneGap + 1];
    pdlWaitAndTrigger();
    const Warping& frame = frames.of(blockIdx.x);
    const WarpTile tile{frame, blockIdx.x, rowsInTask};

    if (threadIdx.x < rank * rowsInTask) {
        const int coordinate = threadIdx.x / rowsInTask;
        const int row = threadIdx.x % rowsInTask;
        const float step = frame.map.linear[coordinate][0];
        float place = startOfStretch<rank>(frame, coordinate, tile.firstRow + min(row, tile.rows - 1), tile.stretch);
        for (int milestone = 0; milestone * milestoneGap < tile.width; ++milestone) {
            milestones[coordinate][row][milestone] = place;
            for (int i = 0; i < milestoneGap; ++i) place += step;
        }
    }
    const Sampler sampler{rule, frame};
    const int row = threadIdx.x / patchWidth;
    const int column = threadIdx.x % patchWidth;
    // Adding zero changes nothing, so every thread takes as many steps.
    float steps[rank][milestoneGap - 1];
    for (int i = 0; i < rank; ++i) {
        for (int j = 0; j < milestoneGap - 1; ++j) steps[i][j] = j < column % milestoneGap ? frame.map.linear[i][0] : 0;
    }
    __syncthreads();
    if (row >= tile.rows) return;

    const int channels = frame.channels;
    auto* const pixels = static_cast<typename Sampler::Output*>(frame.to) + tile.offsetOf(frame, row);
#pragma unroll 1
    for (int x = column; x < tile.width; x += patchWidth) {
        float place[rank];
        for (int i = 0; i < rank; ++i) {
            place[i] = milestones[i][row][x / milestoneGap];
            for (const float step : steps[i]) place[i] += step;
        }
        rule.isLinear ? sampler.linear(place, pixels + x * channels) : sampler.nearest(place, pixels + x * channels);
    }
}

}  // namespace

void launch(const CudaQueue& queue, Scratchpad& scratchpad, const WarpRule& rule, std::span<Warping> frames) {
    const std::int64_t tasks = assignTasks(frames, rowsInTask);
    const TaskOwners<Warping> owners{scratchpad.toGpu(frames), static_cast<int>(frames.size())};
    withSamplerOf(rule,
                  [&]<class Sampler>() { launchKernel(queue, warpKernel<Sampler>, {tasks, threads}, rule, owners); });
}

}  // namespace keel::kernels
