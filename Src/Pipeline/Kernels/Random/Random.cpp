#include "Pipeline/Kernels/Random/RandomPlan.h"

namespace keel::kernels {

void launch(const KernelContext& context, const RandomProblem& problem) {
    RandomPlan plan;
    plan.samples.reserve(problem.samples.size());
    for (const auto& [sequence, distribution] : problem.samples) {
        const TensorView output = (*problem.output)[plan.samples.size()];
        plan.samples.push_back({plan.tasks, output.data, output.shape.elements(), sequence, distribution});
        plan.tasks += ceilDiv(output.shape.elements(), RandomSample::tileElements);
    }
#if KEEL_HAS_CUDA
    if (context.onGpu()) return launchOnGpu(context, problem, plan);
#endif
    if (plan.tasks == 0) return;
    const TaskOwners<RandomSample> owners{plan.samples.data(), static_cast<int>(plan.samples.size())};
    context.cpu.threads->forRows(plan.tasks, problem.output->shape().elements() / plan.tasks, [&](std::int64_t task) {
        owners.of(task).fill(task, 0, 1, problem.output->type(), problem.values.data());
    });
}

}  // namespace keel::kernels
