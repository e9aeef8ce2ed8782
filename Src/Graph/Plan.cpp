module;

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Compute/Arithmetic.h"
#include "Graph/Packing.h"

module Keel.Graph;

import :Internals;
import :ReadAhead;

namespace keel {
namespace {

// Unless these are instantiated first, GCC 15 deletes the copy constructors of the imported structs that hold them.
static_assert(std::is_copy_constructible_v<Launch> && std::is_copy_constructible_v<GradientRule> &&
              std::is_copy_constructible_v<PolicyByName>);

Block blockOf(Role role) {
    switch (role) {
        case Role::Weight: return Block::Weights;
        case Role::State: return Block::State;
        case Role::Scratch: return Block::Scratch;
        default: return Block::Activations;
    }
}

std::size_t& sizeOf(Block block, Footprint& footprint) {
    switch (block) {
        case Block::Weights: return footprint.weights;
        case Block::State: return footprint.state;
        case Block::Scratch: return footprint.scratch;
        default: return footprint.activations;
    }
}

/// Sums that would wrap around are refused long before they do.
std::size_t checkedSum(std::size_t first, std::size_t second) {
    if (first + second > std::size_t{1} << 60) throw std::invalid_argument("the plan needs more than 2^60 bytes");
    return first + second;
}

class Planner {
public:
    Planner(std::vector<PlacedGraph> graphs, Placement placement) : plan_{placement, {}, {}, std::move(graphs)} {}

    /// Named tensors come first in their blocks. Each graph's temporaries then share what lies beyond.
    PlanData finish() && {
        for (const PlacedGraph& graph : plan_.graphs) collectNamed(graph.data);
        for (auto& [info, location] : plan_.named) {
            std::size_t& end = sizeOf(blockOf(info.role), plan_.footprint);
            location = {blockOf(info.role), std::exchange(end, checkedSum(end, roomFor(info)))};
        }
        const std::size_t namedActivations = plan_.footprint.activations;
        for (PlacedGraph& graph : plan_.graphs) {
            graph.locations.resize(graph.data.tensors.size());
            for (const auto& [name, tensor] : graph.data.named) {
                graph.locations[tensor] = plan_.named[plan_.namedIndex.at(name)].location;
            }
            if (plan_.placement == Placement::Packed) graph.views = chooseViews(graph.data);
            placeTemporaries(graph, Role::Activation, namedActivations);
            placeTemporaries(graph, Role::Scratch, 0);
            for (const auto& [part, whole, offset] : graph.views) {
                graph.locations[part] = {graph.locations[whole].block, graph.locations[whole].offset + offset};
            }
        }
        sizeContextBuffers();
        return std::move(plan_);
    }

private:
    std::size_t roomFor(const TensorInfo& tensor) const {
        return roundUp(tensor.bytes() + (plan_.placement == Placement::Guarded ? guardBytes : 0), bufferAlignment);
    }

    void collectNamed(const GraphData& graph) {
        for (const TensorInfo& tensor : graph.tensors) {
            if (!tensor.isNamed()) continue;
            const auto [entry, isNew] = plan_.namedIndex.emplace(tensor.name, plan_.named.size());
            if (isNew) plan_.named.push_back({tensor});

            TensorInfo& known = plan_.named[entry->second].info;
            const bool resizable = tensor.role == Role::Input || tensor.role == Role::Output;
            const bool readsOutput = known.role == Role::Output && tensor.role == Role::Input;
            const bool sameRole = known.role == tensor.role || readsOutput;
            if (resizable ? !sameRole || known.type != tensor.type : known != tensor) {
                refuseSecondMeaning(known, tensor);
            }
            if (tensor.bytes() > known.bytes()) known.shape = tensor.shape;
        }
    }

