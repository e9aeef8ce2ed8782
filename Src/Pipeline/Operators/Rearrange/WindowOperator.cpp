#include "Pipeline/Operators/Rearrange/WindowOperator.h"

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "Devices/Cuda/CudaQueue.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {

WindowOperator::Plan WindowOperator::planFor(const Workspace& workspace) const {
    const TensorListView& input = workspace.inputs[0];
    Plan plan{{.rule = {input.type(), input.type()}}, input.layout()};
    plan.windows.reserve(input.size());
    for (std::size_t i = 0; i < input.size(); ++i) plan.windows.push_back(kernels::Window::over(input[i]));
    adjust(plan, workspace);
    return plan;
}

std::vector<OutputDescription> WindowOperator::setup(const Workspace& workspace) const {
    Plan plan = planFor(workspace);
    std::vector<TensorShape> shapes(plan.windows.size());
    for (std::size_t i = 0; i < shapes.size(); ++i) shapes[i] = blameSample(i, [&] { return plan.windows[i].shape(); });
    std::vector<OutputDescription> outputs;
    outputs.push_back({plan.rule.to, std::move(shapes), std::move(plan.layout)});
    return outputs;
}

void WindowOperator::run(const Workspace& workspace) {
    Plan plan = planFor(workspace);
    for (std::size_t i = 0; i < plan.windows.size(); ++i) plan.windows[i].to = workspace.outputs[0][i].data;
    rearrange(workspace.kernel, plan);
}

void rearrange(const KernelContext& context, const kernels::RearrangeProblem& problem) {
#if KEEL_HAS_CUDA
    if (context.onGpu()) {
        return kernels::launch(CudaQueue{context.gpu.stream, context.gpu.multiprocessors}, *context.scratchpad,
                               problem);
    }
#endif
    kernels::launch(*context.cpu.threads, problem);
}

std::uint64_t fillBits(DType type, float value) {
    return kernels::withElementOf(type, [value]<class T>(T element) {
        if constexpr (std::is_same_v<T, bool>) {
            element = value != 0;
        } else if constexpr (std::is_integral_v<T>) {
            const auto magnitude = kernels::convertElement<std::uint64_t>(std::trunc(std::abs(value)));
            element = static_cast<T>(value < 0 ? -magnitude : magnitude);
        } else {
            element = kernels::convertElement<T>(value);
        }
        std::uint64_t bits = 0;
        std::memcpy(&bits, &element, sizeof element);
        return bits;
    });
}

}  // namespace keel::pipeline
