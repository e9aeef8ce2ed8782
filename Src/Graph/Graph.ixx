module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Graph:Graph;

import Keel.Compute;
import :Parameters;

namespace keel {
class BackwardPass;
struct GraphData;

/// One tensor's bytes are those of another, from an offset on.
struct Overlay {
    int part = 0;
    int whole = 0;
    std::size_t offset = 0;
};
}  // namespace keel

export namespace keel {

class Backward;
class Graph;

namespace detail {

/// Takes back all that a graph gains during its life, if an exception ends it.
class GraphRollback {
public:
    explicit GraphRollback(const Graph& graph) noexcept;
    GraphRollback(const GraphRollback&) = delete;
    GraphRollback& operator=(const GraphRollback&) = delete;
    ~GraphRollback();

private:
    GraphData* graph_;
    std::size_t tensors_;
    std::size_t nodes_;
    int exceptions_;
};

}  // namespace detail

/// A tensor of a graph. It has a type and a shape, and no memory until a network is bound.
class Value {
public:
    DType type() const noexcept { return type_; }
    const TensorShape& shape() const noexcept { return shape_; }
    /// Throws std::logic_error if the graph is gone.
    Graph graph() const;
    /// Nothing unless it is a weight or a constant.
    std::optional<WeightLayout> weightLayout() const;
    /// Whether it depends on a parameter. An operation then keeps what its gradient will need.
    bool needsGradient() const;

private:
    friend class BackwardPass;
    friend class Graph;
    friend class NodeSetup;
    Value(const std::shared_ptr<GraphData>& graph, int index);

    std::weak_ptr<GraphData> graph_;
    int index_;
    DType type_;
    TensorShape shape_;
};

/// A node's right to reach one tensor when it runs. The default slot reaches nothing.
class Slot {
private:
    friend class NodeSetup;
    friend class LaunchContext;
    int index_ = -1;
    std::size_t bytes_ = 0;
};

/// What a node is given when it runs. Outputs and scratch hold garbage on entry.
class LaunchContext {
public:
    LaunchContext(IExecutionContext& context, std::span<void* const> addresses) noexcept
        : context_(&context), addresses_(addresses) {}

    /// Its device is current.
    IExecutionContext& context() const noexcept { return *context_; }

    /// Device memory, or null for the default slot.
    void* operator[](Slot slot) const noexcept { return slot.index_ < 0 ? nullptr : addresses_[slot.index_]; }
    template <class T>
    T* as(Slot slot) const noexcept {
        return static_cast<T*>((*this)[slot]);
    }
    /// The same with its size, as a ReservedScratchpad takes it.
    std::span<std::byte> memory(Slot slot) const noexcept { return {as<std::byte>(slot), slot.bytes_}; }

private:
    IExecutionContext* context_;
    std::span<void* const> addresses_;
};

/// Enqueues a node's work. It may be recorded once and replayed, so whatever changes between runs must be a tensor.
using Launch = std::function<void(const LaunchContext&)>;

/// Where an operator states all the memory that its launch will touch.
class NodeSetup {
public:
    const std::string& name() const noexcept { return name_; }
    const DeviceSpec& target() const noexcept;

    Slot read(const Value& value);
    /// An absent value gives the default slot.
    Slot read(const std::optional<Value>& value);
    /// A state or an input that the launch also writes, or in training a weight that is not quantized.
    Slot update(const Value& value);
    Slot output(DType type, const TensorShape& shape);
    /// Memory that lasts for this launch only.
    Slot scratch(DType type, const TensorShape& shape);

    /// Says that the launch only copies between an operand and an output, of which `part` is the bytes of `whole` from
    /// `offset` on. The plan may then put the part there. So the launch must compare addresses, and skip a copy that is
    /// already in place.
    void mayOverlay(Slot part, Slot whole, std::size_t offset = 0);

    /// For profiles: the bytes that the launch moves, if that is not all of its operands and results.
    void setTraffic(std::size_t bytes) noexcept { traffic_ = bytes; }

