/// What graphs and plans hold. Only this module's implementation sees it.
module;

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "Compute/QuantizedMatrix.h"

module Keel.Graph:Internals;

import Keel.Compute;
import :Graph;
import :Footprint;
import :Network;
import :Parameters;
import :Plan;
import :Weights;

namespace keel {

/// What the kernels' widest loads need.
inline constexpr std::size_t tensorAlignment = 16;

enum class Role : std::uint8_t { Input, Output, Weight, Constant, State, Activation, Scratch };

struct TensorInfo {
    std::string name;  ///< For an activation or scratch, its node's.
    Role role = Role::Activation;
    DType type = DType::F32;
    TensorShape shape;
    WeightOptions stored;
    std::vector<std::byte> constant;

    bool isQuantized() const noexcept { return stored.quantization != Quantization::None; }
    QuantizedMatrix quantized() const noexcept { return {stored.quantization, shape[0], shape[1]}; }
    /// A quantized weight is seen as its bytes.
    TensorView viewAt(void* data) const {
        return isQuantized() ? TensorView{data, DType::U8, {quantized().bytes()}} : TensorView{data, type, shape};
    }
    std::size_t bytes() const { return viewAt(nullptr).bytes(); }
    bool isNamed() const noexcept { return role != Role::Activation && role != Role::Scratch; }
    bool operator==(const TensorInfo&) const = default;
};

/// "weight bf16 [2, 3]".
std::string describe(const TensorInfo& tensor);
[[noreturn]] void refuseSecondMeaning(const TensorInfo& first, const TensorInfo& second);

struct Node {
    std::string name;
    std::vector<int> used;  ///< Every tensor that it reaches.
    std::vector<int> updated;
    std::vector<int> outputs;
    std::vector<Overlay> overlays;  ///< Those that it allows.
    Launch launch;
    std::size_t trafficBytes = 0;
    GradientRule gradient;
};

struct GraphData {
    DeviceSpec target;
    PolicyByName policy;
    Purpose purpose = Purpose::Inference;
    std::vector<TensorInfo> tensors;
    std::vector<Node> nodes;
    std::map<std::string, int, std::less<>> named;
    std::set<int> differentiable;  ///< The tensors that need a gradient.

    // These are empty outside a backward pass.

    std::string rulePrefix;  ///< Of the names of the nodes that a rule adds.
    /// The activations that are to be computed again before their next use, each with the node that does so.
    std::map<int, std::size_t> forgotten;

    /// Adds a named tensor, or finds its twin.
    int declare(TensorInfo tensor);
    /// The node comes after any that compute its forgotten operands again.
    void append(Node node);
    bool updatesWeights() const;
};

/// Forgets the activations that only this block reads. Refuses a block that has no node.
void forgetBlock(GraphData& graph, const std::string& prefix, int loss);

/// A network makes one allocation for each, except that scratch is its context's.
enum class Block : std::uint8_t { Weights, State, Activations, Scratch };
using BlockAddresses = std::array<std::byte*, 4>;

struct Location {
    Block block = Block::Activations;
    std::size_t offset = 0;

    /// Null in a block that the network lacks.
    std::byte* in(const BlockAddresses& blocks) const noexcept {
        std::byte* const start = blocks[static_cast<std::size_t>(block)];
        return start != nullptr ? start + offset : nullptr;
    }
};

struct PlacedTensor {
    TensorInfo info;
    Location location;
};

struct PlacedGraph {
    GraphData data;
    std::vector<Location> locations;  ///< One for each tensor.
    std::vector<Overlay> views;       ///< The activations that lie in other tensors. No whole is itself a view.
};

/// Takes up those of the nodes' overlays that are safe and worth it, and takes their copies out of the nodes' traffic.
std::vector<Overlay> chooseViews(GraphData& graph);

struct PlanData {
    Placement placement = Placement::Packed;
    Footprint footprint;
    std::vector<PlacedTensor> named;  ///< Each at its largest, in order of first use.
    std::vector<PlacedGraph> graphs;
    std::map<std::string, std::size_t, std::less<>> namedIndex;
};

/// What keeps a plan for one of these devices from running on the other, such as "108 and 132 multiprocessors". Empty
/// if nothing does.
std::string differenceBetween(const DeviceSpec& first, const DeviceSpec& second);

/// A plan's weights on a device, which outlive the network that loaded them if another shares them.
struct LoadedWeights {
    DeviceId device;
    std::shared_ptr<const PlanData> plan;
    Buffer allocation;  ///< Empty if they are in the caller's memory.
    std::byte* start = nullptr;

    /// Throws std::invalid_argument unless they have this very weight.
    std::byte* addressOf(const TensorInfo& weight) const;
};

// Loading.

/// The staging that loading this weight needs, whatever type it is stored in.
std::size_t loadStagingFor(const TensorInfo& weight);
/// Throws if a weight cannot be made from the source. It reads no tensor data.
void checkWeights(const PlanData& plan, const WeightsView& weights);
void loadWeights(IExecutionContext& context, const PlanData& plan, const BlockAddresses& blocks,
                 const WeightsView& weights, const LoadProgress& onProgress);

/// Those of the weights that the plan uses.
std::unique_ptr<WeightSource> readBackWeights(IExecutionContext& context, std::shared_ptr<const PlanData> plan,
                                              std::shared_ptr<const LoadedWeights> weights);

// Guarded placement.

inline constexpr std::size_t guardBytes = 256;
/// NaN in every floating type, and -1 in the integers.
inline constexpr std::uint8_t poison = 0xff;

void poisonBlocks(IExecutionContext& context, const Footprint& footprint, const BlockAddresses& blocks);
void poisonTemporaries(IExecutionContext& context, const PlacedGraph& graph, const BlockAddresses& blocks);
void checkGuards(IExecutionContext& context, const PlanData& plan, const PlacedGraph& graph,
                 const BlockAddresses& blocks);

}  // namespace keel
