/// A pipeline behind DALI's API, for tests. Include it after every standard header.
#pragma once

#include <dali/c_api.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

import Keel.Test.Batches;

namespace keel::test {

inline constexpr int cpuOnly = -99999;

struct DaliSettings {
    int batchSize = -1;
    int threads = 2;
    int device = cpuOnly;
    dali_exec_flags_t flags = DALI_EXEC_ASYNC_PIPELINED;
    int depth = 2;
    int cpuDepth = 3;
    int gpuDepth = 2;
    bool memoryStats = false;
};

class DaliPipeline {
public:
    explicit DaliPipeline(const std::string& bytes, const DaliSettings& settings = {}) {
        daliCreatePipeline3(&handle_, bytes.data(), static_cast<int>(bytes.size()), settings.batchSize,
                            settings.threads, settings.device, settings.flags, settings.depth, settings.cpuDepth,
                            settings.gpuDepth, settings.memoryStats);
    }
    DaliPipeline(const DaliPipeline&) = delete;
    DaliPipeline& operator=(const DaliPipeline&) = delete;
    ~DaliPipeline() { daliDeletePipeline(&handle_); }

    operator daliPipelineHandle*() { return &handle_; }  // NOLINT(google-explicit-constructor)

    void feed(const char* name, const HostBatch& batch, unsigned flags = DALI_ext_default) {
        std::vector<std::int64_t> shapes;
        for (const TensorShape& sample : batch.shape) {
            shapes.insert(shapes.end(), sample.extents().begin(), sample.extents().end());
        }
        daliSetExternalInputBatchSize(&handle_, name, static_cast<int>(batch.shape.size()));
        daliSetExternalInput(&handle_, name, CPU, batch.bytes.data(),
                             static_cast<dali_data_type_t>(detail::codeOfType(batch.type)), shapes.data(),
                             batch.shape.rank(), batch.layout.c_str(), flags);
    }

    /// An output of the current batch. DALI's API does not give its layout.
    HostBatch read(int output = 0) {
        std::vector<TensorShape> shapes;
        for (std::size_t i = 0; i < daliNumTensors(&handle_, output); ++i) {
            std::int64_t* const extents = daliShapeAtSample(&handle_, output, static_cast<int>(i));
            shapes.emplace_back(std::span{extents, daliMaxDimTensors(&handle_, output)});
            daliFree(extents);
        }
        HostBatch batch{detail::typeOfCode(daliTypeAt(&handle_, output)).value(), shapes, "",
                        std::vector<std::byte>(daliTensorSize(&handle_, output))};
        daliOutputCopy(&handle_, batch.bytes.data(), output, CPU, nullptr, DALI_ext_force_sync);
        return batch;
    }

    HostBatch runAndRead() {
        daliRun(&handle_);
        daliOutput(&handle_);
        return read();
    }

private:
    daliPipelineHandle handle_ = nullptr;
};

/// Casts the input "x", which has rows of int32, to fp32 in the operator "cast". A batch has up to two samples.
inline std::string castPipeline(const OperatorArguments& ofInput = {}, bool onGpu = false) {
    PipelineGraph graph;
    const Edge x = graph.input("x", {DType::I32, 1, "W"}, ofInput);
    graph.output(graph.add("Cast", {onGpu ? x.gpu() : x}, {{"name", "cast"}, {"dtype", DType::F32}}));
    return serializePipeline(graph, {.batchSize = 2, .device = DeviceId::cpu(), .checkpoints = false});
}

/// A batch of one sample.
inline HostBatch rowOf(const std::vector<double>& values, DType type = DType::I32) {
    return HostBatch::of(type, {{std::ssize(values)}}, values);
}

}  // namespace keel::test
