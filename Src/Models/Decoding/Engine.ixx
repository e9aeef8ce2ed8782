/// Runs a decoder's passes. What goes into them is the scheduler's business.
///
/// Whatever the layers read goes through the relay, and so to every rank. Only the first draws tokens, so what that
/// needs goes straight to its network.
module;

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module Keel.Models:Engine;

import Keel.Graph;
import :Cache;
import :DecoderPlan;
import :Generator;
import :ModelConfig;
import :PageTable;
import :Relay;
import :ShapeBuckets;
import :Span;
import :StateTable;
import :Steerer;

namespace keel {

class Engine {
public:
    Engine(IExecutionContext& context, const ModelConfig& model, DecoderPlan plan, const WeightsView& weights,
           const NetworkOptions& options);
    Engine(const Engine&) = delete;
    Engine& operator=(const Engine&) = delete;
    ~Engine() = default;

    const DecoderPlan& plan() const noexcept { return plan_; }
    const Network& network() const noexcept { return network_; }
    std::int64_t passesInFlight() const noexcept { return enqueued_ - collected_; }
    /// Whether another pass is worth enqueuing before the oldest is collected.
    bool wantsPass() const noexcept;

    /// Waits for nothing, and keeps no reference to the spans.
    void enqueue(std::span<const Span> spans);
    /// Whether the latest pass has steered spans. It is then not whole, and none may follow it, until steer().
    bool awaitsSteering() const noexcept { return !unsteeredPositions_.empty(); }
    void steer(Steerer& steerer);
    /// Waits for the oldest pass. Its draws last until the next is enqueued.
    Draws collect();
    /// Forgets the passes in flight.
    void abandon() noexcept;

    /// Waits, and returns the log-probability of each row's target. It may come between passes in flight.
    std::vector<float> score(const Span& span, std::span<const std::int32_t> targets);
    /// Times the nodes of the last pass, which must have been collected.
    std::vector<NodeProfile> profileLastPass();
    void warmUp();

private:
    using Ids = std::vector<std::int32_t>;

    void enqueueStep(std::span<const Span> spans);
    void enqueueMixed(std::span<const Span> spans, std::int64_t rows, std::int64_t draws);
    void run(std::size_t graph);
    void deliver(std::int64_t draws);

    void writeRows(std::span<const Span> spans, const ShapeBucket& bucket);
    void writePositions(const std::string& layout, std::span<const Span> spans, std::int64_t rows);
    void writeOffsets(const std::string& layout, std::span<const Span> spans, std::size_t graph);
    void writePicksLayout(std::span<const Span> spans, std::size_t graph);
    /// Says where each span's pages and states are.
    void writeTables(std::span<const Span> spans, std::size_t graph);
    void writeDraws(std::span<const Span> spans, const ShapeBucket& blocks, const ShapeBucket& head);
    /// Returns whether any draw has a repetition penalty.
    bool writeSampling(std::span<const Span> spans, const ShapeBucket& bucket);
    void writeSeen(std::span<const Span> spans, std::size_t graph);
    /// Tokens that the host has not seen are copied on the device, from the draws of the pass before.
    void writeTokens(std::string_view input, const Ids& tokens, std::size_t graph);
    std::span<std::int32_t> drawnBy(std::int64_t pass) const;
    std::span<TokenLogProb> logProbsOf(std::int64_t pass) const;
    Place drawnAt(std::int64_t draw) const;

    DecoderPlan plan_;
    Buffer drawn_;  // Ahead of the network, whose destructor waits for the passes that write here.
    std::array<std::unique_ptr<Fence>, mostPassesInFlight> delivered_;
    Network network_;
    Relay relay_{network_};
    std::vector<PageTable> pageTables_;
    StateTable stateTable_;
    std::size_t selfFedRows_ = 0;  ///< That the last pass has readied for a step.
    Ids unsteeredPositions_;       ///< Of the draws of the latest pass, while it awaits steering.
    std::vector<std::size_t> lastGraphs_;
    std::int64_t enqueued_ = 0;
    std::int64_t collected_ = 0;
};

}  // namespace keel
