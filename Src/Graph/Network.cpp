module;

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"

module Keel.Graph;

import :Binding;
import :Internals;

namespace keel {
namespace {

constexpr int profileRuns = 5;

bool canHold(std::optional<DType> element, DType tensor) {
    if (!element || element == tensor) return true;
    switch (*element) {
        case DType::I16: return sizeOf(tensor) == 2;  // C++20 has no 16-bit floats.
        case DType::I32: return tensor == DType::U32;
        case DType::I64: return tensor == DType::U64;
        default: return false;
    }
}

void enqueueObserved(IExecutionContext& context, const BoundGraph& graph) {
    const ActivationObserver observer = context.getActivationObserver();  // A copy: it may replace itself.
    for (std::size_t index = 0; index < graph.placed->data.nodes.size(); ++index) {
        const Node& node = graph.placed->data.nodes[index];
        graph.enqueueNode(context, index);
        context.synchronize();
        for (std::size_t i = 0; i < node.outputs.size(); ++i) {
            observer(i == 0 ? node.name : formatted("{}.{}", node.name, i), graph.view(node.outputs[i]));
        }
    }
}

}  // namespace

Network::Network(IExecutionContext& context, const Plan& plan, const WeightsView& weights,
                 const NetworkOptions& options) {
    const auto claim = detail::internalsOf(context).use.claim();
    detail::internalsOf(context).requireNotCapturing("binding a network", "bind it beforehand");
    binding_ = std::make_unique<Binding>(context, plan, options.replay);

    const auto trains = [](const PlacedGraph& graph) { return graph.data.updatesWeights(); };
    require(!weights.loaded_ || std::ranges::none_of(binding_->data().graphs, trains),
            "a network that trains cannot take another's weights, since it would change them");
    if (!weights.loaded_) checkWeights(binding_->data(), weights);
    binding_->place(options.memory, weights.loaded_);
    if (binding_->isGuarded()) poisonBlocks(context, plan.footprint(), binding_->blocks);
    binding_->zero(Role::State);
    binding_->zero(Role::Input);
    binding_->uploadConstants();
    if (!weights.loaded_) loadWeights(context, binding_->data(), binding_->blocks, weights, options.onProgress);
    detail::internalsOf(context).prepareForCapture();
    for (BoundGraph& graph : binding_->graphs) binding_->recordIfNeeded(graph);
    context.synchronize();

    weights_.view_.loaded_ = binding_->weights;
    weights_.view_.loadedFrom_ = weights.source() != nullptr
                                     ? std::make_shared<const std::string>(weights.source()->origin())
                                     : weights.loadedFrom_;
}

Network::Network(Network&&) noexcept = default;
Network& Network::operator=(Network&&) noexcept = default;
Network::~Network() = default;

IExecutionContext& Network::context() const noexcept {
    return binding_->context;
}

const Plan& Network::plan() const noexcept {
    return binding_->plan;
}

Weights Network::weights() const noexcept {
    return weights_;
}

std::unique_ptr<WeightSource> Network::storedWeights() const {
    return binding_->storedWeights();
}

TensorView Network::view(std::string_view name, std::size_t graph) const {
    const BoundGraph& bound = binding_->graph(graph);
    const auto found = bound.placed->data.named.find(name);
    if (found == bound.placed->data.named.end()) {
        throw std::invalid_argument(formatted("graph {} has no tensor named '{}'", graph, name));
    }
    return bound.view(found->second);
}

void Network::bind(std::string_view name, const TensorView& memory) {
    const TensorInfo& tensor = binding_->data().named[binding_->findNamed(name)].info;
    if (memory.type != tensor.type || memory.shape != tensor.shape) {
        throw std::invalid_argument(formatted("cannot bind {} {} to '{}': {}", toString(memory.type),
                                              toString(memory.shape), name, describe(tensor)));
    }
    bind(name, memory.data);
}

void Network::bind(std::string_view name, void* memory) {
    const auto claim = detail::internalsOf(context()).use.claim();
    const std::size_t named = binding_->findNamed(name);
    const auto& [tensor, location] = binding_->data().named[named];
    if (tensor.role != Role::Input && tensor.role != Role::Output) {
        throw std::invalid_argument(
            formatted("only an input or an output can be bound, and '{}' is {}", name, describe(tensor)));
    }
    if (reinterpret_cast<std::uintptr_t>(memory) % tensorAlignment != 0) {
        throw std::invalid_argument(
            formatted("cannot bind '{}' to {}, which is not aligned to {} bytes", name, memory, tensorAlignment));
    }
    binding_->move(named, memory != nullptr ? static_cast<std::byte*>(memory) : location.in(binding_->blocks));
}

void Network::run(std::size_t graph) {
    BoundGraph& bound = binding_->graph(graph);
    IExecutionContext& queue = context();
    const auto claim = detail::internalsOf(queue).use.claim();
    if (binding_->isGuarded() || queue.hasActivationObserver()) {
        detail::internalsOf(queue).requireNotCapturing("a guarded or observed run", "it waits for its results");
    }
    if (binding_->isGuarded()) poisonTemporaries(queue, *bound.placed, binding_->blocks);
    queue.enqueue("network", [&] {
        if (queue.hasActivationObserver()) return enqueueObserved(queue, bound);
        if (queue.isCapturing()) return bound.enqueueNodes(queue);
        binding_->recordIfNeeded(bound);
        bound.recording ? bound.recording->replay() : bound.enqueueNodes(queue);
    });
    if (binding_->isGuarded()) checkGuards(queue, binding_->data(), *bound.placed, binding_->blocks);
}

void Network::warmUp() {
    const auto claim = detail::internalsOf(context()).use.claim();
    detail::internalsOf(context()).requireNotCapturing("a warm-up", "do it beforehand");
    for (std::size_t graph = 0; graph < binding_->graphs.size(); ++graph) {
        if (!binding_->graphs[graph].placed->data.updatesWeights()) run(graph);
    }
    binding_->zero(Role::State);
    context().synchronize();
}

std::vector<NodeProfile> Network::profile(std::size_t graph) {
    const auto claim = detail::internalsOf(context()).use.claim();
    const BoundGraph& bound = binding_->graph(graph);
    require(!bound.placed->data.updatesWeights(), "graph {} cannot be profiled: each run changes its weights", graph);
    const std::vector<Node>& nodes = bound.placed->data.nodes;
    std::array<std::vector<double>, profileRuns> runs;
    for (std::vector<double>& seconds : runs) {
        seconds = detail::internalsOf(context()).timeSteps(
            nodes.size(), [&](std::size_t node) { bound.enqueueNode(context(), node); });
    }

    std::vector<NodeProfile> profile;
    profile.reserve(nodes.size());
    for (std::size_t node = 0; node < nodes.size(); ++node) {
        std::array<double, profileRuns> seconds{};
        std::ranges::transform(runs, seconds.begin(), [node](const auto& run) { return run[node]; });
        std::ranges::sort(seconds);
        profile.push_back({nodes[node].name, seconds[profileRuns / 2], nodes[node].trafficBytes});
    }
    return profile;
}

void Network::writeBytes(std::string_view name, std::span<const std::byte> bytes, std::optional<DType> type) {
    const auto claim = detail::internalsOf(context()).use.claim();
    const std::size_t named = binding_->findNamed(name);
    const TensorInfo& tensor = binding_->data().named[named].info;
    if (!canHold(type, tensor.type))
        refuse("cannot write {} values to '{}': it is {}", toString(type.value()), name, toString(tensor.type));
    const auto hasThisSize = [&](const BoundGraph& graph) {
        const auto found = graph.placed->data.named.find(name);
        return found != graph.placed->data.named.end() && graph.view(found->second).bytes() == bytes.size();
    };
    if (std::ranges::none_of(binding_->graphs, hasThisSize))
        refuse("cannot write {} bytes to '{}': {} has {}", bytes.size(), name, describe(tensor), tensor.bytes());
    context().upload(binding_->namedAddresses[named], bytes);
}

void Network::readBytes(std::string_view name, std::size_t graph, std::span<std::byte> bytes) const {
    const auto claim = detail::internalsOf(context()).use.claim();
    context().download(bytes, view(name, graph).data);
}

std::size_t Network::countOf(std::string_view name, std::size_t graph, std::size_t elementBytes,
                             std::optional<DType> type) const {
    const TensorView tensor = view(name, graph);
    if (!canHold(type, tensor.type))
        refuse("cannot read '{}' as {} values: it is {}", name, toString(type.value()), toString(tensor.type));
    require(elementBytes == sizeOf(tensor.type) || elementBytes == 1,
            "cannot read '{}' as elements of {} bytes: it is {}", name, elementBytes, toString(tensor.type));
    return tensor.bytes() / elementBytes;
}

}  // namespace keel
