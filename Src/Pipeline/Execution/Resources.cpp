module;

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <stdexcept>

#include "Pipeline/Execution/Program.h"
#include "Pipeline/Failures.h"
#include "Pipeline/Schema.h"

module Keel.Pipeline;

import Keel.Devices;
import :Resources;

namespace keel::pipeline {
namespace {

std::unique_ptr<IExecutionContext> makeGpuContext(const Program::Node& first, const PipelineOptions& options) try {
    if (options.device.type != DeviceType::Cuda) {
        throw std::invalid_argument(describe(first.spec) + " needs a GPU, and the pipeline's device is the CPU");
    }
#if KEEL_HAS_CUDA
    if (options.stream) return std::make_unique<CudaExecutionContext>(options.device, *options.stream);
#endif
    return makeContext(options.device);
} catch (const std::runtime_error&) {
    rethrowAt(describe(first.spec) + " needs a GPU");
}

}  // namespace

Resources::Resources(const Program& program, const PipelineOptions& options)
    : caps{std::make_shared<detail::MemoryCap>(options.deviceBytesCap.value_or(SIZE_MAX)),
           std::make_shared<detail::MemoryCap>(options.hostBytesCap.value_or(SIZE_MAX))} {
    if (const Program::Node* const first = program.firstOnGpu()) {
        gpu = makeGpuContext(*first, options);
        detail::internalsOf(*gpu).capMemory(caps);
        DynamicScratchpad scratchpad{*gpu};
        stream = gpu->getKernelContext(scratchpad).gpu.stream;
    }
    for (const Program::Node& node : program.nodes) {
        std::unique_ptr<IExecutionContext>& cpu = cpus[static_cast<int>(node.stage)];
        if (cpu || !node.needsThreads()) continue;
        cpu = std::make_unique<CpuExecutionContext>(DeviceId::cpu(), options.threads);
        detail::internalsOf(*cpu).capMemory({caps.host, caps.host});
    }
    if (!gpu && !cpus.front()) {
        cpus.front() = std::make_unique<CpuExecutionContext>(DeviceId::cpu(), 1);
        detail::internalsOf(*cpus.front()).capMemory({caps.host, caps.host});
    }
    for (const Program::Value& value : program.values) {
        const bool isCapped =
            (value.memory == MemoryKind::Device ? options.deviceBytesCap : options.hostBytesCap).has_value();
        storages.emplace_back(gpu ? *gpu : *cpus.front(), value.memory, isCapped);
    }
}

StageContexts Resources::contextsOf(StageKind stage) const {
    return {cpus[static_cast<int>(stage)].get(), stage == StageKind::Device ? gpu.get() : nullptr, stream};
}

}  // namespace keel::pipeline
