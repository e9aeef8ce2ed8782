#include "Devices/Cuda/Launch.cuh"
#include "Pipeline/Kernels/Random/RandomPlan.h"

namespace keel::kernels {
namespace {

constexpr int threads = 256;

__global__ __launch_bounds__(threads) void randomKernel(TaskOwners<RandomSample> owners, DType type,
                                                        const double* values) {
    const RandomSample sample = owners.of(blockIdx.x);
    sample.fill(blockIdx.x, static_cast<int>(threadIdx.x), threads, type, values);
}

}  // namespace

void launchOnGpu(const KernelContext& context, const RandomProblem& problem, const RandomPlan& plan) {
    const auto [samples, values] = context.scratchpad->toContiguousGpu(plan.samples, problem.values);
    launchKernel({context.gpu.stream, context.gpu.multiprocessors}, randomKernel, {plan.tasks, threads},
                 TaskOwners<RandomSample>{samples, static_cast<int>(plan.samples.size())}, problem.output->type(),
                 values);
}

}  // namespace keel::kernels
