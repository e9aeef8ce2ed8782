module;

#include <algorithm>
#include <array>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Compute/PackedWeights.h"

module Keel.Graph;

import :Internals;
import :Parts;

namespace keel {
namespace {

int appendTensor(GraphData& graph, TensorInfo tensor) {
    graph.tensors.push_back(std::move(tensor));
    return static_cast<int>(graph.tensors.size()) - 1;
}

/// Its parts are one tensor, so they learn or stay together.
bool isParameter(const Graph& graph, const TensorInfo& weight) {
    if (graph.purpose() != Purpose::Training || weight.isQuantized() || weight.stored.isStatistic) return false;
    const std::string& first = weight.stored.parts.front().name;
    const bool isFrozen = graph.policyFor(first).frozen;
    for (const WeightOptions::Part& part : weight.stored.parts) {
        require(graph.policyFor(part.name).frozen == isFrozen, "weight '{}': only one of '{}' and '{}' is frozen",
                weight.name, first, part.name);
        require(isFrozen || !part.derivation, "weight '{}' is derived from stored ones, so it cannot be trained",
                weight.name);
    }
    return !isFrozen;
}

}  // namespace

std::string describe(const TensorInfo& tensor) {
    constexpr std::array roles{"input", "output", "weight", "constant", "state", "activation", "scratch"};
    return formatted("{} {} {}{}", roles[static_cast<std::size_t>(tensor.role)], toString(tensor.type),
                     toString(tensor.shape),
                     tensor.isQuantized() ? formatted(" as {}", toString(tensor.stored.quantization)) : "");
}

void refuseSecondMeaning(const TensorInfo& first, const TensorInfo& second) {
    refuse("'{}' names two different tensors: {}, and {}", first.name, describe(first), describe(second));
}

int GraphData::declare(TensorInfo tensor) {
    if (const auto twin = named.find(tensor.name); twin != named.end()) {
        if (tensors[twin->second] != tensor) refuseSecondMeaning(tensors[twin->second], tensor);
        return twin->second;
    }
    const int index = appendTensor(*this, std::move(tensor));
    named.emplace(tensors.back().name, index);
    return index;
}

bool GraphData::updatesWeights() const {
    return std::ranges::any_of(nodes, [&](const Node& node) {
        return std::ranges::any_of(node.updated, [&](int tensor) { return tensors[tensor].role == Role::Weight; });
    });
}

detail::GraphRollback::GraphRollback(const Graph& graph) noexcept
    : graph_(graph.data_.get()),
      tensors_(graph_->tensors.size()),
      nodes_(graph_->nodes.size()),
      exceptions_(std::uncaught_exceptions()) {}

detail::GraphRollback::~GraphRollback() {
    if (std::uncaught_exceptions() == exceptions_) return;
    std::erase_if(graph_->named, [&](const auto& entry) { return std::cmp_greater_equal(entry.second, tensors_); });
    std::erase_if(graph_->differentiable, [&](int tensor) { return std::cmp_greater_equal(tensor, tensors_); });
    graph_->tensors.resize(tensors_);
    graph_->nodes.resize(nodes_);
}

Value::Value(const std::shared_ptr<GraphData>& graph, int index) : graph_(graph), index_(index) {
    const TensorView seen = graph->tensors[index].viewAt(nullptr);
    type_ = seen.type;
    shape_ = seen.shape;
}

Graph Value::graph() const {
    auto data = graph_.lock();
    if (!data) throw std::logic_error("a value was used after its graph was destroyed");
    return Graph{std::move(data)};
}

std::optional<WeightLayout> Value::weightLayout() const {
    const Graph owner = graph();
    const TensorInfo& tensor = owner.data_->tensors[index_];
    if (tensor.role != Role::Weight && tensor.role != Role::Constant) return std::nullopt;
    return WeightLayout{tensor.type, tensor.shape, tensor.stored.quantization};
}

bool Value::needsGradient() const {
    const Graph owner = graph();
    return owner.data_->rulePrefix.empty() && owner.data_->differentiable.contains(index_);
}

const DeviceSpec& NodeSetup::target() const noexcept {
    return graph_->target;
}

Slot NodeSetup::read(const Value& value) {
    if (value.graph_.lock().get() != graph_) refuse("an operand belongs to another graph");
    return use(value.index_);
}

Slot NodeSetup::read(const std::optional<Value>& value) {
    return value ? read(*value) : Slot{};
}

Slot NodeSetup::update(const Value& value) {
    const Slot slot = read(value);
    const TensorInfo& tensor = graph_->tensors[value.index_];
    const bool isTrained = graph_->purpose == Purpose::Training && tensor.role == Role::Weight && !tensor.isQuantized();
    if (tensor.role != Role::State && tensor.role != Role::Input && !isTrained) {
        refuse(formatted("only a state, an input or a weight in training can be updated, and '{}' is {}", tensor.name,
                         describe(tensor)));
    }
    updated_.push_back(value.index_);
    return slot;
}

Slot NodeSetup::output(DType type, const TensorShape& shape) {
    outputs_.push_back(appendTensor(*graph_, {name_, Role::Activation, type, shape}));
    return use(outputs_.back());
}

Slot NodeSetup::scratch(DType type, const TensorShape& shape) {
    return use(appendTensor(*graph_, {name_, Role::Scratch, type, shape}));
}

void NodeSetup::mayOverlay(Slot part, Slot whole, std::size_t offset) {
    const auto isUsed = [&](Slot slot) {
        return std::ranges::count(used_, slot.index_) > 0 && graph_->tensors[slot.index_].role != Role::Scratch;
    };
    if (!isUsed(part) || !isUsed(whole) ||
        std::ranges::count(outputs_, part.index_) + std::ranges::count(outputs_, whole.index_) != 1) {
        refuse("an overlay is between one of the node's operands and one of its outputs");
    }
    if (offset > whole.bytes_ || part.bytes_ > whole.bytes_ - offset) {
        refuse(formatted("an overlay of {} bytes at {} does not fit in {}", part.bytes_, offset, whole.bytes_));
    }
    overlays_.push_back({part.index_, whole.index_, offset});
}

void NodeSetup::refuse(std::string_view problem) const {
    keel::refuse("node '{}': {}", name_, problem);
}

void NodeSetup::require(std::string_view role, const Value& value, DType type, const TensorShape& shape) const {
    if (value.type() == type && value.shape() == shape) return;
    refuse(formatted("expected {} to be {} {}, found {} {}", role, toString(type), toString(shape),
                     toString(value.type()), toString(value.shape())));
}

Slot NodeSetup::use(int tensor) {
    used_.push_back(tensor);
    Slot slot;
    slot.index_ = tensor;
    slot.bytes_ = graph_->tensors[tensor].bytes();
    const Role role = graph_->tensors[tensor].role;
    if (role != Role::State && role != Role::Scratch) operandBytes_ += slot.bytes_;
    return slot;
}

Graph::Graph(DeviceSpec target, PolicyByName policy, Purpose purpose)
    : data_(new GraphData{std::move(target), std::move(policy), purpose}) {}

Graph::Graph(std::shared_ptr<GraphData> data) noexcept : data_(std::move(data)) {}

const DeviceSpec& Graph::target() const noexcept {
    return data_->target;
}

Purpose Graph::purpose() const noexcept {
    return data_->purpose;
}

ParameterPolicy Graph::policyFor(std::string_view storedName) const {
    return data_->policy ? data_->policy(storedName) : ParameterPolicy{};
}

Value Graph::input(std::string_view name, DType type, const TensorShape& shape) {
    return {data_, data_->declare({std::string{name}, Role::Input, type, shape})};
}

Value Graph::weight(std::string_view name, DType type, const TensorShape& shape, WeightOptions options) {
    const bool isOrder = type == DType::I32 && name.ends_with(inputOrderEnding) && shape.rank() == 1 &&
                         options.isStatistic && options.parts.size() <= 1;
    if (!isFloating(type) && !isOrder) refuse("weight '{}': expected a floating type, found {}", name, toString(type));
    if (shape.rank() == 0 || shape.elements() == 0 ||
        ((options.transposed || options.quantization != Quantization::None) && shape.rank() != 2)) {
        refuse("weight '{}' cannot have the shape {}", name, toString(shape));
    }
    require(options.quantization != Quantization::Stored,
            "weight '{}': \"stored\" is a choice for a model's folder, and a weight needs a format of its own", name);
    if (options.quantization == Quantization::Int8 && target().type != DeviceType::Cpu) {
        refuse("weight '{}': int8 is only for the CPU, so use fp8", name);
    }
    if (options.parts.empty()) options.parts.push_back({std::string{name}, shape[0]});
    std::int64_t unfilled = shape[0];
    for (const WeightOptions::Part& part : options.parts) {
        if (part.rows <= 0 || part.rows > unfilled) refuse("weight '{}': '{}' does not fit", name, part.name);
        unfilled -= part.rows;
    }
    if (unfilled != 0) refuse("weight '{}': its parts leave {} rows unfilled", name, unfilled);
    TensorInfo weight{std::string{name}, Role::Weight, type, shape, std::move(options)};
    for (const WeightOptions::Part& part : weight.stored.parts) checkSlice(weight, part);
    const bool learns = isParameter(*this, weight);
    const int index = data_->declare(std::move(weight));
    if (learns) data_->differentiable.insert(index);
    return {data_, index};
}

Value Graph::constant(std::string_view name, DType type, const TensorShape& shape, std::span<const std::byte> bytes) {
    TensorInfo tensor{std::string{name}, Role::Constant, type, shape, {}, {bytes.begin(), bytes.end()}};
    if (bytes.size() != tensor.bytes()) {
        refuse("constant '{}': expected {} bytes, found {}", name, tensor.bytes(), bytes.size());
    }
    return {data_, data_->declare(std::move(tensor))};
}

Value Graph::state(std::string_view name, DType type, const TensorShape& shape) {
    return {data_, data_->declare({std::string{name}, Role::State, type, shape})};
}

void Graph::output(std::string_view name, const Value& value) {
    if (value.graph_.lock() != data_) refuse("output '{}' belongs to another graph", name);
    TensorInfo& tensor = data_->tensors[value.index_];
    if (tensor.role != Role::Activation) {
        refuse("output '{}' can already be read as '{}': {}", name, tensor.name, describe(tensor));
    }
    if (!data_->named.emplace(name, value.index_).second) refuse("output '{}': the name is taken", name);
    tensor.name = name;
    tensor.role = Role::Output;
}

std::vector<Value> Graph::add(std::string_view name, const Operator& setup) {
    const detail::GraphRollback rollback{*this};
    NodeSetup node{*data_, data_->rulePrefix + std::string{name}};
    Launch launch = setup(node);
    if (!launch) node.refuse("its operator returned no launch");

    const bool isDifferentiable = data_->rulePrefix.empty() && std::ranges::any_of(node.used_, [&](int tensor) {
                                      return data_->differentiable.contains(tensor);
                                  });
    std::vector<Value> outputs;
    outputs.reserve(node.outputs_.size());
    for (const int tensor : node.outputs_) {
        outputs.push_back({data_, tensor});
        if (isDifferentiable && isFloating(outputs.back().type())) data_->differentiable.insert(tensor);
    }
    data_->append({std::move(node.name_), std::move(node.used_), std::move(node.updated_), std::move(node.outputs_),
                   std::move(node.overlays_), std::move(launch), node.traffic_.value_or(node.operandBytes_)});
    return outputs;
}

std::vector<TrainableWeight> Graph::parameters() const {
    std::vector<TrainableWeight> all;
    for (const int index : data_->differentiable) {
        const TensorInfo& tensor = data_->tensors[index];
        if (tensor.role == Role::Weight) all.push_back({tensor.name, {data_, index}, tensor.stored});
    }
    return all;
}

std::vector<KeptTensor> Graph::keptTensors() const {
    std::set<int> updated;
    for (const Node& node : data_->nodes) updated.insert(node.updated.begin(), node.updated.end());
    std::vector<KeptTensor> all;
    for (int index = 0; index < std::ssize(data_->tensors); ++index) {
        const TensorInfo& tensor = data_->tensors[index];
        if (tensor.role != Role::Weight && tensor.role != Role::State) continue;
        all.push_back({tensor.name, {data_, index}, tensor.stored, updated.contains(index)});
    }
    return all;
}

void Graph::requireGradient(const Value& value) {
    const int index = indexOf(value);
    const TensorInfo& tensor = data_->tensors[index];
    require(isFloating(value.type()), "'{}' cannot have a gradient: it is {}", tensor.name, describe(tensor));
    for (const Node& node : data_->nodes) {
        const bool reads = std::ranges::count(node.used, index) > std::ranges::count(node.outputs, index);
        require(!reads || data_->differentiable.contains(index), "'{}' cannot gain a gradient: node '{}' has read it",
                tensor.name, node.name);
    }
    data_->differentiable.insert(index);
}

void Graph::defineGradient(const Value& output, GradientRule rule) {
    const int index = indexOf(output);
    const auto maker = std::find_if(data_->nodes.rbegin(), data_->nodes.rend(),
                                    [&](const Node& node) { return std::ranges::count(node.outputs, index) > 0; });
    require(maker != data_->nodes.rend(), "'{}' cannot have a gradient rule: no node made it",
            data_->tensors[index].name);
    if (std::ranges::any_of(maker->outputs, [&](int tensor) { return data_->differentiable.contains(tensor); })) {
        maker->gradient = std::move(rule);
    }
}

void Graph::defineNoGradient(const Value& output) {
    const int index = indexOf(output);
    const TensorInfo& tensor = data_->tensors[index];
    require(tensor.role == Role::Activation || tensor.role == Role::Output, "'{}' is no node's output: it is {}",
            tensor.name, describe(tensor));
    data_->differentiable.erase(index);
}

int Graph::indexOf(const Value& value) const {
    require(value.graph_.lock() == data_, "a value belongs to another graph");
    return value.index_;
}

}  // namespace keel
