/// A decoder's graphs, and the passes that run them. The scheduling is the generator's.
module;

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

module Keel.Models:Engine;

import Keel.Graph;
import :Cache;
import :Generator;
import :ModelConfig;
import :ShapeBuckets;

namespace keel {

/// A model planned at every size that will run.
struct DecoderPlan {
    /// The options must be resolved.
    static DecoderPlan make(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& options);

    Plan plan;
    Footprint footprint;  ///< The plan's, and the engine's pinned buffer for sampled tokens.
    std::int64_t context = 0;
    int sequences = 0;
    CacheSizes cache;
    ShapeBuckets prefill;
    ShapeBuckets step;
    ShapeBucket score;
};

/// A sequence's row in a decode step.
struct BatchSlot {
    const Pages* pages = nullptr;
    std::span<const std::int32_t> text;  ///< The tokens in the cache.
    std::int32_t token = 0;              ///< Sampled, and not yet in the cache.
    Sampling sampling;
};

class Engine {
public:
    static constexpr int maxStepsInFlight = 2;

    Engine(IExecutionContext& context, const ModelConfig& model, DecoderPlan plan, const WeightsView& weights,
           const NetworkOptions& options);

    const DecoderPlan& plan() const noexcept { return plan_; }
    Cache& cache() noexcept { return cache_; }
    Network& network() noexcept { return network_; }
    /// How many steps are worth enqueuing before the first is collected.
    int usefulStepsInFlight() const noexcept;
    std::int64_t stepsInFlight() const noexcept { return enqueued_ - collected_; }

    /// Adds the prompt from `first` on to the cache, and returns the token sampled after it.
    std::int32_t prefill(Pages& pages, std::span<const std::int32_t> prompt, std::int64_t first,
                         const Sampling& sampling);
    std::vector<float> score(Pages& pages, std::span<const std::int32_t> ids);
    /// Begins steps of its own.
    GeneratorProfile profile(Pages& pages, std::span<const std::int32_t> prompt);

    /// Sets where the slots stand, and forgets the steps in flight. From there, steps feed their own tokens back on the
    /// device, and prefills and scores may come between them.
    void beginSteps(std::span<const BatchSlot> slots);
    void enqueueStep();
    /// Waits for the oldest step, and returns a token for each slot. They last until the next step is enqueued.
    std::span<const std::int32_t> collectStep();

private:
    void writeChunk(const ShapeBucket& bucket, Pages& pages, std::span<const std::int32_t> tokens, std::int64_t first);
    /// Tells the repetition penalty which tokens each row of an input has seen.
    void writeSeen(std::string_view input, std::size_t graph, std::span<const BatchSlot> slots);
    std::span<std::int32_t> sampledBy(std::int64_t step) const;

    DecoderPlan plan_;
    Buffer sampled_;  // Ahead of the network, whose destructor waits for the steps that write here.
    std::array<std::unique_ptr<Fence>, maxStepsInFlight> delivered_;
    Network network_;
    Cache cache_;            // After the network, which refuses a cache that is too large before its pages are listed.
    ShapeBucket lastChunk_;  ///< Its graph, and the rows that were not padding.
    ShapeBucket stepBucket_;
    std::int64_t enqueued_ = 0;
    std::int64_t collected_ = 0;
};

}  // namespace keel
