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

#include "Common/Format.h"
#include "Common/Require.h"

module Keel.Graph;

import :Binding;
import :Internals;

namespace keel {

std::byte* LoadedWeights::addressOf(const TensorInfo& weight) const {
    const auto found = plan->namedIndex.find(weight.name);
    require(found != plan->namedIndex.end(), "the shared weights have no tensor named '{}'", weight.name);
    const auto& [info, location] = plan->named[found->second];
    if (info != weight) refuseSecondMeaning(info, weight);
    return start + location.offset;
}

TensorView BoundGraph::view(int tensor) const {
    return placed->data.tensors[tensor].viewAt(addresses[tensor]);
}

void BoundGraph::enqueueNode(IExecutionContext& context, std::size_t index) const {
    const Node& node = placed->data.nodes[index];
    if (index == 0 || context.hasActivationObserver()) detail::internalsOf(context).expectForeignWork();
    context.enqueue(node.name.c_str(), [&] { node.launch({context, addresses}); });
}

void BoundGraph::enqueueNodes(IExecutionContext& context) const {
    for (std::size_t node = 0; node < placed->data.nodes.size(); ++node) enqueueNode(context, node);
}

Binding::Binding(IExecutionContext& boundTo, Plan bound, bool replays)
    : context(boundTo), plan(std::move(bound)), replay(replays) {
    if (const std::string difference = differenceBetween(plan.target(), context.getSpec()); !difference.empty()) {
        refuse("a plan made for {} cannot run on {}: they have {}. Plan for the context's own spec", plan.target().name,
               toString(context.getDeviceId()), difference);
    }
}

Binding::~Binding() {
    detail::internalsOf(context).synchronizeQuietly();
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

void Binding::place(std::span<std::byte> memory, const std::shared_ptr<const LoadedWeights>& shared) {
    if (shared && shared->device != context.getDeviceId()) {
        refuse("weights on {} cannot be shared with {}", toString(shared->device), toString(context.getDeviceId()));
    }
    Buffer ownWeights;
    if (memory.data() == nullptr) {
        ownWeights = allocateBlocks(!shared);
    } else {
        divide(memory, !shared);
    }
    weights = shared ? shared
                     : std::make_shared<const LoadedWeights>(context.getDeviceId(), plan.data_, std::move(ownWeights),
                                                             Location{Block::Weights}.in(blocks));
    context.getPinnedStagingBuffer(plan.footprint().pinnedStaging);

    namedAddresses.resize(data().named.size());
    for (const PlacedGraph& placed : data().graphs) {
        BoundGraph& graph = graphs.emplace_back(&placed);
        for (const Location& location : placed.locations) graph.addresses.push_back(location.in(blocks));
        graph.needsRecording = replay;
    }
    for (std::size_t i = 0; i < namedAddresses.size(); ++i) {
        const auto& [info, location] = data().named[i];
        namedAddresses[i] = location.in(blocks);
        if (shared && info.role == Role::Weight) move(i, shared->addressOf(info));
    }
}

void Binding::move(std::size_t named, std::byte* address) {
    if (std::exchange(namedAddresses[named], address) == address) return;
    for (BoundGraph& graph : graphs) {
        const auto found = graph.placed->data.named.find(data().named[named].info.name);
        if (found == graph.placed->data.named.end()) continue;
        graph.addresses[found->second] = address;
        for (const Overlay& view : graph.placed->views) {
            if (view.whole == found->second) graph.addresses[view.part] = address + view.offset;
        }
        graph.needsRecording = replay;
    }
}

void Binding::zero(Role role) {
    for (const auto& [info, location] : data().named) {
        if (info.role == role) context.fillBytes(location.in(blocks), 0, info.bytes());
    }
}

void Binding::uploadConstants() {
    for (const auto& [info, location] : data().named) {
        if (info.role == Role::Constant) context.upload(location.in(blocks), info.constant);
    }
}

std::unique_ptr<WeightSource> Binding::storedWeights() const {
    return readBackWeights(context, plan.data_, weights);
}

void Binding::recordIfNeeded(BoundGraph& graph) {
    if (!graph.needsRecording) return;
    graph.recording = detail::internalsOf(context).record([&] { graph.enqueueNodes(context); });
    graph.needsRecording = false;
}

Buffer Binding::allocateBlocks(bool withWeights) {
    const Footprint& footprint = plan.footprint();
    scratch = detail::internalsOf(context).holdScratch(footprint.scratch);
    Buffer block = context.allocate(withWeights ? footprint.weights : 0);
    state = context.allocate(footprint.state);
    activations = context.allocate(footprint.activations);
    blocks = {block.data(), state.data(), activations.data(), scratch->data()};
    return block;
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

}  // namespace keel
