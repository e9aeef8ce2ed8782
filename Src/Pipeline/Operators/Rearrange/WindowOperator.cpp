#include "Pipeline/Operators/Rearrange/WindowOperator.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "Common/Format.h"
#include "Devices/Cuda/CudaQueue.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {

void WindowOperator::Plan::fillWith(std::span<const float> values, std::string_view name, int channelAxis) {
    channels.clear();
    for (const float value : values) channels.push_back({.fill = fillBits(rule.to, value)});
    if (values.size() == 1) return;

    const bool areAlike = std::ranges::count(values, values.front()) == std::ssize(values);
    for (std::size_t sample = 0; sample < windows.size(); ++sample) {
        kernels::Window& window = windows[sample];
        if (window.isInside()) continue;
        const std::int64_t count = channelAxis < 0 ? 1 : window.axes[channelAxis].extent;
        if (count != std::ssize(values)) {
            throw SampleError(sample, formatted("the argument '{}' needs one value or one for each of {} channels, "
                                                "found {}",
                                                name, count, values.size()));
        }
        if (!areAlike) window.axes[channelAxis].channelStep = 1;
    }
}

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

kernels::ElementRule clampingRule(DType from, DType to) {
    // Where clamping gives what converting does, the faster kernels serve.
    const bool matters = from == to         ? false
                         : to == DType::F32 ? from == DType::F64
                         : to == DType::F16 ? sizeOf(from) > 1
                                            : isFloating(from) || from == DType::F64;
    return {from, to, matters ? kernels::Treatment::Clamp : kernels::Treatment::None};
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
