#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <format>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"

#include "CApi/Model.h"

import Keel.ByName;

using namespace keel;
using namespace keel::capi;

struct KeelTokenizer {
    Tokenizer tokenizer;
};

namespace {

constexpr KeelFlags tokenizerFlags = KEEL_NO_SPECIAL_TOKENS | KEEL_PLAIN_TEXT | KEEL_KEEP_SPECIAL | KEEL_CONTINUES;

EncodeOptions encodeOptionsOf(KeelFlags flags) {
    checkFlags(flags, tokenizerFlags);
    return {.addSpecialTokens = (flags & KEEL_NO_SPECIAL_TOKENS) == 0,
            .matchSpecialTokens = (flags & KEEL_PLAIN_TEXT) == 0};
}

/// For a generator or a text encoder.
template <class Options>
Options optionsOf(const KeelModelOptions& given) {
    if (given.imageMemory != 0) throw std::invalid_argument("only an image model has 'imageMemory'");
    Options options;
    if (given.weights != nullptr) options.setWeights(given.weights);
    if (given.context != 0) options.context = given.context;
    if (given.sequences != 0) options.sequences = given.sequences;
    if (given.chunk != 0) options.chunk = given.chunk;
    return options;
}

void requireEncoderOptions(const KeelModelOptions& given) {
    require(given.cache == nullptr && given.draft == nullptr && given.speculativeTokens == 0 && given.snapshots == 0,
            "only a language model has 'cache', 'draft', 'speculativeTokens' and 'snapshots'");
}

ImageClassifierOptions imageOptionsOf(const KeelModelOptions& given) {
    if (given.context != 0 || given.chunk != 0)
        throw std::invalid_argument("an image model has no 'context' or 'chunk'");
    ImageClassifierOptions options;
    if (given.weights != nullptr) options.model.setWeights(given.weights);
    if (given.sequences != 0) options.model.batch = given.sequences;
    if (given.imageMemory != 0) options.imageMemory = given.imageMemory;
    return options;
}

Footprint footprintOf(const DeviceSpec& target, const ModelConfig& model, const KeelModelOptions& given) {
    if (model.generatesByDefault()) return Generator::footprint(target, model, generatorOptionsOf(given));
    requireEncoderOptions(given);
    if (model.spec().imageEncoder) return ImageClassifier::footprint(target, model, imageOptionsOf(given));
    return TextEncoder::footprint(target, model, optionsOf<TextEncoderOptions>(given));
}

KeelModel::Runner load(IExecutionContext& context, const ModelFiles& files, const ModelConfig& model,
                       const KeelModelOptions& given) {
    if (model.generatesByDefault())
        return Generator{context, model, SafeTensors{files.base()}, generatorOptionsOf(given)};
    requireEncoderOptions(given);
    if (model.spec().imageEncoder) return ImageClassifier{context, files, imageOptionsOf(given)};
    return TextEncoder{context, files, optionsOf<TextEncoderOptions>(given)};
}

std::vector<std::int32_t> idsOf(const std::int32_t* ids, std::size_t count, std::string_view what) {
    const std::span list = arrayOf(ids, count, what);
    return {list.begin(), list.end()};
}

/// The last token brings whatever text the decoder still holds, since no later call could.
TokenCallback callbackOf(const KeelGenerateOptions& options, const Generator& generator, const Request& request) {
    if (options.onToken == nullptr) return {};
    std::optional<StreamingDecoder> decoder;
    if (options.tokenizer != nullptr) {
        const Tokenizer& tokenizer = options.tokenizer->tokenizer;
        decoder.emplace(tokenizer, DecodeOptions{.continues = !tokenizer.decode(request.prompt).empty()});
    }
    return [options, decoder, stopIds = request.stopIds.value_or(generator.config().stopIds),
            left = std::min(request.maxTokens, generator.contextTokens() - std::ssize(request.prompt))](
               std::int32_t id) mutable {
        std::string text = decoder ? decoder->push(id) : "";
        if (decoder && (--left == 0 || std::ranges::count(stopIds, id) > 0)) text += decoder->finish();
        return options.onToken(options.user, id, text.c_str(), text.size()) != 0;
    };
}

}  // namespace

ModelFiles capi::filesOf(const char* folder, const KeelModelOptions& given) {
    return {findModelFolder(required(folder, "folder")),
            given.adapter != nullptr ? std::optional{findModelFolder(given.adapter)} : std::nullopt};
}

