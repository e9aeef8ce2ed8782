module;

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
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
#include "Compute/Arithmetic.h"
#include "Formats/TextSettings.h"

module Keel.Models;

import :Checkpoint;
import :ShapeBuckets;
import :Support;

namespace keel {
namespace {

using Ids = std::vector<std::int32_t>;

constexpr std::int64_t smallestPass = 16;
constexpr std::int64_t largestPass = 1 << 24;

/// Room for results is set aside at this rate. Shorter texts leave part of a pass unused.
std::int64_t textsIn(std::int64_t rows) {
    constexpr std::int64_t rowsPerText = 8;
    return ceilDiv(rows, rowsPerText);
}

Graph graphOf(const DeviceSpec& target, const ModelConfig& model, const TextEncoderOptions& options,
              std::int64_t rows) {
    const TextEncoderSpec& encoder = model.spec().textEncoder.value();
    Graph graph{target, quantizeBlocks(encoder.names, options.quantization)};
    const auto input = [&](const char* name, std::int64_t count) { return graph.input(name, DType::I32, {count}); };
    const TextInputs in{options.type.value(), input("tokens", rows), input("positions", rows), input("segments", rows),
                        input("offsets", textsIn(rows) + 1)};
    const Value hidden = encoder.hidden(in);
    requireHidden(model, hidden, rows);
    graph.output("embeddings",
                 pool(hidden, in.offsets, {encoder.sentence.poolings, encoder.sentence.unitLength, true}));
    if (encoder.labels.names.empty()) return graph;

    const Value logits = encoder.classify(hidden, in);
    requireLogits(model, logits, {textsIn(rows), std::ssize(encoder.labels.names)});
    graph.output("logits", logits);
    return graph;
}

struct TextPlan {
    static TextPlan make(const DeviceSpec& target, const ModelConfig& model, const TextEncoderOptions& options) {
        std::vector<Graph> graphs;
        ShapeBuckets buckets{graphs, smallestPass, options.chunk.value(),
                             [&](std::int64_t rows) { return graphOf(target, model, options, rows); }};
        const Plan plan{graphs};
        requireBlocks(model, model.spec().textEncoder.value().names, plan);
        return {plan, std::move(buckets), options.context.value()};
    }

    Plan plan;
    ShapeBuckets buckets;
    std::int64_t context;
};

/// The first texts of a list, and the graph that they run in.
struct Pass {
    Pass(const TextPlan& plan, std::span<const Encoding> left, std::int64_t tokensLeft) {
        const std::int64_t usual = plan.buckets.nextPass(tokensLeft, cheapPaddingOn(plan.plan.target())).rows;
        bucket = plan.buckets.holding(std::max(usual, std::ssize(left.front().ids)));
        for (const Encoding& text : left) {
            if (tokens + std::ssize(text.ids) > bucket.rows || std::ssize(texts) == textsIn(bucket.rows)) break;
            tokens += std::ssize(text.ids);
            texts = left.first(texts.size() + 1);
        }
    }

    void writeTo(Network& network) const {
        Ids ids(bucket.rows, -1);
        Ids positions(bucket.rows, -1);
        Ids segments(bucket.rows, 0);
        Ids offsets(textsIn(bucket.rows) + 1, static_cast<std::int32_t>(tokens));
        std::int32_t row = 0;
        for (std::size_t text = 0; text < texts.size(); ++text) {
            offsets[text] = row;
            std::ranges::copy(texts[text].ids, ids.begin() + row);
            std::ranges::copy(texts[text].segments, segments.begin() + row);
            row += static_cast<std::int32_t>(texts[text].ids.size());
            std::iota(positions.begin() + offsets[text], positions.begin() + row, 0);
        }
        network.write("tokens", ids);
        network.write("positions", positions);
        network.write("segments", segments);
        network.write("offsets", offsets);
    }

    std::span<const Encoding> texts;
    std::int64_t tokens = 0;
    ShapeBucket bucket;
};

}  // namespace

struct TextEncoder::State {
    const TextEncoderSpec& spec() const { return model.spec().textEncoder.value(); }

