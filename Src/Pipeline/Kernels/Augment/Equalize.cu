// A block counts one channel of a stretch of pixels in shared memory, and adds its counts to the image's.

#include "Devices/Cuda/Launch.cuh"
#include "Pipeline/Kernels/Augment/Equalize.h"
#include "Pipeline/Kernels/Batch/Tasks.h"

namespace keel::kernels {
namespace {

constexpr int threads = byteLevels;
constexpr int tilePixels = 32 * threads;

struct CountedImage {
    std::int64_t firstTask;
    EqualizedImage image;
};

__global__ __launch_bounds__(threads) void countLevelsKernel(TaskOwners<CountedImage> owners) {
    __shared__ unsigned counts[byteLevels];
    const auto [firstTask, image] = owners.of(blockIdx.x);
    const std::int64_t channel = (blockIdx.x - firstTask) % image.channels;
    const std::int64_t begin = (blockIdx.x - firstTask) / image.channels * tilePixels;
    const std::int64_t end = min(image.items, begin + tilePixels);

    counts[threadIdx.x] = 0;
    __syncthreads();
    for (std::int64_t pixel = begin + threadIdx.x; pixel < end; pixel += threads) {
        atomicAdd(&counts[image.from[pixel * image.channels + channel]], 1);
    }
    __syncthreads();
    if (counts[threadIdx.x] > 0) atomicAdd(&image.counts[channel * byteLevels + threadIdx.x], counts[threadIdx.x]);
}

}  // namespace

void countLevelsOnGpu(const KernelContext& context, const std::vector<EqualizedImage>& images, std::int64_t channels) {
    std::vector<CountedImage> counted;
    counted.reserve(images.size());
    std::int64_t tasks = 0;
    for (const EqualizedImage& image : images) {
        counted.push_back({tasks, image});
        tasks += image.channels * ceilDiv(image.items, tilePixels);
    }
    checkCuda(cudaMemsetAsync(images.front().counts, 0, channels * byteLevels * sizeof(LevelCount), context.gpu.stream),
              "clearing histograms");
    launchKernel({context.gpu.stream, context.gpu.multiprocessors}, countLevelsKernel, {tasks, threads},
                 TaskOwners<CountedImage>{context.scratchpad->toGpu(counted), static_cast<int>(counted.size())});
}

}  // namespace keel::kernels
