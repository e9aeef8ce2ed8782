#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "Compute/KernelContext.h"
#include "Pipeline/Kernels/Batch/Tasks.h"

// One launch for a ragged batch of work that needs no cooperation between threads. A Job has a number of `items`, and a
// call operator that does one of them on either device. A GPU's thread does `Job::itemsPerThread` of them.
namespace keel::kernels {

template <class Job>
struct TiledJob {
    std::int64_t firstTask;
    Job job;
};

/// Jobs whose items are cut into tasks. The empty ones are left out.
template <class Job>
struct TiledJobs {
    std::vector<TiledJob<Job>> jobs;
    std::int64_t tasks = 0;

    TiledJobs(const std::vector<Job>& all, std::int64_t tileItems) {
        jobs.reserve(all.size());
        for (const Job& job : all) {
            if (job.items > 0) jobs.push_back({tasks, job});
            tasks += ceilDiv(job.items, tileItems);
        }
    }
};

/// Jobs.cu lists the kinds of job that it is compiled for.
template <class Job>
void launchJobsOnGpu(const KernelContext& context, const std::vector<Job>& jobs);

template <class Job>
void launchJobs(const KernelContext& context, const std::vector<Job>& jobs) {
#if KEEL_HAS_CUDA
    if (context.onGpu()) return launchJobsOnGpu(context, jobs);
#endif
    constexpr std::int64_t tileItems = 2048 * Job::itemsPerThread;
    const TiledJobs<Job> tiled{jobs, tileItems};
    const TaskOwners<TiledJob<Job>> owners{tiled.jobs.data(), static_cast<int>(tiled.jobs.size())};
    context.cpu.threads->forEach(tiled.tasks, [&](std::int64_t task, int) {
        const TiledJob<Job> owner = owners.of(task);
        const std::int64_t begin = (task - owner.firstTask) * tileItems;
        const std::int64_t end = std::min(owner.job.items, begin + tileItems);
        for (std::int64_t item = begin; item < end; ++item) owner.job(item);
    });
}

/// Memory that lasts for a launch, on the device that runs it.
template <class T>
T* allocateFor(const KernelContext& context, std::size_t count) {
    return context.onGpu() ? context.scratchpad->allocateGpu<T>(count) : context.scratchpad->allocateHost<T>(count);
}

}  // namespace keel::kernels
