#include "Devices/Cuda/Launch.cuh"
#include "Pipeline/Kernels/Augment/Equalize.h"
#include "Pipeline/Kernels/Augment/Filter.h"
#include "Pipeline/Kernels/Augment/Lookup.h"
#include "Pipeline/Kernels/Augment/Twist.h"
#include "Pipeline/Kernels/Batch/Jobs.h"
#include "Pipeline/Kernels/Rearrange/Join.h"
#include "Pipeline/Kernels/Reduce/Fold.h"

namespace keel::kernels {
namespace {

constexpr int threads = 256;

template <class Job>
__global__ __launch_bounds__(threads) void jobsKernel(TaskOwners<TiledJob<Job>> owners) {
    constexpr int tileItems = threads * Job::itemsPerThread;
    const TiledJob<Job> owner = owners.of(blockIdx.x);
    const std::int64_t begin = (blockIdx.x - owner.firstTask) * tileItems;
    const std::int64_t end = min(owner.job.items, begin + tileItems);
#pragma unroll 1
    for (std::int64_t item = begin + threadIdx.x; item < end; item += threads) owner.job(item);
}

}  // namespace

template <class Job>
void launchJobsOnGpu(const KernelContext& context, const std::vector<Job>& jobs) {
    const TiledJobs<Job> tiled{jobs, threads * Job::itemsPerThread};
    launchKernel({context.gpu.stream, context.gpu.multiprocessors}, jobsKernel<Job>, {tiled.tasks, threads},
                 TaskOwners<TiledJob<Job>>{context.scratchpad->toGpu(tiled.jobs), static_cast<int>(tiled.jobs.size())});
}

template void launchJobsOnGpu(const KernelContext&, const std::vector<EqualizedTables>&);
template void launchJobsOnGpu(const KernelContext&, const std::vector<EqualizedImage>&);
template void launchJobsOnGpu(const KernelContext&, const std::vector<FilteredVolume>&);
template void launchJobsOnGpu(const KernelContext&, const std::vector<Fold>&);
template void launchJobsOnGpu(const KernelContext&, const std::vector<JoinedPart>&);
template void launchJobsOnGpu(const KernelContext&, const std::vector<Lookup>&);
template void launchJobsOnGpu(const KernelContext&, const std::vector<Twist>&);

}  // namespace keel::kernels
