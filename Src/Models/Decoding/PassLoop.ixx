module;

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

module Keel.Models:PassLoop;

import Keel.Graph;
import :Cache;
import :DecoderPlan;
import :Engine;
import :Generator;
import :ModelConfig;
import :Scheduler;
import :Span;
import :Speculator;
import :Steerer;

namespace keel {

/// A decoder at work: it keeps an engine fed with a scheduler's passes. Members that the generator has too keep its
/// contracts.
class PassLoop {
public:
    /// The options must be resolved, and be those of the plan. The speculator may be null.
    PassLoop(IExecutionContext& context, const ModelConfig& model, DecoderPlan plan, const WeightsView& weights,
             const GeneratorOptions& options, Speculator* speculator);
    PassLoop(const PassLoop&) = delete;
    PassLoop& operator=(const PassLoop&) = delete;
    ~PassLoop() = default;

    const Engine& engine() const noexcept { return engine_; }
    Scheduler& scheduler() noexcept { return scheduler_; }

    /// Completes one pass, with the next already enqueued if the device runs ahead of the host.
    void advance(bool startsRequests = true);
    Progress step();

    std::vector<float> score(std::span<const std::int32_t> ids);
    GeneratorProfile profile(std::span<const std::int32_t> prompt);
    void warmUp();

private:
    void steerIfDue();
    void completeOldestPass();
    /// Does this to passes in flight, and starts afresh if it throws.
    template <class Work>
    void restartOnFailure(const Work& work);
    /// Waits for room in the cache, and calls `work` with each span of the text in turn.
    template <class Work>
    void forEachChunk(std::string_view what, std::span<const std::int32_t> text, std::int64_t mostRows,
                      const Work& work);

    Engine engine_;
    Cache cache_;
    Scheduler scheduler_;
    Steerer steerer_;
};

}  // namespace keel
