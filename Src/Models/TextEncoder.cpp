module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Formats/TextSettings.h"
#include "Kernels/Pool/Pool.h"

module Keel.Models;

import :PlacedText;
import :TextPlan;
import :TextRunner;

namespace keel {
namespace {

using Vector = std::vector<float>;

constexpr std::int64_t largestPass = 1 << 24;

Vector finiteCopy(std::span<const float> row) {
    requireFinite("embeddings", row);
    return {row.begin(), row.end()};
}

void scaleToUnitLength(Vector& vector) {
    const double squares = std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0);
    for (const float scale = kernels::unitScale(static_cast<float>(squares)); float& number : vector) number *= scale;
}

/// From a result for each token, a list for each text.
template <class Result>
std::vector<std::vector<Result>> byText(std::vector<Result> results, std::span<const Encoding> texts) {
    std::vector<std::vector<Result>> lists;
    auto next = std::make_move_iterator(results.begin());
    for (const Encoding& text : texts) next += std::ssize(lists.emplace_back(next, next + std::ssize(text.ids)));
    return lists;
}

std::vector<Encoding> encodingsOf(std::span<const PlacedText> texts) {
    std::vector<Encoding> encodings(texts.size());
    for (std::size_t i = 0; i < texts.size(); ++i)
        std::ranges::transform(texts[i].tokens(), std::back_inserter(encodings[i].ids), &PlacedToken::id);
    return encodings;
}

void requireNoVectorOptions(const TextOptions& options) {
    require(!options.dimensions && !options.unitLength, "only the vector of a whole text can be cut or normalized");
}

}  // namespace

struct TextEncoder::State {
    const TextEncoderSpec& spec() const { return runner.spec(); }

    /// What `encodeOne(tokenizer, prompt, text, how)` makes of each text.
    template <class Text, class EncodeOne>
    auto encodeEach(std::span<const Text> texts, const TextOptions& options, const EncodeOne& encodeOne) const {
        if (!tokenizer) throw std::logic_error("an encoder that was not loaded from a folder takes only encodings");
        require(!options.truncate || !settings.truncatesStart,
                "tokenizer_config.json has the truncation_side \"left\", which Keel does not support");
        const std::string prompt = options.promptFor(spec().sentence);
        EncodeOptions how{.lowercase = spec().sentence.lowercase};
        if (options.truncate) how.truncateTo = runner.plan().context;
        std::vector<decltype(encodeOne(*tokenizer, prompt, texts.front(), how))> encoded;
        encoded.reserve(texts.size());
        try {
            for (const Text& text : texts) encoded.push_back(encodeOne(*tokenizer, prompt, text, how));
        } catch (const std::invalid_argument& error) {
            throw TextError(encoded.size(), formatted("cannot be encoded: {}", error.what()));
        }
        return encoded;
    }
    std::vector<Encoding> encode(std::span<const std::string> texts, const TextOptions& options) const {
        return encodeEach(texts, options, [](const Tokenizer& with, const auto& prompt, const auto& text, auto how) {
            return Encoding{with.encode(prompt + text, how)};
        });
    }
    std::vector<Encoding> encode(std::span<const TextPair> pairs, const TextOptions& options) const {
        return encodeEach(pairs, options, [&](const Tokenizer& with, const auto& prompt, const auto& pair, auto how) {
            Encoding encoding = with.encodePair(prompt + pair.first, pair.second, how);
            if (!settings.sendsSegments) encoding.segments.clear();
            return encoding;
        });
    }
    std::vector<PlacedText> place(std::span<const std::string> texts, const TextOptions& options) const {
        return encodeEach(texts, options, [](const Tokenizer& with, const auto& prompt, const auto& text, auto how) {
            return PlacedText{text, with.encodeWithOffsets(prompt + text, how), prompt.size()};
        });
    }

    /// As sentence-transformers counts them: those of the prompt by itself, less a special one at the end.
    std::int32_t promptTokens(const TextOptions& options) const {
        if (spec().sentence.poolsPrompt || options.promptFor(spec().sentence).empty()) return 0;
        const std::vector<std::int32_t> ids = encode(std::vector<std::string>(1), options).front().ids;
        return static_cast<std::int32_t>(ids.size()) -
               (!ids.empty() && tokenizer.value().isSpecial(ids.back()) ? 1 : 0);
    }

