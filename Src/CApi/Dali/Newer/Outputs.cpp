// A batch that the caller has popped.

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "CApi/Dali/Newer/Handles.h"

using namespace keel;
using namespace keel::capi;

struct DaliOutputs {
    struct DropReference {
        void operator()(DaliTensorList* list) const noexcept { daliTensorListDecRef(list, nullptr); }
    };

    std::vector<std::unique_ptr<DaliTensorList, DropReference>> lists;
    Traces traces;
    std::vector<daliOperatorTrace_t> listedTraces;
};

namespace {

void pop(daliPipeline_h handle, daliPipelineOutputs_h* result, Stream stream) {
    TracedPipeline& traced = builtPipeline(handle);
    *required(result, "outputs") = nullptr;
    const auto claim = traced.claim();
    auto popped = std::make_unique<DaliOutputs>();
    popped->traces = traced.takeTraces();

    Pipeline& pipeline = traced.pipeline();
    const auto outputs = std::make_shared<const PipelineOutputs>(stream ? pipeline.next(*stream) : pipeline.next());
    popped->lists.reserve(outputs->size());
    for (std::size_t i = 0; i < outputs->size(); ++i) {
        const bool onGpu = outputs->isOnGpu(i);
        const daliBufferPlacement_t placement{onGpu ? DALI_STORAGE_GPU : DALI_STORAGE_CPU,
                                              pipeline.options().device.index, 0};
        popped->lists.emplace_back(new DaliTensorList{placement})
            ->attachOutput(outputs, i, onGpu ? stream : std::nullopt);
    }
    for (const auto& [key, value] : popped->traces) {
        popped->listedTraces.push_back({key.first.c_str(), key.second.c_str(), value.c_str()});
    }
    *result = popped.release();
}

}  // namespace

daliResult_t daliPipelinePopOutputs(daliPipeline_h pipeline, daliPipelineOutputs_h* outputs) {
    return attempt([&] { pop(pipeline, outputs, std::nullopt); });
}

daliResult_t daliPipelinePopOutputsAsync(daliPipeline_h pipeline, daliPipelineOutputs_h* outputs, cudaStream_t stream) {
    return attempt([&] { pop(pipeline, outputs, stream); });
}

daliResult_t daliPipelineOutputsGet(daliPipelineOutputs_h outputs, daliTensorList_h* list, int index) {
    return attempt([&] {
        *required(list, "list") = entryOf(objectOf(outputs).lists, index, "output").get();
        ++(*list)->references;
    });
}

daliResult_t daliPipelineOutputsGetTraces(daliPipelineOutputs_h outputs, const daliOperatorTrace_t** traces,
                                          int* count) {
    return attempt([&] {
        const std::vector<daliOperatorTrace_t>& listed = objectOf(outputs).listedTraces;
        *required(traces, "traces") = listed.data();
        *required(count, "count") = static_cast<int>(listed.size());
    });
}

daliResult_t daliPipelineOutputsGetTrace(daliPipelineOutputs_h outputs, const char** value, const char* operatorName,
                                         const char* trace) {
    return attempt([&] {
        const Traces& traces = objectOf(outputs).traces;
        const auto found = traces.find({required(operatorName, "operatorName"), required(trace, "trace")});
        *required(value, "value") = found != traces.end() ? found->second.c_str() : nullptr;
        return found != traces.end() ? DALI_SUCCESS : DALI_NO_DATA;
    });
}

daliResult_t daliPipelineOutputsDestroy(daliPipelineOutputs_h outputs) {
    return destroy(outputs);
}
