// What a generator can say with no device: its defaults, its memory, and the sizes that fit.
module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "Common/Require.h"
#include "Compute/Arithmetic.h"

module Keel.Models;

import Keel.Operations;
import :DecoderPlan;
import :GeneratorPlan;
import :ModelDrafter;

namespace keel {
namespace {

constexpr std::int64_t usualContext = 4096;
constexpr int mostSequences = 4096;
constexpr int usualDraftTokens = 7;
constexpr int mostSpeculativeTokens = 15;
constexpr int mostRanksTried = 64;
constexpr int mostSnapshots = 16384;
/// Beyond one for each sequence. They are enough for a system prompt, a long text and a few turns of a chat.
constexpr int usualSnapshots = 8;
constexpr std::int64_t mostCacheTokens = std::int64_t{std::numeric_limits<std::int32_t>::max()} * cachePageTokens;

/// Vocabularies are padded to different sizes, but a tokenizer of another size is another tokenizer.
void requireSuitableDraft(const ModelConfig& model, const ModelConfig& draft) {
    require(draft.isDecoder(), "expected a draft model that generates text, found a {} model, which is an encoder",
            draft.modelType);
    require(std::abs(draft.vocabulary - model.vocabulary) <= model.vocabulary / 100,
            "a draft model needs the model's tokenizer, but their vocabularies have {} and {} tokens", draft.vocabulary,
            model.vocabulary);
}

/// Whether `fits(footprint, target)` for each rank of the target's group. Their shares may differ.
template <class Fits>
bool fitsEveryRank(DeviceSpec target, const ModelConfig& model, const GeneratorOptions& options, const Fits& fits) {
    for (target.rank.index = 0; target.rank.index < target.rank.count; ++target.rank.index) {
        if (!fits(Generator::footprint(target, model, options), target)) return false;
    }
    return true;
}

}  // namespace

GeneratorPlan::GeneratorPlan(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& given)
    : options(Generator::resolve(target, model, given)), own(DecoderPlan::make(target, model, options)) {
    if (options.draft && target.rank.isFirst()) draft.emplace(DraftPlan::make(target, options));
}

GeneratorOptions Generator::resolve(const DeviceSpec& target, const ModelConfig& model, GeneratorOptions options) {
    require(model.isDecoder(), "expected a model that generates text, found a {} model, which is an encoder",
            model.modelType);
    const std::int64_t context = options.context.value_or(std::min(model.contextLimit, usualContext));
    const std::int64_t chunk = options.chunk.value_or(target.type == DeviceType::Cpu ? 256 : 2048);
    require(context > 0 && context <= model.contextLimit,
            "expected a context from 1 to the model's limit of {}, found {}", model.contextLimit, context);
    require(options.sequences > 0 && options.sequences <= mostSequences, "expected 1 to {} sequences, found {}",
            mostSequences, options.sequences);
    require(chunk > 0, "expected a chunk of one token or more, found {}", chunk);
    const std::int64_t cache = options.cacheTokens.value_or(options.sequences * roundUp(context, cachePageTokens));
    require(cache > 0 && cache <= mostCacheTokens, "expected a cache of 1 to {} tokens, found {}", mostCacheTokens,
            cache);
    const int guesses = options.speculativeTokens.value_or(options.draft ? usualDraftTokens : 0);
    require(guesses >= (options.draft ? 1 : 0) && guesses <= mostSpeculativeTokens,
            "expected {} to {} speculative tokens, found {}", options.draft ? "a draft model to guess 1" : "0",
            mostSpeculativeTokens, guesses);
    if (!options.snapshots && model.spec().decoder.value().isRecurrent)
        options.snapshots = options.sequences + usualSnapshots;
    const int snapshots = options.snapshots.value_or(0);
    require(snapshots >= 0 && snapshots <= mostSnapshots, "expected 0 to {} snapshots, found {}", mostSnapshots,
            snapshots);
    if (options.draft) requireSuitableDraft(model, options.draft->config());
    require(options.cacheQuantization == Quantization::None || options.cacheQuantization == Quantization::Fp8,
            "a KV cache can be quantized only to FP8, not to {}", toString(options.cacheQuantization));
    options.quantization = detail::resolveQuantization(model, options.type, options.quantization);
    const bool hasQuantizedWeights = options.quantization != Quantization::None;
    options.type = detail::resolveType(model, options.type,
                                       hasQuantizedWeights ? options.quantization : options.cacheQuantization);
    options.speculativeTokens = guesses;
    options.context = context;
    options.cacheTokens = roundUp(cache, cachePageTokens);
    options.chunk = std::min(chunk, context * options.sequences);
    return options;
}

Footprint Generator::footprint(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& options) {
    return GeneratorPlan{target, model, options}.footprint();
}

std::optional<std::int64_t> Generator::longestContext(const DeviceSpec& target, const ModelConfig& model,
                                                      std::size_t budgetBytes, GeneratorOptions options) {
    resolve(target, model, {});  // An encoder has no context to search for.
    const auto isInBudget = [&](const Footprint& bytes, const DeviceSpec&) { return bytes.peak() <= budgetBytes; };
    std::int64_t fits = 0;
    for (std::int64_t fails = model.contextLimit + 1; fails - fits > 1;) {
        const std::int64_t middle = (fits + fails) / 2;
        options.context = middle;
        (fitsEveryRank(target, model, options, isInBudget) ? fits : fails) = middle;
    }
    return fits > 0 ? std::optional{fits} : std::nullopt;
}

std::optional<int> Generator::fewestRanks(const DeviceSpec& card, const ModelConfig& model,
                                          const GeneratorOptions& options) {
    DeviceSpec target = card;
    for (target.rank = {}; target.rank.count <= mostRanksTried; ++target.rank.count) {
        if (fitsEveryRank(target, model, options, std::mem_fn(&Footprint::fits))) return target.rank.count;
    }
    return std::nullopt;
}

}  // namespace keel