GeneratorOptions capi::generatorOptionsOf(const KeelModelOptions& given) {
    auto options = optionsOf<GeneratorOptions>(given);
    if (given.cache != nullptr) {
        require(std::string_view{given.cache} == "fp8", "unknown cache '{}': expected fp8", given.cache);
        options.cacheQuantization = Quantization::Fp8;
    }
    if (given.draft != nullptr) options.draft.emplace(findModelFolder(given.draft));
    if (given.speculativeTokens != 0) options.speculativeTokens = given.speculativeTokens;
    options.sharePrefixes = given.noPrefixSharing == 0;
    require(std::in_range<int>(given.snapshots) && given.snapshots >= -1,
            "expected a count of snapshots, or -1 for none; found {}", given.snapshots);
    if (given.snapshots != 0) options.snapshots = given.snapshots == -1 ? 0 : static_cast<int>(given.snapshots);
    return options;
}

void capi::writeFootprint(KeelFootprint* footprint, const Footprint& bytes, const DeviceSpec& spec) {
    writeStruct(footprint, "footprint",
                {.weights = bytes.weights,
                 .state = bytes.state,
                 .activations = bytes.activations,
                 .scratch = bytes.scratch,
                 .workspace = bytes.workspace,
                 .total = bytes.total(),
                 .peak = bytes.peak(),
                 .pinned = bytes.pinned,
                 .images = bytes.images,
                 .hostImages = bytes.hostImages,
                 .driver = driverShare(spec),
                 .capacity = spec.memoryBytes,
                 .fits = bytes.fits(spec) ? 1 : 0,
                 .nccl = ncclShare(spec)});
}

KeelStopReason capi::reasonOf(StopReason reason) {
    switch (reason) {
        case StopReason::StopToken: return KEEL_STOP_TOKEN;
        case StopReason::MaxTokens: return KEEL_STOP_MAX_TOKENS;
        case StopReason::ContextFull: return KEEL_STOP_CONTEXT_FULL;
        case StopReason::Callback: return KEEL_STOP_CALLBACK;
        case StopReason::StopString: return KEEL_STOP_STRING;
        case StopReason::NothingAllowed: return KEEL_STOP_NOTHING_ALLOWED;
        default: return KEEL_STOP_CANCELLED;  // Logits that are not finite are an error.
    }
}

KeelStatus keelTokenizerLoad(const char* folder, KeelTokenizer** tokenizer) {
    return guarded([&] {
        KeelTokenizer*& made = handleSlot(tokenizer, "tokenizer");
        made = new KeelTokenizer{Tokenizer{findModelFolder(required(folder, "folder"))}};
    });
}

void keelTokenizerDestroy(KeelTokenizer* tokenizer) {
    delete tokenizer;
}

KeelStatus keelTokenizerEncode(const KeelTokenizer* tokenizer, const char* text, size_t size, KeelFlags flags,
                               int32_t** ids, size_t* count) {
    return guarded([&] {
        const ArraySlot result{ids, count, "ids"};
        const EncodeOptions options = encodeOptionsOf(flags);
        result.fill(required(tokenizer, "tokenizer")->tokenizer.encode(bytesOf(text, size, "text"), options));
    });
}

KeelStatus keelTokenizerEncodeWithOffsets(const KeelTokenizer* tokenizer, const char* text, size_t size,
                                          KeelFlags flags, KeelPlacedToken** tokens, size_t* count) {
    return guarded([&] {
        const ArraySlot result{tokens, count, "tokens"};
        const EncodeOptions options = encodeOptionsOf(flags);
        const Tokenizer& own = required(tokenizer, "tokenizer")->tokenizer;
        std::vector<KeelPlacedToken> placed;
        for (const auto& [id, range, word] : own.encodeWithOffsets(bytesOf(text, size, "text"), options)) {
            placed.push_back({id, range.begin, range.end, word ? static_cast<std::int64_t>(*word) : -1});
        }
        result.fill(placed);
    });
}

KeelStatus keelTokenizerDecode(const KeelTokenizer* tokenizer, const int32_t* ids, size_t count, KeelFlags flags,
                               char** text, size_t* size) {
    return guarded([&] {
        const ArraySlot result{text, size, "text"};
        checkFlags(flags, tokenizerFlags);
        const DecodeOptions options{.skipSpecialTokens = (flags & KEEL_KEEP_SPECIAL) == 0,
                                    .continues = (flags & KEEL_CONTINUES) != 0};
        result.fill(required(tokenizer, "tokenizer")->tokenizer.decode(arrayOf(ids, count, "ids"), options));
    });
}

