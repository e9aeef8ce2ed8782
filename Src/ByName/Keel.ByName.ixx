/// Graphs for C and Python, which name an operation in a text and give its options in JSON. So one table serves both,
/// and a new operation needs no new function in either. It is not installed.
module;

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

export module Keel.ByName;

import Keel.Devices;
import Keel.Operations;

export namespace keel {

/// Adds an operation of the table in Docs/general-operations.md, and returns its results. The options are an object,
/// and an empty name is the operation's own. A mistake throws std::invalid_argument, and leaves the graph as it was.
std::vector<Value> addByName(std::string_view operation, std::string_view name, std::span<const ValueOrNumber> inputs,
                             std::string_view options);

/// A graph, and where it will run.
struct TargetedGraph {
    /// `target` is "auto", a device, or a card that need not be here. `cpuThreads` is as for makeContext.
    TargetedGraph(std::string_view target, int cpuThreads);

    std::optional<DeviceId> device;  ///< Nothing for such a card.
    int threads;
    Graph graph;
};

/// A network on a context of its own.
struct OwnedNetwork {
    /// The plan is of the source's graph, and `weights` is as for SafeTensors.
    OwnedNetwork(const TargetedGraph& source, const Plan& plan, const std::optional<std::filesystem::path>& weights,
                 const NetworkOptions& options = {});

    std::unique_ptr<IExecutionContext> context;
    Network network;
};

}  // namespace keel
