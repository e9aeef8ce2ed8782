module;

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "Pipeline/BatchOperator.h"

module Keel.Pipeline;

namespace keel {

void runBatch(IExecutionContext& context, BatchOperator& batchOperator, std::span<const TensorListView> inputs,
              std::vector<TensorList>& outputs) {
    DynamicScratchpad scratchpad{context};
    context.enqueue("batch", [&] {
        Workspace workspace{.inputs = inputs,
                            .kernel = context.getKernelContext(scratchpad),
                            .batchSize = inputs.empty() ? 0 : inputs.front().size()};
        std::vector<OutputDescription> described = batchOperator.setup(workspace);

        while (outputs.size() > described.size()) outputs.pop_back();
        std::vector<TensorListView> views;
        views.reserve(described.size());
        for (auto& [type, shape, layout] : described) {
            TensorList& output = views.size() < outputs.size() ? outputs[views.size()] : outputs.emplace_back(context);
            output.resize(type, std::move(shape), std::move(layout));
            views.push_back(output.view());
        }
        workspace.outputs = views;
        batchOperator.run(workspace);
    });
}

}  // namespace keel
