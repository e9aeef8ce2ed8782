// Making, asking, feeding and running pipelines.

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "CApi/Dali/Newer/Handles.h"

using namespace keel;
using namespace keel::capi;

namespace {

void apply(const daliPipelineParams_t& params, PipelineOptions& options) {
    options.batchSize = DALI_GET_PARAM(params, max_batch_size, options.batchSize);
    options.threads = DALI_GET_PARAM(params, num_threads, options.threads);
    options.checkpoints = DALI_GET_PARAM(params, enable_checkpointing, options.checkpoints) != 0;
    if (DALI_GET_PARAM(params, device_id, -1) >= 0) options.device = DeviceId::cuda(params.device_id);
    if (params.seed_present != 0) options.seed = params.seed >= 0 ? std::optional{params.seed} : std::nullopt;

    daliPrefetchQueueSizes_t depths{options.hostDepth.value_or(options.depth), options.depth};
    bool isSeparated = options.hostDepth.has_value();
    if (params.prefetch_queue_depths_present != 0) {
        depths = params.prefetch_queue_depths;
        isSeparated = depths.cpu != depths.gpu;
    }
    if (params.exec_type_present != 0) {
        options.async = (params.exec_type & DALI_EXEC_IS_ASYNC) != 0;
        isSeparated = (params.exec_type & DALI_EXEC_IS_SEPARATED) != 0;
    }
    options.depth = depths.gpu;
    options.hostDepth = isSeparated ? std::optional{depths.cpu} : std::nullopt;
    options.replacesHeldBuffers = true;
}

daliPipeline_h create(SerializedPipeline stored, const daliPipelineParams_t& params) {
    apply(params, stored.options);
    return new DaliPipelineHandle{std::move(stored), std::nullopt};
}

daliPipelineIODesc_t describe(const std::string& name, bool onGpu, const BatchDeclaration& declared) {
    return {.name = name.c_str(),
            .device = onGpu ? DALI_STORAGE_GPU : DALI_STORAGE_CPU,
            .dtype_present = declared.type.has_value(),
            .ndim_present = declared.rank.has_value(),
            .dtype = declared.type ? static_cast<daliDataType_t>(detail::codeOfType(*declared.type)) : DALI_NO_TYPE,
            .ndim = declared.rank.value_or(-1),
            .layout = declared.layout.c_str()};
}

/// As in DALI, an input with no layout has a null one, and such an output an empty one.
daliPipelineIODesc_t describe(const PipelineInput& input) {
    daliPipelineIODesc_t description = describe(input.name, input.onGpu, input.declared);
    description.layout = nullIfEmpty(input.declared.layout);
    return description;
}

const PipelineInput& inputNamed(daliPipeline_h handle, const char* name) {
    const Pipeline& pipeline = builtPipeline(handle).pipeline();
    required(name, "name");
    try {
        return entryNamed(pipeline.inputs(), name, "input");
    } catch (const std::invalid_argument& error) {
        throw DaliError{DALI_ERROR_INVALID_KEY, error.what()};
    }
}

}  // namespace

daliResult_t daliPipelineDeserialize(daliPipeline_h* pipeline, const void* bytes, size_t size,
                                     const daliPipelineParams_t* overrides) {
    return attempt([&] {
        *required(pipeline, "pipeline") = nullptr;
        const std::string_view stored = bytesOf(bytes, size, "bytes");
        const daliPipelineParams_t& params = *required(overrides, "overrides");
        *pipeline = create(asOperation([&] { return parsePipeline(stored); }), params);
    });
}

daliResult_t daliPipelineCreate(daliPipeline_h* pipeline, const daliPipelineParams_t* params) {
    return attempt([&] {
        *required(pipeline, "pipeline") = nullptr;
        if (required(params, "params")->max_batch_size_present == 0) {
            throw std::invalid_argument("a new pipeline needs a batch size");
        }
        *pipeline = create({}, *params);
    });
}

daliResult_t daliPipelineBuild(daliPipeline_h pipeline) {
    return attempt([&] {
        if (objectOf(pipeline).built) throw std::logic_error("the pipeline is already built");
        asOperation([&] { pipeline->built.emplace(pipeline->stored); });
    });
}

daliResult_t daliPipelineDestroy(daliPipeline_h pipeline) {
    return destroy(pipeline);
}

daliResult_t daliPipelineGetInputCount(daliPipeline_h pipeline, int* count) {
    return attempt(
        [&] { *required(count, "count") = static_cast<int>(builtPipeline(pipeline).pipeline().inputs().size()); });
}

daliResult_t daliPipelineGetInputDescByIdx(daliPipeline_h pipeline, daliPipelineIODesc_t* description, int index) {
    return attempt([&] {
        *required(description, "description") =
            describe(entryOf(builtPipeline(pipeline).pipeline().inputs(), index, "input"));
    });
}

daliResult_t daliPipelineGetInputDesc(daliPipeline_h pipeline, daliPipelineIODesc_t* description, const char* name) {
    return attempt([&] { *required(description, "description") = describe(inputNamed(pipeline, name)); });
}

daliResult_t daliPipelineGetOutputCount(daliPipeline_h pipeline, int* count) {
    return attempt(
        [&] { *required(count, "count") = static_cast<int>(objectOf(pipeline).stored.graph.outputs.size()); });
}

daliResult_t daliPipelineGetOutputDesc(daliPipeline_h pipeline, daliPipelineIODesc_t* description, int index) {
    return attempt([&] {
        const auto& [edge, declared] = entryOf(objectOf(pipeline).stored.graph.outputs, index, "output");
        *required(description, "description") = describe(edge.name, edge.onGpu, declared);
    });
}

daliResult_t daliPipelineGetFeedCount(daliPipeline_h pipeline, int* count, const char* input) {
    return attempt([&] {
        inputNamed(pipeline, input);
        *required(count, "count") = builtPipeline(pipeline).pipeline().prefetchCount();
    });
}

daliResult_t daliPipelineFeedInput(daliPipeline_h pipeline, const char* input, daliTensorList_h list, const char* id,
                                   daliFeedInputFlags_t flags, const cudaStream_t* stream) {
    return attempt([&] {
        inputNamed(pipeline, input);
        const Samples& samples = objectOf(list);
        if ((flags & DALI_FEED_INPUT_COPY_MASK) == DALI_FEED_INPUT_COPY_MASK) {
            throw std::invalid_argument("DALI_FEED_INPUT_FORCE_COPY and DALI_FEED_INPUT_NO_COPY exclude each other");
        }
        const CopyOptions from = samples.prepareCopy(streamAt(stream), (flags & DALI_FEED_INPUT_SYNC) != 0);
        builtPipeline(pipeline).feed(input, samples.asBatch(),
                                     {.from = from, .borrow = false, .origin = id != nullptr ? id : ""});
    });
}

daliResult_t daliPipelinePrefetch(daliPipeline_h pipeline) {
    return attempt([&] { builtPipeline(pipeline).prefetch(); });
}

daliResult_t daliPipelineRun(daliPipeline_h pipeline) {
    return attempt([&] { builtPipeline(pipeline).run(); });
}
