#include "Pipeline/Operators/ViewOperator.h"

#include <cstdint>

#include "Pipeline/Operators/Rearrange/WindowOperator.h"

namespace keel::pipeline {

std::vector<OutputDescription> ViewOperator::setup(const Workspace& workspace) const {
    std::vector<OutputDescription> outputs;
    for (const TensorListView& view : views(workspace)) outputs.push_back({view.type(), view.shape(), view.layout()});
    return outputs;
}

void ViewOperator::run(const Workspace& workspace) {
    const std::vector<TensorListView> sources = views(workspace);
    for (std::size_t i = 0; i < sources.size(); ++i) gather(workspace.kernel, workspace.outputs[i], sources[i]);
}

void gather(const KernelContext& context, const TensorListView& to, const TensorListView& from) {
    if (from.bytes() == 0) return;
    kernels::RearrangeProblem problem{{DType::U8, DType::U8}};
    problem.windows.reserve(from.size());
    for (std::size_t i = 0; i < from.size(); ++i) {
        const TensorView bytes{from[i].data, DType::U8, {static_cast<std::int64_t>(from[i].bytes())}};
        problem.windows.emplace_back(kernels::Window::over(bytes)).to = to[i].data;
    }
    rearrange(context, problem);
}

}  // namespace keel::pipeline