    /// Throws std::invalid_argument, naming the node.
    [[noreturn]] void refuse(std::string_view problem) const;
    /// Refuses unless the operand called `role` has this type and shape.
    void require(std::string_view role, const Value& value, DType type, const TensorShape& shape) const;

private:
    friend class Graph;
    NodeSetup(GraphData& graph, std::string_view name) : graph_(&graph), name_(name) {}

    Slot use(int tensor);

    GraphData* graph_;
    std::string name_;
    std::vector<int> used_;
    std::vector<int> updated_;
    std::vector<int> outputs_;
    std::vector<Overlay> overlays_;
    std::size_t operandBytes_ = 0;
    std::optional<std::size_t> traffic_;
};

/// Checks a node's inputs, reserves its slots and returns its launch. It makes no call to any device.
using Operator = std::function<Launch(NodeSetup&)>;

/// Given the gradients of a node's outputs, adds the nodes that make those of its operands.
using GradientRule = std::function<void(Backward&)>;

enum class Purpose : std::uint8_t {
    Inference,
    /// Weights are parameters unless the policy freezes them. Dropout and batch norm take their training forms.
    Training,
    /// The results of inference, from weights laid out as for training, so that both graphs can share a plan.
    Validation,
};

/// A parameter: a weight that training changes.
struct TrainableWeight {
    std::string name;
    Value value;
    WeightOptions stored;  ///< It has one part or more.
};

/// A weight or a state.
struct KeptTensor {
    std::string name;
    Value value;
    WeightOptions stored;    ///< A state has no parts.
    bool isUpdated = false;  ///< Whether a node writes it.
};

/// Nodes in order, at fixed shapes, for one target. Copies of a Graph are handles to the same graph.
///
/// A name means one tensor in all the graphs of a plan. A mistake throws std::invalid_argument at the call that makes
/// it, and leaves the graph as it was: the values that a failed operator had declared are gone.
class Graph {
public:
    explicit Graph(DeviceSpec target, PolicyByName policy = {}, Purpose purpose = Purpose::Inference);

    const DeviceSpec& target() const noexcept;
    Purpose purpose() const noexcept;
    ParameterPolicy policyFor(std::string_view storedName) const;

    /// Written by the caller, and kept between runs. Its shape may differ from graph to graph.
    Value input(std::string_view name, DType type, const TensorShape& shape);
    /// Loaded when a network is bound. Asking again for the same weight shares it.
    Value weight(std::string_view name, DType type, const TensorShape& shape, WeightOptions options = {});
    /// A tensor whose bytes are known now. Each network has its own copy, even if it shares its weights.
    Value constant(std::string_view name, DType type, const TensorShape& shape, std::span<const std::byte> bytes);
    /// Zero when a network is bound, then updated by nodes and kept between runs.
    Value state(std::string_view name, DType type, const TensorShape& shape);
    /// Keeps a node's result for the caller to read.
    void output(std::string_view name, const Value& value);

    /// Adds a node, and returns its outputs in the order in which they were reserved.
    std::vector<Value> add(std::string_view name, const Operator& setup);

    /// In the order in which they were declared.
    std::vector<TrainableWeight> parameters() const;
    std::vector<KeptTensor> keptTensors() const;
    /// Lets `gradients` be asked about a floating value that is no parameter. Call it before any node reads the value.
    void requireGradient(const Value& value);
    /// Gives its rule to the node that made `output`. That rule serves all of the node's outputs.
    void defineGradient(const Value& output, GradientRule rule);
    /// Says that no gradient flows back through a node's output, such as a comparison's. Call it before any node reads
    /// the output.
    void defineNoGradient(const Value& output);

private:
    friend class BackwardPass;
    friend class Value;
    friend class Plan;
    friend class detail::GraphRollback;
    explicit Graph(std::shared_ptr<GraphData> data) noexcept;

    /// Refuses a value of another graph.
    int indexOf(const Value& value) const;

    std::shared_ptr<GraphData> data_;
};

}  // namespace keel