KeelStatus keelModelFootprint(const char* folder, const char* target, const KeelModelOptions* options,
                              KeelFootprint* footprint) {
    return keelModelRankFootprint(folder, target, options, 0, 1, footprint);
}

KeelStatus keelModelRankFootprint(const char* folder, const char* target, const KeelModelOptions* options, int32_t rank,
                                  int32_t ranks, KeelFootprint* footprint) {
    return guarded([&] {
        const std::string_view name = required(target, "target");
        const KeelModelOptions given = readStruct(options, "options");
        const DeviceSpec spec = asRank(describeTarget(name, given.threads), {rank, ranks});
        const ModelFiles files = filesOf(folder, given);
        const Footprint bytes = footprintOf(spec, ModelConfig::read(files), given);
        checkModel(files, {.takesText = false});
        if (given.draft != nullptr) checkModel(findModelFolder(given.draft), {.takesText = false});
        writeFootprint(footprint, bytes, spec);
    });
}

KeelStatus keelModelLoad(const char* folder, const char* device, const KeelModelOptions* options, KeelModel** model) {
    return guarded([&] {
        KeelModel*& made = handleSlot(model, "model");
        const KeelModelOptions given = readStruct(options, "options");
        auto context = contextOf(device, given.threads, given.group);
        const ModelFiles files = filesOf(folder, given);
        KeelModel::Runner runner = load(*context, files, ModelConfig::read(files), given);
        made = new KeelModel{std::move(context), std::move(runner)};
    });
}

void keelModelDestroy(KeelModel* model) {
    delete model;
}

KeelStatus keelModelQuantize(const char* folder, const char* weights, const char* output,
                             KeelProgressCallback onProgress, void* user) {
    return guarded([&] {
        GeneratorOptions options;
        options.setWeights(required(weights, "weights"));
        saveQuantized(filesOf(folder, {}), required(output, "output"), options.quantization,
                      [&](std::size_t done, std::size_t total) {
                          if (onProgress != nullptr && onProgress(user, done, total) == 0)
                              throw std::runtime_error("quantizing was stopped by its callback");
                      });
    });
}

KeelStatus keelModelGenerate(KeelModel* model, const int32_t* prompt, size_t promptCount, size_t maxTokens,
                             const KeelGenerateOptions* options, int32_t** ids, size_t* count, KeelStopReason* reason) {
    return guarded([&] {
        const ArraySlot result{ids, count, "ids"};
        const KeelGenerateOptions given = readStruct(options, "options");
        Request request{.prompt = idsOf(prompt, promptCount, "prompt"),
                        .maxTokens = static_cast<std::int64_t>(std::min<std::size_t>(maxTokens, INT32_MAX)),
                        .sampling = {given.temperature, given.topK, given.topP != 0 ? given.topP : 1, given.seed}};
        if (given.repetitionPenalty != 0)
            request.sampling.repetitionPenalty = static_cast<float>(given.repetitionPenalty);
        if (given.scope != nullptr) request.scope = given.scope;
        if (given.stopIds != nullptr || given.stopIdCount > 0) {
            request.stopIds = idsOf(given.stopIds, given.stopIdCount, "stopIds");
        }
        auto& generator = runnerOf<Generator>(model, "generate text");
        const Completion completion = generator.generate(request, callbackOf(given, generator, request));
        result.fill(completion.ids);
        if (reason != nullptr) *reason = reasonOf(completion.stopReason);
    });
}

KeelStatus keelModelScore(KeelModel* model, const int32_t* ids, size_t idCount, float** logProbs, size_t* count) {
    return keelModelScoreWithStride(model, ids, idCount, 0, logProbs, count);
}

KeelStatus keelModelScoreWithStride(KeelModel* model, const int32_t* ids, size_t idCount, int64_t stride,
                                    float** logProbs, size_t* count) {
    return guarded([&] {
        const ArraySlot result{logProbs, count, "logProbs"};
        result.fill(runnerOf<Generator>(model, "score text").score(arrayOf(ids, idCount, "ids"), unlessZero(stride)));
    });
}