    template <class Text>
    std::vector<Encoding> encode(std::span<const Text> texts, TextOptions options) const {
        if (!tokenizer) throw std::logic_error("an encoder that was not loaded from a folder takes only encodings");
        require(!options.truncate || !settings.truncatesStart,
                "tokenizer_config.json has the truncation_side \"left\", which Keel does not support");
        EncodeOptions how{.lowercase = spec().sentence.lowercase};
        if (options.truncate) how.truncateTo = plan.context;
        std::vector<Encoding> encodings;
        encodings.reserve(texts.size());
        try {
            for (const Text& text : texts) encodings.push_back(encode(*tokenizer, text, how));
        } catch (const std::invalid_argument& error) {
            throw TextError(encodings.size(), formatted("cannot be encoded: {}", error.what()));
        }
        return encodings;
    }
    Encoding encode(const Tokenizer& with, const std::string& text, const EncodeOptions& how) const {
        return {with.encode(spec().sentence.prompt + text, how)};
    }
    Encoding encode(const Tokenizer& with, const TextPair& pair, const EncodeOptions& how) const {
        Encoding encoding = with.encodePair(spec().sentence.prompt + pair.first, pair.second, how);
        if (!settings.sendsSegments) encoding.segments.clear();
        return encoding;
    }

    void check(std::size_t index, const Encoding& text) const {
        const auto requireBelow = [&](const Ids& values, std::int64_t limit, std::string_view what) {
            if (values.empty()) return;
            if (const auto [low, high] = std::ranges::minmax(values); low < 0 || high >= limit) {
                throw TextError(
                    index, formatted("has the {0} {1}, and the model has {2} {0}s", what, low < 0 ? low : high, limit));
            }
        };
        if (text.ids.empty()) throw TextError(index, "has no tokens");
        if (std::ssize(text.ids) > plan.context) {
            throw TextTooLong(index, formatted("has {} tokens, past the context of {} (the model allows up to {}), and "
                                               "truncation was not asked for",
                                               text.ids.size(), plan.context, spec().contextLimit));
        }
        if (!text.segments.empty() && text.segments.size() != text.ids.size()) {
            throw TextError(index, formatted("has {} segments for {} ids", text.segments.size(), text.ids.size()));
        }
        requireBelow(text.ids, spec().vocabulary, "id");
        if (spec().segments) requireBelow(text.segments, *spec().segments, "segment");
    }

    /// What `convert` makes of each text's row of an output.
    template <class Convert>
    auto run(std::span<const Encoding> texts, std::string_view output, const Convert& convert) {
        const auto onContext = detail::internalsOf(network.context()).use.claim();
        std::int64_t tokensLeft = 0;
        for (std::size_t index = 0; index < texts.size(); ++index) {
            check(index, texts[index]);
            tokensLeft += std::ssize(texts[index].ids);
        }
        std::vector<decltype(convert(std::span<const float>{}))> results;
        results.reserve(texts.size());
        std::vector<float> rows;
        const auto width = static_cast<std::size_t>(network.view(output).shape.width());
        const auto convertRows = [&] {
            for (std::size_t start = 0; start < rows.size(); start += width)
                results.push_back(convert(std::span{rows}.subspan(start, width)));
        };
        while (!texts.empty()) {
            const Pass pass{plan, texts, tokensLeft};
            pass.writeTo(network);
            network.run(pass.bucket.graph);
            convertRows();  // The last pass's, while a GPU works on this one.
            rows.resize(pass.texts.size() * width);
            network.context().download(std::as_writable_bytes(std::span{rows}),
                                       network.view(output, pass.bucket.graph).data);
            texts = texts.subspan(pass.texts.size());
            tokensLeft -= pass.tokens;
        }
        convertRows();
        return results;
    }

    std::vector<std::vector<float>> embed(std::span<const Encoding> texts) {
        return run(texts, "embeddings", [](std::span<const float> row) {
            requireFinite("embeddings", row);
            return std::vector(row.begin(), row.end());
        });
    }

    std::vector<Classification> classify(std::span<const Encoding> texts) {
        const ClassLabels& labels = spec().labels;
        require(!labels.names.empty(),
                "this {} model has no classifier: its architecture does not end in ForSequenceClassification",
                model.modelType);
        return run(texts, "logits",
                   [&](std::span<const float> row) { return Classification::fromLogits(labels, row); });
    }

