/// How the ranks of a group come to run one generator. From then on the first drives them through a Relay.
module;

#include <thread>
#include <vector>

module Keel.Models:Followers;

import Keel.Graph;
import Keel.Ranks;
import :DecoderPlan;
import :Generator;
import :ModelConfig;

namespace keel {

/// The first rank's hold on the others, which it dismisses at the end. Those that it owns follow on threads of their
/// own, just as those of other processes do.
class Followers {
public:
    /// Sends them the options, which must be resolved, and returns once all agree on the model and the plan. They then
    /// load, and the weights must last until awaitLoads() has returned or this is destroyed.
    Followers(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
              const GeneratorOptions& options, const DecoderPlan& plan);
    Followers(const Followers&) = delete;
    Followers& operator=(const Followers&) = delete;
    ~Followers();

    Communicator& communicator() const noexcept { return lead_.communicator; }
    /// Comes after the first rank's own load, with that footprint.
    std::vector<RankMemory> awaitLoads(const Footprint& footprint);

private:
    /// Keeps any other generator off the group.
    struct Lead {
        explicit Lead(Communicator& group);
        Lead(const Lead&) = delete;
        Lead& operator=(const Lead&) = delete;
        ~Lead() { communicator.isLed = false; }

        Communicator& communicator;
    };

    IExecutionContext& context_;
    Lead lead_;
    std::vector<std::jthread> threads_;
};

/// Stops a load once another rank has failed, rather than at its end.
LoadProgress whileGroupIsWhole(const Communicator& communicator, LoadProgress onProgress);

}  // namespace keel
