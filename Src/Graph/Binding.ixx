/// What a network holds.
module;

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

module Keel.Graph:Binding;

import Keel.Compute;
import :Internals;
import :Network;
import :Plan;

namespace keel {

struct BoundGraph {
    const PlacedGraph* placed = nullptr;
    std::vector<void*> addresses;  ///< One for each tensor.
    std::unique_ptr<detail::Recording> recording;
    bool needsRecording = false;

    TensorView view(int tensor) const;
    void enqueueNode(IExecutionContext& context, std::size_t index) const;
    void enqueueNodes(IExecutionContext& context) const;
};

struct Binding {
    Binding(IExecutionContext& boundTo, Plan bound, bool replays);
    Binding(const Binding&) = delete;
    Binding& operator=(const Binding&) = delete;
    ~Binding();

    const PlanData& data() const noexcept;
    bool isGuarded() const noexcept;
    BoundGraph& graph(std::size_t index);
    /// Its index in the plan's named tensors. Throws std::invalid_argument if there is none.
    std::size_t findNamed(std::string_view name) const;

    /// Takes the blocks from `memory`, or allocates them if that is null. Given weights to share, it needs no such
    /// block.
    void place(std::span<std::byte> memory, const std::shared_ptr<const LoadedWeights>& shared);
    /// Points every graph at a named tensor's new address.
    void move(std::size_t named, std::byte* address);
    void zero(Role role);
    void uploadConstants();
    std::unique_ptr<WeightSource> storedWeights() const;
    void recordIfNeeded(BoundGraph& graph);

    IExecutionContext& context;
    Plan plan;
    bool replay;
    std::shared_ptr<const LoadedWeights> weights;
    Buffer state;
    Buffer activations;
    std::shared_ptr<const Buffer> scratch;
    BlockAddresses blocks{};
    std::vector<std::byte*> namedAddresses;
    std::vector<BoundGraph> graphs;

private:
    /// Returns the block of weights.
    Buffer allocateBlocks(bool withWeights);
    void divide(std::span<std::byte> memory, bool withWeights);
};

}  // namespace keel
