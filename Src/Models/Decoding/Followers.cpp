module;

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Common/StartThread.h"
#include "Formats/Quantized/Scheme.h"
#include "Models/Decoding/Packing.h"

module Keel.Models;

import Keel.Formats;
import Keel.Graph;
import Keel.Ranks;
import :Adapter;
import :Cache;
import :Checkpoint;
import :DecoderPlan;
import :Followers;
import :Relay;

namespace keel {
namespace {

// Enough of a checkpoint to tell a fine-tune from its base, and little enough to read in a moment over a network.
constexpr std::size_t sampledTensors = 256;
constexpr std::size_t sampledBytes = 32;

/// Those that a plan depends on. Since they are resolved, no rank has a default of its own.
void announceOptions(Communicator& first, const GeneratorOptions& options) {
    Communicator::Message message;
    pack(message, options.type.value(), options.context.value(), options.sequences, options.cacheTokens.value(),
         options.chunk.value(), options.replay, options.quantization, options.cacheQuantization,
         options.speculativeTokens.value(), options.snapshots.value_or(0));
    first.announce(message);
}

GeneratorOptions awaitOptions(IExecutionContext& context) {
    require(!context.getSpec().rank.isFirst(),
            "only the other ranks of a group can follow: the first one makes the generator");
    const Communicator::Message bytes = communicatorOf(context).awaitAnnouncement();
    Unpacker message{bytes};
    return {.type = message.take<DType>(),
            .context = message.take<std::int64_t>(),
            .sequences = message.take<int>(),
            .cacheTokens = message.take<std::int64_t>(),
            .chunk = message.take<std::int64_t>(),
            .replay = message.take<bool>(),
            .quantization = message.take<Quantization>(),
            .cacheQuantization = message.take<Quantization>(),
            .speculativeTokens = message.take<int>(),
            .snapshots = message.take<int>()};
}

/// Nothing, if its type is one that Keel cannot load.
std::string startOf(const WeightSource& weights, const std::string& name) {
    StoredTensor tensor;
    try {
        tensor = weights.describe(name);
    } catch (const std::runtime_error&) {
        return {};
    }
    std::string start(std::min(sampledBytes, tensor.shape.elements() * sizeOf(tensor.type)), '\0');
    weights.read(name, 0, std::as_writable_bytes(std::span{start}));
    return start;
}

std::string sampleOf(const WeightSource& weights) {
    std::vector<std::string> names = weights.names();
    std::ranges::sort(names);
    std::string text = formatted("{} tensors\n", names.size());
    for (std::size_t i = 0; i < names.size(); i += 1 + names.size() / sampledTensors)
        text +=
            formatted("{} with the checksum {:x}\n", names[i], std::hash<std::string>{}(startOf(weights, names[i])));
    return text;
}

std::string describe(const ModelConfig& model, const WeightsView& weights) {
    const LoadRules& rules = LoadRules::of(model);
    return formatted("Keel " KEEL_VERSION "\n{}\n{}{}", rules.settings,
                     weights.source() != nullptr ? sampleOf(*weights.source()) : "random weights\n",
                     rules.adapter ? "an adapter of " + sampleOf(rules.adapter->tensors) : "no adapter");
}

/// What the first rank's messages take for granted. The ranks' bytes may differ.
std::string describe(const DecoderPlan& plan) {
    std::string text = formatted("{} graphs\n{} draws in a pass\n{} recurrent states\n", plan.plan.graphCount(),
                                 plan.limits.draws, plan.states.slots);
    for (const CacheGroup& group : plan.cache)
        text += formatted("{} pages, of which a sequence keeps {}\n", group.pages, group.pagesKept);
    return text;
}

void requireSplittable(const WeightsView& weights) {
    require(weights.source() != nullptr || weights.isRandom(),
            "each rank loads its own share of the weights, so a generator on several cannot take those already loaded");
}

void agreeOnModel(Communicator& communicator, const ModelConfig& model, const WeightsView& weights) {
    communicator.agree("the model", abortIfThrows(communicator, [&] {
                           requireSplittable(weights);
                           return describe(model, weights);
                       }));
}

/// It also keeps the first rank from starting until all have loaded.
std::vector<RankMemory> exchangeMemory(IExecutionContext& context, const Footprint& footprint) {
    Communicator::Message own;
    pack(own, context.getDeviceId().type, context.getDeviceId().index, footprint.total(),
         context.getMemoryUse().deviceBytes, measuredNcclBytes(context));
    std::vector<RankMemory> ranks;
    for (const Communicator::Message& bytes : communicatorOf(context).exchange(own)) {
        Unpacker message{bytes};
        ranks.push_back({{message.take<DeviceType>(), message.take<int>()},
                         message.take<std::size_t>(),
                         message.take<std::size_t>(),
                         message.take<std::size_t>()});
    }
    return ranks;
}

/// Ranks that disagree all throw alike, and their group stays whole. Any other failure ends it.
void runShare(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
              const GeneratorOptions& options, const NetworkOptions& own) {
    Communicator& communicator = communicatorOf(context);
    agreeOnModel(communicator, model, weights);
    const DecoderPlan plan =
        abortIfThrows(communicator, [&] { return DecoderPlan::make(context.getSpec(), model, options); });
    communicator.agree("the plan", describe(plan));
    abortIfThrows(communicator, [&] {
        const auto claim = detail::internalsOf(context).use.claim();
        Network network =
            bindCheckpoint(context, model, model.spec().decoder.value().names, plan.plan, weights,
                           {options.replay && own.replay, whileGroupIsWhole(communicator, own.onProgress), own.memory});
        exchangeMemory(context, plan.footprint);
        repeatRelayed(network);
    });
}

}  // namespace

Followers::Lead::Lead(Communicator& group) : communicator(group) {
    if (communicator.isLed.exchange(true))
        throw std::logic_error("a group runs one generator at a time: destroy the other, or make another group");
}

Followers::Followers(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                     const GeneratorOptions& options, const DecoderPlan& plan)
    : context_(context), lead_(communicatorOf(context)) {
    const std::span owned = communicator().ownedRanks();
    requireSplittable(weights);
    require(owned.empty() || weights.isRandom() || weights.source()->allowsParallelReads(),
            "the ranks of one process load together, so they need weights that allow parallel reads");
    abortIfThrows(communicator(), [&] {
        for (const auto& rank : owned) {
            startThread(threads_, [&other = *rank, model, weights] {
                try {
                    Generator::follow(other, model, weights);
                } catch (...) {
                    // The first rank throws too, with the cause.
                }
            });
        }
        announceOptions(communicator(), options);
    });
    agreeOnModel(communicator(), model, weights);
    communicator().agree("the plan", describe(plan));
}

Followers::~Followers() {
    try {
        dismissRanks(communicator());
    } catch (...) {
        abortOnException(communicator());
    }
}

std::vector<RankMemory> Followers::awaitLoads(const Footprint& footprint) {
    return exchangeMemory(context_, footprint);
}

LoadProgress whileGroupIsWhole(const Communicator& communicator, LoadProgress onProgress) {
    return [&communicator, onProgress = std::move(onProgress)](std::size_t done, std::size_t total) {
        communicator.requireWholeGroup();
        if (onProgress) onProgress(done, total);
    };
}

void Generator::follow(IExecutionContext& context, const ModelFiles& files, const NetworkOptions& own,
                       const std::vector<ModelFamily>& families) {
    // Nothing is read before this, so that only the first rank reports a fault that all would find.
    const GeneratorOptions options = awaitOptions(context);
    Communicator& communicator = communicatorOf(context);
    const ModelConfig model = abortIfThrows(communicator, [&] { return ModelConfig::read(files, families); });
    runShare(context, model, abortIfThrows(communicator, [&] { return SafeTensors{files.base()}; }), options, own);
}

void Generator::follow(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                       const NetworkOptions& own) {
    runShare(context, model, weights, awaitOptions(context), own);
}

}  // namespace keel
