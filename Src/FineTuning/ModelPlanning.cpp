// How a ModelTrainer's sizes are chosen.
module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Compute/Arithmetic.h"
#include "Formats/Limits.h"

module Keel.FineTuning;

import Keel.Graph;
import Keel.Models;
import Keel.Training;
import :ModelLoss;

namespace keel {
namespace {

/// Counts of terms are exact in fp32 up to here.
constexpr std::int64_t largestStep = 1 << 24;

void requireTrainable(const ModelConfig& model, const ModelTrainerOptions& options) {
    if (model.generatesByDefault()) return require(!options.hasNewHead, "only a classifier can have a new head");
    require(model.isTextEncoder(), "expected a decoder or a text classifier, found a {} model", model.modelType);
    const ClassLabels& labels = model.spec().textEncoder.value().labels;
    require(!labels.names.empty() && !labels.areOfTokens, "this {} model has no labels for whole texts to learn",
            model.modelType);
}

void resolveWeights(const ModelConfig& model, ModelTrainerOptions& options) {
    require(options.type != DType::F16, "fp16 is too narrow for gradients; train in bf16 or fp32");
    require(options.loraRank != 0 || model.storedQuantization().empty(),
            "this model is stored quantized, by {}, and cannot be trained itself; give it a LoRA, or use its original "
            "weights",
            model.storedQuantization());
    options.quantization = detail::resolveQuantization(model, options.type, options.quantization);
    options.type = detail::resolveType(model, options.type, options.quantization);
    if (options.type == DType::F16) options.type = DType::BF16;

    require(options.dropout >= 0 && options.dropout < 1, "expected a dropout from 0 to below 1, found {}",
            options.dropout);
    require(options.loraRank >= 0 && options.loraRank <= formats::maxCount, "expected a LoRA's rank up to {}, found {}",
            formats::maxCount, options.loraRank);
    if (options.loraRank == 0) {
        require(options.quantization == Quantization::None, "{} weights cannot be trained themselves; give them a LoRA",
                toString(options.quantization));
        require(!options.loraAlpha && options.loraLayers.empty(), "a LoRA's alpha and layers need its rank");
        return;
    }
    options.loraAlpha = options.loraAlpha.value_or(2 * static_cast<float>(options.loraRank));
    require(*options.loraAlpha > 0 && *options.loraAlpha <= 1e9F, "expected a LoRA's alpha above 0, found {}",
            *options.loraAlpha);
}

void resolveSizes(const DeviceSpec& target, const ModelConfig& model, ModelTrainerOptions& options) {
    const auto inRange = [](std::string_view name, std::int64_t count, std::int64_t most) {
        require(count > 0 && count <= most, "expected {} from 1 to {}, found {}", name, most, count);
        return count;
    };
    const std::int64_t usual = inRange("a chunk", options.chunk.value_or(usualChunk(target)), largestStep);
    const std::int64_t limit = std::min(model.contextLimit, largestStep);
    const std::int64_t context = inRange("a context", options.context.value_or(std::min(usual, limit)), limit);
    const std::int64_t sequences = inRange("sequences", options.sequences.value_or(1), largestStep / context);
    const std::int64_t chunk = std::max(options.sequences && !options.chunk ? sequences * context : usual, context);
    constexpr std::int64_t shortExample = 4;
    if (options.sequences && options.chunk && !options.examples) options.examples = sequences;
    options.context = context;
    options.chunk = chunk;
    options.examples =
        inRange("examples in a pass", options.examples.value_or(std::max(ceilDiv(chunk, shortExample), sequences)),
                largestStep);
    if (options.passes == 0) options.passes = target.rank.count;
    inRange("passes in a step", options.passes, largestStep / chunk);
}

/// All but the recomputation.
ModelLoss lossFor(const DeviceSpec& target, const ModelConfig& model, ModelTrainerOptions options) {
    requireTrainable(model, options);
    resolveWeights(model, options);
    resolveSizes(target, model, options);
    options.optimizer.check();
    ModelLoss loss{target, model, options};
    const int recomputed = options.recomputedBlocks.value_or(0);
    require(recomputed >= 0 && recomputed <= std::ssize(loss.blocks()),
            "expected 0 to {} blocks to recompute, found {}", loss.blocks().size(), recomputed);
    return loss;
}

/// The fewest blocks to recompute, unless the options say how many. Nothing if the plan does not fit even so.
std::optional<int> fewestRecomputed(const DeviceSpec& target, const ModelLoss& loss,
                                    const std::function<bool(const Footprint&)>& isSmallEnough) {
    const auto fitsWith = [&](int count) {
        TrainerOptions options = loss.trainerOptions();
        options.recomputed.assign(loss.blocks().begin(), loss.blocks().begin() + count);
        return isSmallEnough(Trainer::footprint(target, loss, options).whole);
    };
    const std::optional<int> given = loss.options().recomputedBlocks;
    if (fitsWith(given.value_or(0))) return given.value_or(0);
    int enough = static_cast<int>(loss.blocks().size());
    if (given || !fitsWith(enough)) return std::nullopt;
    for (int tooFew = 0; tooFew + 1 < enough;) {
        const int middle = (tooFew + enough) / 2;
        (fitsWith(middle) ? enough : tooFew) = middle;
    }
    return enough;
}

/// An estimate, in which a token's forward pass is one.
double costOfToken(const DeviceSpec& target, const ModelLoss& loss, int recomputed) {
    const ModelTrainerOptions& options = loss.options();
    const bool trainsAll = options.loraRank == 0;
    // Whatever its size, a pass moves every weight through memory, in the time of about this many tokens.
    const double overhead = (target.type == DeviceType::Cpu ? 32 : 256) * (trainsAll ? 4 : 1);
    const double again = recomputed / std::max(static_cast<double>(loss.blocks().size()), 1.0);
    return ((trainsAll ? 3 : 2) + again) * (1 + overhead / static_cast<double>(options.chunk.value()));
}

}  // namespace

std::int64_t usualChunk(const DeviceSpec& target) noexcept {
    return target.type == DeviceType::Cpu ? 512 : 2048;
}

void ModelTrainerOptions::setWeights(std::string_view format) {
    detail::readWeightsName(format, type, quantization);
}

ModelTrainerOptions ModelTrainer::resolve(const DeviceSpec& target, const ModelConfig& model,
                                          ModelTrainerOptions options) {
    const ModelLoss loss = lossFor(target, model, std::move(options));
    ModelTrainerOptions resolved = loss.options();
    if (!resolved.recomputedBlocks) {
        resolved.recomputedBlocks = fewestRecomputed(target, loss, [&](const Footprint& bytes) {
                                        return bytes.fits(target);
                                    }).value_or(static_cast<int>(loss.blocks().size()));
    }
    return resolved;
}

TrainingFootprint ModelTrainer::footprint(const DeviceSpec& target, const ModelConfig& model,
                                          const ModelTrainerOptions& options) {
    const ModelLoss loss{target, model, resolve(target, model, options)};
    return Trainer::footprint(target, loss, loss.trainerOptions());
}

std::optional<ModelTrainerOptions> ModelTrainer::fastestWithin(const DeviceSpec& target, const ModelConfig& model,
                                                               std::size_t budget, const ModelTrainerOptions& options) {
    const bool isSized = options.chunk || options.sequences;
    // Beyond this a pass gains next to nothing, and steps become few.
    const std::int64_t ample = 16 * usualChunk(target);
    ModelTrainerOptions candidate = options;
    candidate.context = lossFor(target, model, options).options().context;

    std::optional<ModelTrainerOptions> fastest;
    double lowestCost = HUGE_VAL;
    for (int sequences = 1; sequences == 1 || (!isSized && sequences * candidate.context.value() <= ample);
         sequences *= 2) {
        if (!isSized) candidate.sequences = sequences;
        const ModelLoss loss = lossFor(target, model, candidate);
        const std::optional<int> recomputed =
            fewestRecomputed(target, loss, [&](const Footprint& bytes) { return bytes.peak() <= budget; });
        if (!recomputed) break;
        if (const double cost = costOfToken(target, loss, *recomputed); cost < lowestCost) {
            lowestCost = cost;
            fastest = loss.options();
            fastest->recomputedBlocks = recomputed;
        }
    }
    return fastest;
}

}  // namespace keel