    std::vector<Vector> embed(std::span<const Encoding> texts, const TextOptions& options, std::int32_t promptTokens) {
        const std::int64_t width = runner.widthOf("embeddings");
        const std::int64_t kept =
            options.dimensions.value_or(std::min(spec().sentence.dimensions.value_or(width), width));
        require(kept >= 1 && kept <= width, "expected 1 to {} dimensions, found {}", width, kept);
        std::vector<Vector> vectors;
        runner.run(texts, {.name = "embeddings", .promptTokens = promptTokens}, [&](std::span<const float> row) {
            vectors.push_back(finiteCopy(row.first(kept)));
            if (options.unitLength) scaleToUnitLength(vectors.back());
        });
        return vectors;
    }

    std::vector<std::vector<TokenVector>> embedTokens(std::span<const PlacedText> texts) {
        std::vector<TokenVector> tokens;
        for (const PlacedText& text : texts) {
            for (std::size_t i = 0; i < text.tokens().size(); ++i)
                tokens.push_back({text.tokens()[i].id, text.placeOf(i)});
        }
        const std::vector<Encoding> encodings = encodingsOf(texts);
        auto next = tokens.begin();
        runner.run(encodings, {.name = "hidden", .isOfTokens = true},
                   [&](std::span<const float> row) { next++->vector = finiteCopy(row); });
        return byText(std::move(tokens), encodings);
    }

    std::vector<Classification> classify(std::span<const Encoding> texts, bool eachToken) {
        const ClassLabels& labels = spec().labels;
        require(!labels.names.empty(), "this {} model has no classifier: its architecture does not end in {}",
                runner.model().modelType, eachToken ? "ForTokenClassification" : "ForSequenceClassification");
        require(labels.areOfTokens == eachToken, "this {} model {}", runner.model().modelType,
                eachToken ? "classifies whole texts, and so finds no entities"
                          : "classifies each token, and so finds entities and does not classify whole texts");
        std::vector<Classification> answers;
        runner.run(texts, {.name = "logits", .isOfTokens = eachToken},
                   [&](std::span<const float> row) { answers.push_back(Classification::fromLogits(labels, row)); });
        return answers;
    }

    std::vector<Classification> classifyWhole(std::span<const Encoding> texts) {
        if (!spec().trailingPadId) return classify(texts, false);
        std::vector<Encoding> trimmed(texts.begin(), texts.end());
        for (auto& [ids, segments] : trimmed) {
            while (ids.size() > 1 && ids.back() == spec().trailingPadId) {
                ids.pop_back();
                if (!segments.empty()) segments.pop_back();
            }
        }
        return classify(trimmed, false);
    }

    std::vector<std::vector<Entity>> findEntities(std::span<const PlacedText> texts, Aggregation aggregation) {
        const std::vector<Encoding> encodings = encodingsOf(texts);
        const EntityFinder find{spec().labels, tokenizer.value(), marksWords, aggregation};
        std::vector<std::vector<Entity>> entities;
        for (const auto& tokens : byText(classify(encodings, true), encodings))
            entities.push_back(find(texts[entities.size()], tokens));
        return entities;
    }

    /// The encoder's own pointer may be reset by another thread meanwhile, so the work is given the state.
    template <class Work>
    auto use(const Work& work) {
        const auto claim = exclusiveUse.claim();
        return work(*this);
    }

    TextRunner runner;
    std::optional<Tokenizer> tokenizer;
    formats::TextSettings settings;
    bool marksWords = false;
    detail::ExclusiveUse exclusiveUse{"this encoder"};
};

void TextEncoderOptions::setWeights(std::string_view format) {
    detail::readWeightsName(format, type, quantization);
}

std::string TextOptions::promptFor(const SentenceConfig& model) const {
    require(!prompt || !promptName, "expected a prompt or the name of one, found both");
    if (!promptName) return prompt.value_or(model.prompt);
    if (const auto found = model.prompts.find(*promptName); found != model.prompts.end()) return found->second;
    std::string known;
    for (const auto& [name, text] : model.prompts) known.append(known.empty() ? "" : ", ").append(name);
    refuse("this model has no prompt named '{}'; it has {}", *promptName, known.empty() ? "none" : known);
}

TextEncoder::TextEncoder(IExecutionContext& context, const ModelFiles& files, const TextEncoderOptions& options,
                         const std::vector<ModelFamily>& families) {
    const ModelConfig model = ModelConfig::read(files, families);
    resolve(context.getSpec(), model, options);  // First, since its errors say more about a wrong folder.
    Tokenizer tokenizer{files.tokenizer()};
    const auto settings = formats::TextSettings::read(files.tokenizer());
    const bool marksWords =
        model.spec().textEncoder.value().labels.areOfTokens && formats::marksWords(files.tokenizer());
    *this = TextEncoder{context, model, SafeTensors{files.base()}, options};
    state_->tokenizer = std::move(tokenizer);
    state_->settings = settings;
    state_->marksWords = marksWords;
}

