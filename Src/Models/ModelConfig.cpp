module;

#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Formats/Limits.h"
#include "Formats/Quantized/Scheme.h"
#include "Formats/SentenceConfig.h"
#include "Formats/Support/Advice.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"

module Keel.Models;

import :Amendments;
import :Checkpoint;
import :DecoderAsEncoder;

namespace keel {
namespace {

using namespace formats;
using Families = std::vector<ModelFamily>;

/// A model with several parts keeps the settings of its text part apart. Those at the top level override them.
std::vector<JsonValue> sectionsOf(const JsonValue& config) {
    return {config.optional("text_config"), config};
}

const ModelFamily& findFamily(const JsonValue& modelType, const Families& families) {
    std::string known;
    for (const ModelFamily& family : families) {
        for (const std::string& type : family.modelTypes) {
            if (type == modelType.text()) return family;
            known.append(known.empty() ? "" : ", ").append(type);
        }
    }
    modelType.unsupported("it has " + known);
}

/// A family may be an application's own, and so may give anything.
void checkSpec(const ModelSpec& spec, std::string_view type) {
    const auto requireCount = [&](std::string_view member, std::int64_t count, std::int64_t most) {
        require(count >= 1 && count <= most, "the {} family's {} is {}; expected 1 to {}", type, member, count, most);
    };
    const auto requireGiven = [&](std::string_view member, bool isGiven) {
        require(isGiven, "the {} family gives no {}", type, member);
    };
    const auto requireText = [&](const auto& part) {
        requireCount("vocabulary", part.vocabulary, maxVocabulary);
        requireCount("contextLimit", part.contextLimit, maxContext);
        requireGiven("names.blocks", !part.names.blocks.empty());
        requireGiven("hidden", part.hidden != nullptr);
    };
    requireGiven("decoder, textEncoder or imageEncoder", spec.decoder || spec.textEncoder || spec.imageEncoder);
    requireCount("layers", spec.layers, maxCount);
    if (const auto& decoder = spec.decoder) {
        requireText(*decoder);
        requireCount("window", decoder->window.value_or(1), maxContext);
        requireGiven("names.head", !decoder->headName().empty());
    }
    if (const auto& encoder = spec.textEncoder) {
        requireText(*encoder);
        requireCount("segments", encoder->segments.value_or(1), maxCount);
        requireGiven("classify", encoder->labels.names.empty() || encoder->classify);
    }
    if (const auto& encoder = spec.imageEncoder) {
        requireCount("image.channels", encoder->image.channels, maxCount);
        requireCount("image.height", encoder->image.height, maxImageSide);
        requireCount("image.width", encoder->image.width, maxImageSide);
        requireCount("tokens", encoder->tokens, maxContext);
        requireGiven("names.blocks", !encoder->names.blocks.empty());
        requireGiven("classify", encoder->classify || (encoder->embed && encoder->labels.names.empty()));
    }
}

/// Whether it is a plain class of one of the families, such as "modeling.LlamaForCausalLM".
bool isStockClass(std::string_view name, const Families& families) {
    name.remove_prefix(name.rfind('.') + 1);
    // Sharding a model for training gives it a subclass with this name, and no other change.
    if (constexpr std::string_view sharded = "FSDP"; name.starts_with(sharded)) name.remove_prefix(sharded.size());
    return std::ranges::any_of(families, [&](const ModelFamily& family) {
        return std::ranges::any_of(family.classPrefixes, [&](const std::string& prefix) {
            if (!name.starts_with(prefix)) return false;
            const std::string_view task = name.substr(prefix.size());
            return task == "Model" || task == "LMHeadModel" || task.starts_with("For");
        });
    });
}

/// transformers goes by the model's type alone, and so runs a class that it lacks as if it were the plain one.
void requireStockClasses(const JsonValue& config, const Families& families) {
    for (const JsonValue& section : sectionsOf(config)) {
        if (!section["auto_map"].isTruthy()) continue;
        for (const auto& [key, name] : section["auto_map"].members()) {
            if (key.starts_with("AutoModel") && !isStockClass(name.text(), families))
                name.unsupported("that architecture is the folder's own code, which Keel cannot run");
        }
    }
    if (!config["architectures"].isTruthy()) return;
    for (const JsonValue& name : config["architectures"].elements()) {
        if (!isStockClass(name.text(), families))
            name.unsupported("if it is a plain model of its type, remove this key");
    }
}

/// Settings that transformers honours in any family, and that no graph could.
void requireRunnable(const JsonValue& section, bool isDecoder) {
    if (const JsonValue mlx = section["quantization"]; mlx.isTruthy())
        mlx.unsupported("the weights are already quantized, so use the model's original ones");
    if (const JsonValue file = section.optional("transformers_weights");
        file.exists() && file.text() != "model.safetensors" && file.text() != "model.safetensors.index.json") {
        file.unsupported("rename the file to model.safetensors, and remove this key");
    }
    for (const char* const key : {"add_cross_attention", "is_encoder_decoder", "pruned_heads", "attention_chunk_size",
                                  "dual_chunk_attention_config"}) {
        if (section[key].isTruthy()) section[key].unsupported();
    }
    if (section.optional("is_causal").boolean(isDecoder) != isDecoder) section["is_causal"].unsupported();
}

std::optional<QuantizationScheme> readQuantization(const JsonValue& config, const ModelSpec& spec) {
    const JsonValue own = config["quantization_config"];
    const JsonValue packing = own.isTruthy() ? own : config.optional("text_config")["quantization_config"];
    if (!packing.isTruthy()) return std::nullopt;
    QuantizationScheme scheme = QuantizationScheme::read(packing);
    // Their families fold other weights into the matrices as they load.
    if (!spec.decoder && !spec.textEncoder)
        packing["quant_method"].unsupported("an image model needs its original weights");
    return scheme;
}

DType readTypeHint(const JsonValue& config) {
    std::string_view name;
    for (const JsonValue& section : sectionsOf(config)) {
        name = section.optional("dtype").orElse(section.optional("torch_dtype")).text(name);
    }
    if (constexpr std::string_view prefix = "torch."; name.starts_with(prefix)) name.remove_prefix(prefix.size());
    if (name == "bfloat16") return DType::BF16;
    return name == "float16" ? DType::F16 : DType::F32;
}

/// From a number, a list or null.
std::vector<std::int32_t> readIds(const JsonValue& ids) {
    using Limits = std::numeric_limits<std::int32_t>;
    std::vector<std::int32_t> read;
    if (!ids.exists()) return read;
    for (const JsonValue& id : ids.isArray() ? ids.elements() : std::vector{ids}) {
        read.push_back(static_cast<std::int32_t>(id.integer(Limits::min(), Limits::max())));
    }
    return read;
}

/// Each source overrides those before it.
void readStopIds(const JsonValue& config, const ModelFiles* files, DecoderSpec& decoder) {
    for (const JsonValue& section : sectionsOf(config)) {
        if (section["eos_token_id"].exists()) decoder.stopIds = readIds(section.optional("eos_token_id"));
    }
    if (files != nullptr) {
        const JsonValue ids =
            readJsonIfListed(files->generationConfig() / "generation_config.json").optional("eos_token_id");
        if (ids.exists()) decoder.stopIds = readIds(ids);
    }
    // A small model often keeps its family's stop id, which it can never emit.
    std::erase_if(decoder.stopIds, [&](std::int32_t id) { return id < 0 || id >= decoder.vocabulary; });
}

/// A cross-encoder of sentence-transformers may say that its one score takes no sigmoid, in any of three places.
bool hasRawScore(const JsonValue& config, const ModelFiles* files) {
    JsonValue activation = config.optional("sentence_transformers")
                               .optional("activation_fn")
                               .orElse(config.optional("sbert_ce_default_activation_function"));
    if (files != nullptr) {
        const JsonValue own = readJsonIfListed(files->sentenceConfig() / "config_sentence_transformers.json");
        activation = own.optional("activation_fn").orElse(activation);
    }
    return activation.text("").ends_with("Identity");
}

/// A decoder generates whatever its sentence-transformers modules are, so a fault in those waits until it encodes.
void readModules(const ModelFiles& files, TextEncoderSpec& encoder, bool alsoDecodes) {
    try {
        encoder.sentence = readSentenceConfig(files.sentenceConfig(), encoder.sentence, !encoder.labels.names.empty());
    } catch (const std::runtime_error&) {
        if (!alsoDecodes) throw;
        encoder.hidden = [fault = std::current_exception()](const TextInputs&) -> Value {
            std::rethrow_exception(fault);
        };
    }
}

ModelSpec readSpec(const JsonValue& config, const ModelFiles* files, const Families& families) {
    const JsonValue modelType = config["model_type"];
    const ModelFamily& family = findFamily(modelType, families);
    require(family.read != nullptr, "the {} family gives no read", modelType.text());
    ModelSpec spec = family.read(config);
    checkSpec(spec, modelType.text());
    for (const JsonValue& section : sectionsOf(config)) requireRunnable(section, spec.decoder.has_value());
    if (!family.classPrefixes.empty()) requireStockClasses(config, families);

    if (spec.decoder) readStopIds(config, files, *spec.decoder);
    if (spec.decoder && spec.decoder->head.norm && !spec.textEncoder &&
        (isDecoderClassifier(config) || (files != nullptr && hasPoolingModule(files->sentenceConfig())))) {
        spec.textEncoder = encoderOf(*spec.decoder, config, attendCausally);
    }
    if (spec.textEncoder && files != nullptr) readModules(*files, *spec.textEncoder, spec.decoder.has_value());
    if (auto& encoder = spec.textEncoder; encoder && encoder->labels.names.size() == 1 && hasRawScore(config, files))
        encoder->labels.problem = ProblemType::Regression;
    return spec;
}

/// What `get` takes from the first of the two parts that the model has.
template <class First, class Second, class Get>
auto fromEither(const std::optional<First>& first, const std::optional<Second>& second, const Get& get) {
    if (first) return get(*first);
    return second ? get(*second) : decltype(get(*first)){};
}

std::int64_t contextLimitOf(const ModelSpec& spec) {
    if (spec.decoder) return spec.decoder->contextLimit;
    return spec.textEncoder ? spec.textEncoder->contextLimit : spec.imageEncoder.value().tokens;
}

}  // namespace

ModelConfig ModelConfig::read(const ModelFiles& files, const Families& families) {
    const std::filesystem::path& folder = files.base();
    if (const std::string advice = isListed(folder / "config.json") ? "" : adviceOnForm(folder); !advice.empty()) {
        fail(folder, "has no config.json" + advice);
    }
    const JsonValue config = readJson(folder / "config.json");
    ModelSpec spec = readSpec(config, &files, families);
    LoadRules rules{.tiedTo = namesOf(spec).tiedTo, .quantization = readQuantization(config, spec)};
    rules.settings = readTextFile(folder / "config.json");
    if (files.adapter()) rules.adapter.emplace(*files.adapter());
    if (const auto patch = findAmendments(files, config, findFamily(config["model_type"], families), spec, rules))
        spec = readSpec(readPatchedJson(folder / "config.json", *patch), &files, families);
    return {config["model_type"].text(), readTypeHint(config), std::move(spec),
            std::make_shared<const LoadRules>(std::move(rules))};
}

ModelConfig ModelConfig::fromJson(std::string_view text, const Families& families) {
    const JsonValue config = parseJson(text, "the configuration");
    ModelSpec spec = readSpec(config, nullptr, families);
    auto rules = std::make_shared<const LoadRules>(LoadRules{
        .tiedTo = namesOf(spec).tiedTo, .quantization = readQuantization(config, spec), .settings = std::string{text}});
    return {config["model_type"].text(), readTypeHint(config), std::move(spec), std::move(rules)};
}

std::string ModelConfig::storedQuantization() const {
    return rules_->quantization ? rules_->quantization->method : "";
}

ModelConfig::ModelConfig(std::string_view ofType, DType weightType, ModelSpec spec,
                         std::shared_ptr<const LoadRules> rules)
    : modelType(ofType),
      type(weightType),
      layers(spec.layers),
      vocabulary(fromEither(spec.decoder, spec.textEncoder, [](const auto& part) { return part.vocabulary; })),
      contextLimit(contextLimitOf(spec)),
      stopIds(spec.decoder ? spec.decoder->stopIds : std::vector<std::int32_t>{}),
      labels(fromEither(spec.textEncoder, spec.imageEncoder, [](const auto& part) { return part.labels.names; })),
      spec_(std::make_shared<const ModelSpec>(std::move(spec))),
      rules_(std::move(rules)) {}

}  // namespace keel