    /// The encoder's own pointer may be reset by another thread meanwhile, so the work is given the state.
    template <class Work>
    auto use(const Work& work) {
        const auto claim = exclusiveUse.claim();
        return work(*this);
    }

    ModelConfig model;
    TextPlan plan;
    Network network;
    std::optional<Tokenizer> tokenizer;
    formats::TextSettings settings;
    detail::ExclusiveUse exclusiveUse{"this encoder"};
};

void TextEncoderOptions::setWeights(std::string_view format) {
    readWeightsName(format, type, quantization);
}

TextEncoder::TextEncoder(IExecutionContext& context, const ModelFiles& files, const TextEncoderOptions& options,
                         const std::vector<ModelFamily>& families) {
    const ModelConfig model = ModelConfig::read(files, families);
    resolve(context.getSpec(), model, options);  // First, since its errors say more about a wrong folder.
    Tokenizer tokenizer{files.tokenizer()};
    const auto settings = formats::TextSettings::read(files.tokenizer());
    *this = TextEncoder{context, model, SafeTensors{files.base()}, options};
    state_->tokenizer = std::move(tokenizer);
    state_->settings = settings;
}

TextEncoder::TextEncoder(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                         const TextEncoderOptions& options) {
    TextPlan plan = TextPlan::make(context.getSpec(), model, resolve(context.getSpec(), model, options));
    Network network = bindCheckpoint(context, model, model.spec().textEncoder.value().names, plan.plan, weights,
                                     {options.replay, options.onProgress, options.memory});
    state_ = std::make_unique<State>(model, std::move(plan), std::move(network));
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
    const std::optional<TextEncoderSpec>& encoder = model.spec().textEncoder;
    require(encoder.has_value(), "expected a model that encodes text, found a {} model", model.modelType);
    const std::int64_t limit = std::min(encoder->contextLimit, largestPass);
    const std::int64_t context = options.context.value_or(std::min(encoder->sentence.context.value_or(limit), limit));
    require(context > 0 && context <= limit, "expected a context from 1 to the model's limit of {}, found {}", limit,
            context);
    require(options.sequences.value_or(1) > 0, "expected one sequence or more, found {}",
            options.sequences.value_or(1));
    const std::int64_t usualChunk = target.type == DeviceType::Cpu ? 1024 : 16384;
    const std::int64_t chunk = options.chunk.value_or(options.sequences ? *options.sequences * context : usualChunk);
    require(chunk > 0 && chunk <= largestPass, "expected a chunk of 1 to {} tokens, found {}", largestPass, chunk);
    options.type = resolveType(model, options.type, options.quantization);
    options.context = context;
    options.chunk = std::max(chunk, context);
    return options;
}

const ModelConfig& TextEncoder::config() const noexcept {
    return state_->model;
}

const Footprint& TextEncoder::footprint() const noexcept {
    return state_->plan.plan.footprint();
}

Weights TextEncoder::weights() const noexcept {
    return state_->network.weights();
}

void TextEncoder::warmUp() {
    state_->use([](State& state) { state.network.warmUp(); });
}

std::vector<std::vector<float>> TextEncoder::embed(std::span<const std::string> texts, TextOptions options) {
    return state_->use([&](State& state) { return state.embed(state.encode(texts, options)); });
}

std::vector<std::vector<float>> TextEncoder::embed(std::span<const Encoding> encodings) {
    return state_->use([&](State& state) { return state.embed(encodings); });
}

std::vector<Classification> TextEncoder::classify(std::span<const std::string> texts, TextOptions options) {
    return state_->use([&](State& state) { return state.classify(state.encode(texts, options)); });
}

std::vector<Classification> TextEncoder::classify(std::span<const TextPair> pairs, TextOptions options) {
    return state_->use([&](State& state) { return state.classify(state.encode(pairs, options)); });
}

std::vector<Classification> TextEncoder::classify(std::span<const Encoding> encodings) {
    return state_->use([&](State& state) { return state.classify(encodings); });
}

}  // namespace keel
