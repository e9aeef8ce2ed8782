module;

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Substitutes/Formatted.h"

module Keel.Graph;

import :Binding;
import :Internals;

namespace keel {

TensorView BoundGraph::view(int tensor) const {
    return placed->data.tensors[tensor].viewAt(addresses[tensor]);
}

void BoundGraph::enqueueNode(IExecutionContext& context, std::size_t index) const {
    const Node& node = placed->data.nodes[index];
    context.enqueue(node.name.c_str(), [&] { node.launch({context, addresses}); });
}

void BoundGraph::enqueueNodes(IExecutionContext& context) const {
    for (std::size_t node = 0; node < placed->data.nodes.size(); ++node) enqueueNode(context, node);
}

Binding::Binding(IExecutionContext& boundTo, Plan bound, bool replays)
    : context(boundTo), plan(std::move(bound)), replay(replays) {}

Binding::~Binding() {
    context.synchronizeQuietly();
}

const PlanData& Binding::data() const noexcept {
    return *plan.data_;
}

bool Binding::isGuarded() const noexcept {
    return data().placement == Placement::Guarded;
}

BoundGraph& Binding::graph(std::size_t index) {
    if (index >= graphs.size()) {
        throw std::invalid_argument(formatted("there is no graph {}: the plan has {}", index, graphs.size()));
    }
    return graphs[index];
}

std::size_t Binding::findNamed(std::string_view name) const {
    const auto found = data().namedIndex.find(name);
    if (found == data().namedIndex.end()) {
        throw std::invalid_argument(formatted("the network has no tensor named '{}'", name));
    }
    return found->second;
}

void Binding::place(std::span<std::byte> memory, const Binding* weightOwner) {
    const bool withWeights = weightOwner == nullptr;
    memory.data() == nullptr ? allocateBlocks(withWeights) : divide(memory, withWeights);
    context.getPinnedStagingBuffer(plan.footprint().pinnedStaging);

    namedAddresses.resize(data().named.size());
    for (const PlacedGraph& placed : data().graphs) {
        BoundGraph& graph = graphs.emplace_back(&placed);
        for (const Location& location : placed.locations) graph.addresses.push_back(location.in(blocks));
        graph.needsRecording = replay;
    }
    for (std::size_t i = 0; i < namedAddresses.size(); ++i) namedAddresses[i] = data().named[i].location.in(blocks);
    if (weightOwner != nullptr) shareWeights(*weightOwner);
}

void Binding::move(std::size_t named, std::byte* address) {
    if (std::exchange(namedAddresses[named], address) == address) return;
    for (BoundGraph& graph : graphs) {
        const auto found = graph.placed->data.named.find(data().named[named].info.name);
        if (found == graph.placed->data.named.end()) continue;
        graph.addresses[found->second] = address;
        graph.needsRecording = replay;
    }
}

void Binding::zero(Role role) {
    for (const auto& [info, location] : data().named) {
        if (info.role == role) context.fillBytes(location.in(blocks), 0, info.bytes());
    }
}

void Binding::recordIfNeeded(BoundGraph& graph) {
    if (!graph.needsRecording) return;
    graph.recording = context.record([&] { graph.enqueueNodes(context); });
    graph.needsRecording = false;
}

void Binding::allocateBlocks(bool withWeights) {
    const Footprint& footprint = plan.footprint();
    scratch = context.holdScratch(footprint.scratch);
    weights = std::make_shared<const Buffer>(context.allocate(withWeights ? footprint.weights : 0));
    state = context.allocate(footprint.state);
    activations = context.allocate(footprint.activations);
    blocks = {weights->data(), state.data(), activations.data(), scratch->data()};
}

void Binding::divide(std::span<std::byte> memory, bool withWeights) {
    const Footprint& footprint = plan.footprint();
    const std::size_t weightBytes = withWeights ? footprint.weights : 0;
    const std::size_t needed = footprint.networkBytes() - footprint.weights + weightBytes;
    if (memory.size() < needed || reinterpret_cast<std::uintptr_t>(memory.data()) % bufferAlignment != 0) {
        throw std::invalid_argument(formatted("the network needs {} bytes aligned to {}, and was given {} at {}",
                                              needed, bufferAlignment, memory.size(),
                                              static_cast<void*>(memory.data())));
    }
    std::byte* const afterWeights = memory.data() + weightBytes;
    blocks = {withWeights ? memory.data() : nullptr, afterWeights, afterWeights + footprint.state,
              afterWeights + footprint.state + footprint.activations};
}

void Binding::shareWeights(const Binding& owner) {
    if (owner.context.getDeviceId() != context.getDeviceId()) {
        throw std::invalid_argument(formatted("weights on {} cannot be shared with {}",
                                              toString(owner.context.getDeviceId()), toString(context.getDeviceId())));
    }
    weights = owner.weights;
    for (std::size_t i = 0; i < data().named.size(); ++i) {
        const auto& [info, location] = data().named[i];
        if (location.block != Block::Weights) continue;
        const std::size_t twin = owner.findNamed(info.name);
        if (owner.data().named[twin].info != info) refuseSecondMeaning(owner.data().named[twin].info, info);
        move(i, owner.namedAddresses[twin]);
    }
}

}  // namespace keel
