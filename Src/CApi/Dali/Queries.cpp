// What a pipeline declares, and what its current batch holds.

#include <cstdint>
#include <optional>
#include <vector>

#include "CApi/Dali/Session.h"

using namespace keel;
using namespace keel::capi;

namespace {

dali_data_type_t codeOf(std::optional<DType> type) {
    return type ? static_cast<dali_data_type_t>(detail::codeOfType(*type)) : DALI_NO_TYPE;
}

// These give references, which last until the pipeline is deleted or its batch is replaced.

const BatchDeclaration& declaredInput(const char* function, daliPipelineHandle* handle, const char* name) {
    return *withSession(function, handle, [&](Session& session) { return &session.input(name).declared; });
}

const Pipeline& pipelineOf(const char* function, daliPipelineHandle* handle) {
    return *withSession(function, handle, [](Session& session) { return &session.pipeline(); });
}

const PipelineOutput& declaredOutput(const char* function, daliPipelineHandle* handle, int output) {
    return *withSession(function, handle, [&](Session& session) {
        return &entryOf(session.pipeline().graph().outputs, output, "output");
    });
}

const TensorListView& current(const char* function, daliPipelineHandle* handle, int output) {
    return *withSession(function, handle, [&](Session& session) { return &session.describe(output); });
}

}  // namespace

int daliGetMaxBatchSize(daliPipelineHandle* handle) {
    return pipelineOf(__func__, handle).options().batchSize;
}

int daliGetNumExternalInput(daliPipelineHandle* handle) {
    return static_cast<int>(pipelineOf(__func__, handle).inputs().size());
}

const char* daliGetExternalInputName(daliPipelineHandle* handle, int input) {
    return withSession(__func__, handle, [&](Session& session) {
        return entryOf(session.pipeline().inputs(), input, "input").name.c_str();
    });
}

const char* daliGetExternalInputLayout(daliPipelineHandle* handle, const char* name) {
    return declaredInput(__func__, handle, name).layout.c_str();
}

dali_data_type_t daliGetExternalInputType(daliPipelineHandle* handle, const char* name) {
    return codeOf(declaredInput(__func__, handle, name).type);
}

int daliGetExternalInputNdim(daliPipelineHandle* handle, const char* name) {
    return declaredInput(__func__, handle, name).rank.value_or(-1);
}

int daliInputFeedCount(daliPipelineHandle* handle, const char* name) {
    return withSession(__func__, handle, [&](Session& session) {
        session.operatorNamed(name);
        return session.pipeline().prefetchCount();
    });
}

unsigned daliGetNumOutput(daliPipelineHandle* handle) {
    return pipelineOf(__func__, handle).graph().outputs.size();
}

const char* daliGetOutputName(daliPipelineHandle* handle, int output) {
    return declaredOutput(__func__, handle, output).edge.name.c_str();
}

device_type_t daliGetOutputDevice(daliPipelineHandle* handle, int output) {
    return declaredOutput(__func__, handle, output).edge.onGpu ? GPU : CPU;
}

size_t daliGetDeclaredOutputNdim(daliPipelineHandle* handle, int output) {
    return declaredOutput(__func__, handle, output).declared.rank.value_or(-1);
}

dali_data_type_t daliGetDeclaredOutputDtype(daliPipelineHandle* handle, int output) {
    return codeOf(declaredOutput(__func__, handle, output).declared.type);
}

dali_backend_t daliGetOperatorBackend(daliPipelineHandle* handle, const char* name) {
    switch (withSession(__func__, handle, [&](Session& session) { return session.operatorNamed(name).backend; })) {
        case Backend::Gpu: return DALI_BACKEND_GPU;
        case Backend::Mixed: return DALI_BACKEND_MIXED;
        default: return DALI_BACKEND_CPU;
    }
}

void daliGetReaderMetadata(daliPipelineHandle* handle, const char* name, daliReaderMetadata* metadata) {
    withSession(__func__, handle, [&](Session& session) {
        const ReaderInfo info = session.pipeline().readerInfo(required(name, "name"));
        *required(metadata, "metadata") = {info.samples, info.paddedSamples, info.shards,
                                           info.shard,   info.padsLastBatch, info.sticksToShard};
    });
}

int64_t daliOutputHasUniformShape(daliPipelineHandle* handle, int output) {
    return current(__func__, handle, output).shape().isUniform();
}

int64_t* daliShapeAt(daliPipelineHandle* handle, int output) {
    const TensorListShape& shape = current(__func__, handle, output).shape();
    std::vector<std::int64_t> extents{std::ssize(shape)};
    for (const std::int64_t extent : shape[0].extents()) extents.push_back(extent);
    return resultOf(extents).release();
}

int64_t* daliShapeAtSample(daliPipelineHandle* handle, int output, int sample) {
    return withSession(__func__, handle, [&](Session& session) {
        return resultOf(entryOf(session.describe(output).shape(), sample, "sample").extents()).release();
    });
}

dali_data_type_t daliTypeAt(daliPipelineHandle* handle, int output) {
    return codeOf(current(__func__, handle, output).type());
}

size_t daliNumTensors(daliPipelineHandle* handle, int output) {
    return current(__func__, handle, output).size();
}

size_t daliNumElements(daliPipelineHandle* handle, int output) {
    return current(__func__, handle, output).shape().elements();
}

size_t daliTensorSize(daliPipelineHandle* handle, int output) {
    return current(__func__, handle, output).bytes();
}

size_t daliMaxDimTensors(daliPipelineHandle* handle, int output) {
    return current(__func__, handle, output).shape().rank();
}

int daliHasOperatorTrace(daliPipelineHandle* handle, const char* name, const char* trace) {
    return withSession(__func__, handle, [&](Session& session) { return session.trace(name, trace) != nullptr; });
}

const char* daliGetOperatorTrace(daliPipelineHandle* handle, const char* name, const char* trace) {
    return withSession(__func__, handle, [&](Session& session) { return session.trace(name, trace); });
}