TextEncoder::TextEncoder(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                         const TextEncoderOptions& options)
    : state_(std::make_unique<State>(TextRunner{context, model, weights, resolve(context.getSpec(), model, options)})) {
}

TextEncoder::TextEncoder(TextEncoder&&) noexcept = default;
TextEncoder& TextEncoder::operator=(TextEncoder&&) noexcept = default;
TextEncoder::~TextEncoder() = default;

Footprint TextEncoder::footprint(const DeviceSpec& target, const ModelConfig& model,
                                 const TextEncoderOptions& options) {
    return TextPlan::make(target, model, resolve(target, model, options)).plan.footprint();
}

TextEncoderOptions TextEncoder::resolve(const DeviceSpec& target, const ModelConfig& model,
                                        TextEncoderOptions options) {
    require(target.rank.isAlone(), "a text encoder runs on one device, and cannot be split over {} ranks",
            target.rank.count);
    const std::optional<TextEncoderSpec>& encoder = model.spec().textEncoder;
    require(encoder.has_value(), "expected a model that encodes text, found a {} model{}", model.modelType,
            model.isDecoder()
                ? ", which is no sequence classifier and has no modules.json to say how its tokens are pooled"
                : "");
    const std::int64_t limit = std::min(encoder->contextLimit, largestPass);
    const std::int64_t context = options.context.value_or(std::min(encoder->sentence.context.value_or(limit), limit));
    require(context > 0 && context <= limit, "expected a context from 1 to the model's limit of {}, found {}", limit,
            context);
    require(options.sequences.value_or(1) > 0, "expected one sequence or more, found {}",
            options.sequences.value_or(1));
    const std::int64_t usualChunk = target.type == DeviceType::Cpu ? 1024 : 16384;
    const std::int64_t chunk = options.chunk.value_or(options.sequences ? *options.sequences * context : usualChunk);
    require(chunk > 0 && chunk <= largestPass, "expected a chunk of 1 to {} tokens, found {}", largestPass, chunk);
    options.quantization = detail::resolveQuantization(model, options.type, options.quantization);
    options.type = detail::resolveType(model, options.type, options.quantization);
    options.context = context;
    options.chunk = std::max(chunk, context);
    return options;
}

const ModelConfig& TextEncoder::config() const noexcept {
    return state_->runner.model();
}

const Footprint& TextEncoder::footprint() const noexcept {
    return state_->runner.plan().plan.footprint();
}

Weights TextEncoder::weights() const noexcept {
    return state_->runner.network().weights();
}

void TextEncoder::warmUp() {
    state_->use([](State& state) { state.runner.network().warmUp(); });
}

std::vector<std::vector<float>> TextEncoder::embed(std::span<const std::string> texts, const TextOptions& options) {
    return state_->use([&](State& state) {
        const std::vector<Encoding> encodings = state.encode(texts, options);
        return state.embed(encodings, options, state.promptTokens(options));
    });
}

std::vector<std::vector<float>> TextEncoder::embed(std::span<const Encoding> encodings, const TextOptions& options) {
    require(!options.prompt && !options.promptName, "a prompt goes ahead of a text, and cannot be added to token ids");
    return state_->use([&](State& state) { return state.embed(encodings, options, 0); });
}

std::vector<std::vector<TokenVector>> TextEncoder::embedTokens(std::span<const std::string> texts,
                                                               const TextOptions& options) {
    requireNoVectorOptions(options);
    return state_->use([&](State& state) { return state.embedTokens(state.place(texts, options)); });
}

std::vector<Classification> TextEncoder::classify(std::span<const std::string> texts, const TextOptions& options) {
    requireNoVectorOptions(options);
    return state_->use([&](State& state) { return state.classifyWhole(state.encode(texts, options)); });
}

std::vector<Classification> TextEncoder::classify(std::span<const TextPair> pairs, const TextOptions& options) {
    requireNoVectorOptions(options);
    return state_->use([&](State& state) { return state.classifyWhole(state.encode(pairs, options)); });
}

std::vector<Classification> TextEncoder::classify(std::span<const Encoding> encodings) {
    return state_->use([&](State& state) { return state.classifyWhole(encodings); });
}

std::vector<std::vector<Entity>> TextEncoder::findEntities(std::span<const std::string> texts, Aggregation aggregation,
                                                           const TextOptions& options) {
    requireNoVectorOptions(options);
    return state_->use([&](State& state) { return state.findEntities(state.place(texts, options), aggregation); });
}

std::vector<std::vector<Classification>> TextEncoder::classifyTokens(std::span<const Encoding> encodings) {
    return state_->use([&](State& state) { return byText(state.classify(encodings, true), encodings); });
}

}  // namespace keel
