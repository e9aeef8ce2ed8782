/// Handles of DALI's newer API, for tests. Include it after every standard header.
#pragma once

#include <dali/dali.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "Support/Checks.h"

import Keel.Test.Batches;

#define REQUIRE_DALI(...) REQUIRE(std::string{daliGetErrorName(__VA_ARGS__)} == "DALI_SUCCESS")
#define CHECK_DALI(call, result, words)                                                   \
    do {                                                                                  \
        CHECK(std::string{daliGetErrorName(call)} == #result);                            \
        CHECK_THAT(daliGetLastErrorMessage(), Catch::Matchers::ContainsSubstring(words)); \
    } while (false)

namespace keel::test {

inline constexpr daliBufferPlacement_t onHost{DALI_STORAGE_CPU, 0, 0};
inline constexpr daliBufferPlacement_t onGpu{DALI_STORAGE_GPU, 0, 0};

/// Ends a handle of any kind.
template <class Handle>
class Held {
public:
    Held() = default;
    Held(Held&& other) noexcept : handle_(other.handle_) { other.handle_ = nullptr; }
    ~Held() {
        if (handle_ != nullptr) end(handle_);
    }

    Handle* slot() { return &handle_; }
    operator Handle() const { return handle_; }  // NOLINT(google-explicit-constructor)

private:
    static void end(daliPipeline_h handle) { daliPipelineDestroy(handle); }
    static void end(daliPipelineOutputs_h handle) { daliPipelineOutputsDestroy(handle); }
    static void end(daliCheckpoint_h handle) { daliCheckpointDestroy(handle); }
    static void end(daliTensorList_h handle) { daliTensorListDecRef(handle, nullptr); }
    static void end(daliTensor_h handle) { daliTensorDecRef(handle, nullptr); }

    Handle handle_ = nullptr;
};

using List = Held<daliTensorList_h>;

inline Held<daliPipeline_h> built(const PipelineGraph& graph, const daliPipelineParams_t& params = {}) {
    const std::string bytes =
        serializePipeline(graph, {.batchSize = 2, .device = DeviceId::cpu(), .checkpoints = false});
    Held<daliPipeline_h> pipeline;
    REQUIRE_DALI(daliPipelineDeserialize(pipeline.slot(), bytes.data(), bytes.size(), &params));
    REQUIRE_DALI(daliPipelineBuild(pipeline));
    return pipeline;
}

inline List emptyList(daliBufferPlacement_t placement = onHost) {
    List list;
    REQUIRE_DALI(daliTensorListCreate(list.slot(), placement));
    return list;
}

/// One sample, which refers to the row.
inline List listOf(std::vector<std::int32_t>& row) {
    List list = emptyList();
    const std::int64_t length = std::ssize(row);
    REQUIRE_DALI(daliTensorListAttachBuffer(list, 1, 1, &length, DALI_INT32, "W", row.data(), nullptr, {}));
    return list;
}

/// The first output of the oldest batch.
inline List pop(daliPipeline_h pipeline, const cudaStream_t* stream = nullptr) {
    Held<daliPipelineOutputs_h> outputs;
    REQUIRE_DALI(stream != nullptr ? daliPipelinePopOutputsAsync(pipeline, outputs.slot(), *stream)
                                   : daliPipelinePopOutputs(pipeline, outputs.slot()));
    List list;
    REQUIRE_DALI(daliPipelineOutputsGet(outputs, list.slot(), 0));
    return list;
}

template <class T = float>
std::vector<T> valuesOf(daliTensorList_h list) {
    std::size_t bytes = 0;
    REQUIRE_DALI(daliTensorListGetByteSize(list, &bytes));
    std::vector<T> values(bytes / sizeof(T));
    REQUIRE_DALI(daliTensorListCopyOut(list, values.data(), onHost, nullptr, DALI_COPY_SYNC));
    return values;
}

}  // namespace keel::test