    void placeTemporaries(PlacedGraph& graph, Role role, std::size_t start) {
        std::vector<int> tensors;
        std::vector<Lifetime> lifetimes;
        std::vector<int> lifetimeOf(graph.data.tensors.size(), -1);
        std::vector<int> ownerOf(graph.data.tensors.size());
        std::iota(ownerOf.begin(), ownerOf.end(), 0);
        for (const Overlay& view : graph.views) ownerOf[view.part] = view.whole;
        std::vector<std::size_t> latestSteps(graph.data.tensors.size());  // Each tensor's place in its owner's list.
        std::size_t unpacked = start;
        for (std::size_t step = 0; step < graph.data.nodes.size(); ++step) {
            const Node& node = graph.data.nodes[step];
            for (const int used : node.used) {
                const int tensor = ownerOf[used];
                if (graph.data.tensors[tensor].role != role) continue;
                if (lifetimeOf[tensor] < 0) {
                    lifetimeOf[tensor] = static_cast<int>(lifetimes.size());
                    tensors.push_back(tensor);
                    lifetimes.push_back({roomFor(graph.data.tensors[tensor])});
                    unpacked = checkedSum(unpacked, lifetimes.back().bytes);
                }
                std::vector<Steps>& steps = lifetimes[lifetimeOf[tensor]].steps;
                if (role == Role::Scratch || std::ranges::count(node.outputs, used) > 0) {
                    latestSteps[used] = steps.size();
                    steps.push_back({step});
                }
                steps[latestSteps[used]].last = step;
            }
        }
        if (plan_.placement == Placement::Guarded) {
            for (Lifetime& lifetime : lifetimes) lifetime.steps = {{}};
        }

        const Packing packing = pack(lifetimes);
        for (std::size_t i = 0; i < tensors.size(); ++i) {
            graph.locations[tensors[i]] = {blockOf(role), start + packing.offsets[i]};
        }
        std::size_t& size = sizeOf(blockOf(role), plan_.footprint);
        size = std::max(size, start + packing.bytes);
    }

    void sizeContextBuffers() {
        const DeviceSpec& target = plan_.graphs.front().data.target;
        Footprint& footprint = plan_.footprint;
        std::size_t largestUpload = 0;
        for (const auto& [info, location] : plan_.named) {
            if (info.role == Role::Weight)
                footprint.loadStaging = std::max(footprint.loadStaging, loadStagingFor(info));
            if (info.role == Role::Input) largestUpload = std::max(largestUpload, info.bytes());
        }
        footprint.workspace = target.workspaceBytes;
        footprint.pinnedStaging =
            std::max(detail::pinnedStagingFor(target, std::max(largestUpload, footprint.loadStaging)),
                     ReadAhead::ringBytesFor(target, footprint.weights));
        footprint.pinned = footprint.pinnedStaging;
    }

    PlanData plan_;
};

}  // namespace

// Operators choose kernels, and how much shared memory they take, by the architecture, and size their scratch by the
// multiprocessors. The workspace is part of the footprint.
std::string differenceBetween(const DeviceSpec& first, const DeviceSpec& second) {
    if (first.type != second.type) return "different types of device";
    if (first.architecture != second.architecture) {
        return formatted("compute capabilities {:.1f} and {:.1f}", first.architecture / 10.0,
                         second.architecture / 10.0);
    }
    if (first.type == DeviceType::Cuda && first.multiprocessors != second.multiprocessors) {
        return formatted("{} and {} multiprocessors", first.multiprocessors, second.multiprocessors);
    }
    if (first.workspaceBytes != second.workspaceBytes) {
        return formatted("workspaces of {} and {} bytes", first.workspaceBytes, second.workspaceBytes);
    }
    return {};
}

Plan::Plan(const Graph& graph, Placement placement) : Plan(std::vector{graph}, placement) {}

Plan::Plan(const std::vector<Graph>& graphs, Placement placement) {
    if (graphs.empty()) throw std::invalid_argument("a plan needs at least one graph");
    std::vector<PlacedGraph> copies;
    for (const Graph& graph : graphs) {
        if (graph.target().name != graphs.front().target().name) {
            throw std::invalid_argument(formatted("the graphs of a plan need one target, and these have {} and {}",
                                                  graphs.front().target().name, graph.target().name));
        }
        if (const std::string difference = differenceBetween(graphs.front().target(), graph.target());
            !difference.empty()) {
            refuse("the graphs of a plan need one target, and these have {}", difference);
        }
        copies.push_back({*graph.data_});
    }
    data_ = std::make_shared<const PlanData>(Planner{std::move(copies), placement}.finish());
}

const DeviceSpec& Plan::target() const noexcept {
    return data_->graphs.front().data.target;
}

const Footprint& Plan::footprint() const noexcept {
    return data_->footprint;
}

std::size_t Plan::graphCount() const noexcept {
    return data_->graphs.size();
}

std::vector<std::string> Plan::storedNames() const {
    std::vector<std::string> names;
    for (const PlacedTensor& tensor : data_->named) {
        for (const WeightOptions::Part& part : tensor.info.stored.parts) {
            names.push_back(part.name);
            if (!part.derivation) continue;
            for (const Derivation::Source& source : part.derivation->sources) names.push_back(source.name);
        }
    }
    return names;
}

std::vector<std::string> Plan::transposedNames() const {
    std::vector<std::string> names;
    for (const PlacedTensor& tensor : data_->named) {
        if (!tensor.info.stored.transposed) continue;
        for (const WeightOptions::Part& part : tensor.info.stored.parts) names.push_back(part.name);
    }
    return names;
}

}  // namespace keel
