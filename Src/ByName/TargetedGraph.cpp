module;

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Require.h"
#include "Pipeline/Execution/Streams.h"

module Keel.ByName;

import Keel.Devices;
import Keel.Formats;
import Keel.Graph;

namespace keel {
namespace {

std::optional<DeviceId> deviceNamed(std::string_view target) {
    if (target == "auto") return listDevices().devices.front();
    if (target == "cpu" || target.starts_with("cuda")) return DeviceId::parse(target);
    return std::nullopt;
}

/// Null on the CPU.
CUstream_st* streamOf([[maybe_unused]] IExecutionContext& context) {
#if KEEL_HAS_CUDA
    if (const auto* const cuda = dynamic_cast<CudaExecutionContext*>(&context)) return cuda->getStream();
#endif
    return nullptr;
}

}  // namespace

std::unique_ptr<IExecutionContext> contextFor(const TargetedGraph& source) {
    if (source.device) return makeContext(*source.device, source.threads);
    refuse("a graph for the card '{}' only gives a footprint: make it for a device, such as 'cuda', to run it",
           source.graph.target().name);
}

void copyInOrder(IExecutionContext& context, void* to, const void* from, std::size_t bytes, CUstream_st* stream) {
    CUstream_st* const own = streamOf(context);
    if (own == nullptr) {
        require(stream == nullptr, "a network on the CPU takes no stream");
        return context.copy(to, from, bytes);
    }
    const auto gpu = pipeline::selectGpu(context.getDeviceId().index);
    pipeline::StreamMark{stream != nullptr ? stream : pipeline::streamOfThisThread()}.holdUp(own);
    context.copy(to, from, bytes);
    stream != nullptr ? pipeline::StreamMark{own}.holdUp(stream) : context.synchronize();
}

DeviceSpec describeTarget(std::string_view target, int cpuThreads) {
    const std::optional<DeviceId> device = deviceNamed(target);
    return device ? describeDevice(*device, cpuThreads) : DeviceSpec::named(target);
}

TargetedGraph::TargetedGraph(std::string_view target, int cpuThreads)
    : device(deviceNamed(target)), threads(cpuThreads), graph(describeTarget(target, threads)) {}

OwnedNetwork::OwnedNetwork(const TargetedGraph& source, const Plan& plan,
                           const std::optional<std::filesystem::path>& weights, const NetworkOptions& options)
    : context(contextFor(source)),
      network(*context, plan, weights ? Weights{SafeTensors{*weights}} : Weights{}, options) {}

void* OwnedNetwork::addressOf(std::string_view name, std::size_t bytes) const {
    const TensorView tensor = network.view(name);
    require(bytes == tensor.bytes(), "'{}' has {} bytes, not {}", name, tensor.bytes(), bytes);
    return tensor.data;
}

void OwnedNetwork::writeFromDevice(std::string_view name, std::span<const std::byte> from, CUstream_st* stream) {
    copyInOrder(*context, addressOf(name, from.size()), from.data(), from.size(), stream);
}

void OwnedNetwork::readToDevice(std::string_view name, std::span<std::byte> to, CUstream_st* stream) {
    copyInOrder(*context, to.data(), addressOf(name, to.size()), to.size(), stream);
}

}  // namespace keel
