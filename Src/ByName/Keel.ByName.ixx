/// Graphs for C and Python, which name an operation in a text and give its options in JSON. So one table serves both,
/// and a new operation needs no new function in either. It is not installed.
module;

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "Compute/KernelContext.h"

export module Keel.ByName;

import Keel.Devices;
import Keel.Operations;
import Keel.Ranks;

export namespace keel {

/// Adds an operation of the table in Docs/general-operations.md, and returns its results. The options are an object,
/// and an empty name is the operation's own. A mistake throws std::invalid_argument, and leaves the graph as it was.
std::vector<Value> addByName(std::string_view operation, std::string_view name, std::span<const ValueOrNumber> inputs,
                             std::string_view options);

/// `target` is "auto", a device, or a card that need not be here. `cpuThreads` is as for makeContext.
DeviceSpec describeTarget(std::string_view target, int cpuThreads);
/// The target as one rank of a group. It refuses a rank that no group has.
DeviceSpec asRank(DeviceSpec target, Rank rank);

/// `devices` is "auto", a device or a list. An application that a launcher started may want a model in each process, so
/// it must ask to join the others.
std::unique_ptr<IExecutionContext> contextOn(std::string_view devices, const GroupOptions& options, bool joinsLaunched);

/// A graph, and where it will run.
struct TargetedGraph {
    TargetedGraph(std::string_view target, int cpuThreads);

    std::optional<DeviceId> device;  ///< Nothing for such a card.
    int threads;
    Graph graph;
};

/// Refuses a card that is not here.
std::unique_ptr<IExecutionContext> contextFor(const TargetedGraph& source);

/// Copies within the context's device, in order with its work and with that on the caller's stream. With no stream it
/// follows the default one, and waits.
void copyInOrder(IExecutionContext& context, void* to, const void* from, std::size_t bytes, CUstream_st* stream);

/// A network on a context of its own.
struct OwnedNetwork {
    /// The plan is of the source's graph, and `weights` is as for SafeTensors.
    OwnedNetwork(const TargetedGraph& source, const Plan& plan, const std::optional<std::filesystem::path>& weights,
                 const NetworkOptions& options = {});

    // These copy a whole tensor from and to memory on the network's device, in order with the network's runs and with
    // the work on the caller's stream. With no stream they follow the default one, and wait.

    void writeFromDevice(std::string_view name, std::span<const std::byte> from, CUstream_st* stream = nullptr);
    void readToDevice(std::string_view name, std::span<std::byte> to, CUstream_st* stream = nullptr);
    /// Throws std::invalid_argument unless the tensor has so many bytes.
    void* addressOf(std::string_view name, std::size_t bytes) const;

    std::unique_ptr<IExecutionContext> context;
    Network network;
};

}  // namespace keel
