module;

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Require.h"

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

std::unique_ptr<IExecutionContext> contextFor(const TargetedGraph& source) {
    if (source.device) return makeContext(*source.device, source.threads);
    refuse("a graph for the card '{}' only gives a footprint: make it for a device, such as 'cuda', to run it",
           source.graph.target().name);
}

}  // namespace

TargetedGraph::TargetedGraph(std::string_view target, int cpuThreads)
    : device(deviceNamed(target)),
      threads(cpuThreads),
      graph(device ? describeDevice(*device, threads) : DeviceSpec::named(target)) {}

OwnedNetwork::OwnedNetwork(const TargetedGraph& source, const Plan& plan,
                           const std::optional<std::filesystem::path>& weights, const NetworkOptions& options)
    : context(contextFor(source)),
      network(*context, plan, weights ? Weights{SafeTensors{*weights}} : Weights{}, options) {}

}  // namespace keel
