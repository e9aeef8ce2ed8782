module;

#include <array>
#include <format>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

module Keel.Graph;

import :Internals;

namespace keel {
namespace {

struct BoundGraph {
    const PlacedGraph* placed = nullptr;
    std::vector<void*> addresses;
    std::unique_ptr<Recording> recording;

    TensorView view(int index) const {
        const TensorInfo& tensor = placed->data.tensors[index];
        return {addresses[index], tensor.type, tensor.shape};
    }

    void enqueue(IExecutionContext& context) const {
        for (const Node& node : placed->data.nodes) node.launch({context, addresses});
    }

    void enqueueObserved(IExecutionContext& context) const {
        const ActivationObserver observer = context.getActivationObserver();  // A copy: it may replace itself.
        for (const Node& node : placed->data.nodes) {
            context.enqueue([&] { node.launch({context, addresses}); });
            context.synchronize();
            for (std::size_t i = 0; i < node.outputs.size(); ++i) {
                observer(i == 0 ? node.name : std::format("{}.{}", node.name, i), view(node.outputs[i]));
            }
        }
    }
};

}  // namespace

struct Network::Binding {
    Binding(IExecutionContext& boundTo, Plan bound) : context(boundTo), plan(std::move(bound)) {}
    Binding(const Binding&) = delete;
    Binding& operator=(const Binding&) = delete;
    ~Binding() { context.synchronizeQuietly(); }

    const PlanData& data() const noexcept { return *plan.data_; }
    bool isGuarded() const noexcept { return data().placement == Placement::Guarded; }

    void allocate() {
        const Footprint& footprint = plan.footprint();
        scratch = context.holdScratch(footprint.scratch);
        weights = context.allocate(footprint.weights);
        state = context.allocate(footprint.state);
        activations = context.allocate(footprint.activations);
        context.getPinnedStagingBuffer(footprint.pinnedStaging);
        blocks = {weights.data(), state.data(), activations.data(), scratch->data()};
    }

    void clear() {
        if (isGuarded()) {
            for (const Buffer* block : {&weights, &state, &activations}) {
                context.fillBytes(block->data(), poison, block->size());
            }
        }
        for (const auto& [info, location] : data().named) {
            if (info.role == Role::State || info.role == Role::Input) {
                context.fillBytes(location.in(blocks), 0, info.bytes());
            }
        }
    }

    void bindGraphs(bool replay) {
        for (const PlacedGraph& placed : data().graphs) {
            BoundGraph& graph = graphs.emplace_back(&placed);
            for (const Location& location : placed.locations) graph.addresses.push_back(location.in(blocks));
            if (replay) graph.recording = context.record([&] { graph.enqueue(context); });
        }
    }

    const BoundGraph& graph(std::size_t index) const {
        if (index >= graphs.size()) {
            throw std::invalid_argument(std::format("there is no graph {}: the plan has {}", index, graphs.size()));
        }
        return graphs[index];
    }

    IExecutionContext& context;
    Plan plan;
    std::shared_ptr<const Buffer> scratch;
    Buffer weights;
    Buffer state;
    Buffer activations;
    BlockAddresses blocks{};
    std::vector<BoundGraph> graphs;
};

Network::Network(IExecutionContext& context, const Plan& plan, const Weights& weights, const NetworkOptions& options)
    : binding_(std::make_unique<Binding>(context, plan)) {
    if (plan.target().type != context.getDeviceId().type) {
        throw std::invalid_argument(
            std::format("a plan made for {} cannot run on {}", plan.target().name, toString(context.getDeviceId())));
    }
    checkWeights(binding_->data(), weights);
    binding_->allocate();
    binding_->clear();
    loadWeights(context, binding_->data(), binding_->blocks, weights, options.onProgress);
    binding_->bindGraphs(options.replay);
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

TensorView Network::view(std::string_view name, std::size_t graph) const {
    const BoundGraph& bound = binding_->graph(graph);
    const auto found = bound.placed->data.named.find(name);
    if (found == bound.placed->data.named.end()) {
        throw std::invalid_argument(std::format("graph {} has no tensor named '{}'", graph, name));
    }
    return bound.view(found->second);
}

void Network::run(std::size_t graph) {
    const BoundGraph& bound = binding_->graph(graph);
    IExecutionContext& queue = context();
    if (binding_->isGuarded()) poisonTemporaries(queue, *bound.placed, binding_->blocks);
    if (queue.hasActivationObserver()) {
        bound.enqueueObserved(queue);
    } else if (bound.recording) {
        bound.recording->replay();
    } else {
        queue.enqueue([&] { bound.enqueue(queue); });
    }
    if (binding_->isGuarded()) checkGuards(queue, binding_->data(), *bound.placed, binding_->blocks);
}

void Network::writeBytes(std::string_view name, std::span<const std::byte> bytes) {
    const TensorInfo* mismatch = nullptr;
    for (const BoundGraph& graph : binding_->graphs) {
        const auto found = graph.placed->data.named.find(name);
        if (found == graph.placed->data.named.end()) continue;
        mismatch = &graph.placed->data.tensors[found->second];
        if (mismatch->bytes() == bytes.size()) return context().upload(graph.addresses[found->second], bytes);
    }
    if (mismatch == nullptr) throw std::invalid_argument(std::format("the network has no tensor named '{}'", name));
    throw std::invalid_argument(std::format("cannot write {} bytes to '{}': {} has {}", bytes.size(), name,
                                            describe(*mismatch), mismatch->bytes()));
}

std::size_t Network::countOf(std::string_view name, std::size_t graph, std::size_t elementBytes) const {
    const TensorView tensor = view(name, graph);
    if (elementBytes != sizeOf(tensor.type) && elementBytes != 1) {
        throw std::invalid_argument(std::format("cannot read '{}' as elements of {} bytes: it is {}", name,
                                                elementBytes, toString(tensor.type)));
    }
    return tensor.bytes() / elementBytes;
}

}  // namespace keel
