module;

#include <algorithm>
#include <array>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Common/Format.h"

module Keel.Graph;

import :Internals;

namespace keel {

void poisonBlocks(IExecutionContext& context, const Footprint& footprint, const BlockAddresses& blocks) {
    const std::array sizes{footprint.weights, footprint.state, footprint.activations};
    for (std::size_t block = 0; block < sizes.size(); ++block) {
        if (blocks[block] != nullptr) context.fillBytes(blocks[block], poison, sizes[block]);
    }
}

void poisonTemporaries(IExecutionContext& context, const PlacedGraph& graph, const BlockAddresses& blocks) {
    for (const Node& node : graph.data.nodes) {
        for (const int index : node.used) {
            const TensorInfo& tensor = graph.data.tensors[index];
            if (tensor.isNamed() && tensor.role != Role::Output) continue;
            context.fillBytes(graph.locations[index].in(blocks), poison, tensor.bytes() + guardBytes);
        }
    }
}

void checkGuards(IExecutionContext& context, const PlanData& plan, const PlacedGraph& graph,
                 const BlockAddresses& blocks) {
    const auto check = [&](const TensorInfo& tensor, const Location& location) {
        if (location.in(blocks) == nullptr) return;
        std::array<std::byte, guardBytes> guard{};
        context.download(guard, location.in(blocks) + tensor.bytes());
        if (std::ranges::count(guard, std::byte{poison}) != guardBytes) {
            throw std::logic_error(formatted("a node wrote past the end of '{}': {}", tensor.name, describe(tensor)));
        }
    };
    // An input is guarded at its largest, since another graph may have filled the rest.
    for (const auto& [info, location] : plan.named) check(info, location);
    for (const Node& node : graph.data.nodes) {
        for (const int index : node.used) {
            const TensorInfo& tensor = graph.data.tensors[index];
            if (!tensor.isNamed() || tensor.role == Role::Output) check(tensor, graph.locations[index]);
        }
    }
}

}  // namespace keel
