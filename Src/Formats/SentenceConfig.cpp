#include "Formats/SentenceConfig.h"

#include <algorithm>
#include <array>
#include <limits>
#include <span>
#include <string_view>
#include <utility>

#include "Formats/Limits.h"
#include "Formats/Support/Choices.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"

namespace keel::formats {
namespace {

// In the order in which their results are joined.
constexpr Choices<Pooling, 6> poolingFlags{{{"pooling_mode_cls_token", Pooling::First},
                                            {"pooling_mode_max_tokens", Pooling::Max},
                                            {"pooling_mode_mean_tokens", Pooling::Mean},
                                            {"pooling_mode_mean_sqrt_len_tokens", Pooling::RootMean},
                                            {"pooling_mode_weightedmean_tokens", Pooling::WeightedMean},
                                            {"pooling_mode_lasttoken", Pooling::Last}}};
constexpr Choices<Pooling, 6> poolingNames{{{"cls", Pooling::First},
                                            {"max", Pooling::Max},
                                            {"mean", Pooling::Mean},
                                            {"mean_sqrt_len_tokens", Pooling::RootMean},
                                            {"weightedmean", Pooling::WeightedMean},
                                            {"lasttoken", Pooling::Last}}};

std::vector<Pooling> readPoolings(const JsonValue& json) {
    std::vector<Pooling> poolings;
    if (const JsonValue mode = json.optional("pooling_mode"); mode.exists()) {
        for (const JsonValue& name : mode.isArray() ? mode.elements() : std::vector{mode}) {
            poolings.push_back(choose(name, std::nullopt, poolingNames));
        }
        if (poolings.empty() || poolings.size() > poolingNames.size()) mode.expected("one to six poolings");
        return poolings;
    }
    for (const auto& [flag, pooling] : poolingFlags) {
        if (json[flag].isTruthy()) poolings.push_back(pooling);
    }
    return poolings.empty() ? std::vector{Pooling::Mean} : poolings;
}

/// Options that are passed on to transformers, of which only the length is known here.
void readPassedOptions(const JsonValue& options, std::string_view lengthKey, SentenceConfig& config) {
    if (!options.isTruthy()) return;
    for (const auto& [key, value] : options.members()) {
        if (key != lengthKey) value.unsupported();
        config.context = value.integer(1, maxContext);
    }
}

void readTransformer(const JsonValue& json, bool isClassifier, SentenceConfig& config) {
    if (const JsonValue limit = json.optional("max_seq_length"); limit.exists())
        config.context = limit.integer(1, maxContext);
    config.lowercase = json.optional("do_lower_case").boolean(config.lowercase);

    readPassedOptions(json["processor_kwargs"].orElse(json["tokenizer_args"]), "model_max_length", config);
    const JsonValue processing = json.optional("processing_kwargs");
    for (const char* const group : {"common", "text"}) readPassedOptions(processing[group], "max_length", config);
    for (const char* const key : {"config_kwargs", "config_args"}) {
        if (json[key].isTruthy()) json[key].unsupported("put these in config.json");
    }
    if (const JsonValue message = json.optional("modality_config")["message"]; message.exists())
        message.unsupported("texts would go through a chat template");
    const JsonValue output = json.optional("modality_config")["text"].optional("method_output_name");
    const std::string_view usual = isClassifier ? "logits" : "last_hidden_state";
    if (output.isArray() || output.text(usual) != usual) output.unsupported();
}

/// The last part of the name of one of sentence-transformers' own classes, and otherwise nothing.
std::string_view kindOf(const JsonValue& module) {
    const std::string_view type = module["type"].text();
    return type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : "";
}

/// A module can also be set to work on each token's vector.
void requireWholeTexts(const JsonValue& json) {
    for (const char* const key : {"module_input_name", "module_output_name"}) {
        if (json.optional(key).text("sentence_embedding") != "sentence_embedding") json[key].unsupported();
    }
}

DenseModule readDense(const std::filesystem::path& folder) {
    constexpr Choices<Activation, 5> activations{{{"Identity", Activation::None},
                                                  {"Tanh", Activation::Tanh},
                                                  {"ReLU", Activation::Relu},
                                                  {"GELU", Activation::Gelu},
                                                  {"SiLU", Activation::Silu}}};
    const JsonValue json = readJson(folder / "config.json");
    requireWholeTexts(json);
    const std::string_view name = json["activation_function"].text("torch.nn.Tanh");
    const auto* const activation =
        std::ranges::find(activations, name.substr(name.rfind('.') + 1), [](const auto& entry) { return entry.first; });
    if (!name.starts_with("torch.") || activation == activations.end())
        json["activation_function"].unsupported("it has torch's Identity, Tanh, ReLU, GELU and SiLU");
    return {.folder = std::filesystem::absolute(folder),
            .features = json["out_features"].integer(1, maxWidth),
            .bias = json["bias"].boolean(true),
            .activation = activation->second,
            .residual = json["use_residual"].boolean(false)};
}

/// The transformer, then its pooling, then any layers on the pooled vector.
void readModules(const std::filesystem::path& folder, const JsonValue& list, bool isClassifier,
                 SentenceConfig& config) {
    constexpr std::size_t mostModules = 64;
    const std::vector<JsonValue> modules = list.elements();
    if (modules.size() > mostModules) list.expected("at most " + std::to_string(mostModules) + " modules");
    for (std::size_t place = 0; place < modules.size(); ++place) {
        const std::string_view kind = kindOf(modules[place]);
        const bool mayFollow = kind == "Dense" || kind == "Normalize" || kind == "Dropout";
        if (place < 2 ? kind == (place == 0 ? "Transformer" : "Pooling") : mayFollow) continue;
        modules[place]["type"].unsupported("it has Transformer, then Pooling, and then Dense, Normalize and Dropout");
    }
    if (modules.size() < 2) {
        if (isClassifier) return;
        list.expected("a Transformer and a Pooling");
    }
    if (const JsonValue path = modules[0]["path"]; path.text("") != "" && path.text() != ".") {
        path.unsupported("the transformer's files must be in the folder itself");
    }
    const JsonValue pooling = readJson(folder / modules[1]["path"].text() / "config.json");
    config.poolings = readPoolings(pooling);
    config.poolsPrompt = pooling["include_prompt"].boolean(true);
    config.unitLength = false;
    config.dense.clear();
    for (const JsonValue& module : std::span{modules}.subspan(2)) {
        const std::filesystem::path own = folder / module["path"].text("");
        if (kindOf(module) == "Dense") {
            config.dense.push_back(readDense(own));
            config.dense.back().unitLengthInput = std::exchange(config.unitLength, false);
        } else if (kindOf(module) == "Normalize") {
            requireWholeTexts(readJsonIfListed(own / "config.json"));
            config.unitLength = true;
        }
    }
}

void readPrompts(const JsonValue& model, SentenceConfig& config) {
    if (const JsonValue prompts = model.optional("prompts"); prompts.exists()) {
        for (const auto& [name, prompt] : prompts.members())
            config.prompts[std::string{name}] = prompt.isTruthy() ? prompt.text() : "";
    }
    if (const JsonValue name = model.optional("default_prompt_name"); name.exists()) {
        const auto found = config.prompts.find(std::string{name.text()});
        if (found == config.prompts.end()) name.expected("the name of one of the prompts");
        config.prompt = found->second;
    }
}

}  // namespace

SentenceConfig readSentenceConfig(const std::filesystem::path& folder, SentenceConfig defaults, bool isClassifier) {
    SentenceConfig config = std::move(defaults);
    const JsonValue length = readJsonIfListed(folder / "tokenizer_config.json").optional("model_max_length");
    const double limit = length.number(1, std::numeric_limits<double>::infinity(), 1e30);  // 1e30 is no limit.
    if (limit <= maxContext) config.context = static_cast<std::int64_t>(limit);
    readTransformer(readJsonIfListed(folder / "sentence_bert_config.json"), isClassifier, config);

    const JsonValue model = readJsonIfListed(folder / "config_sentence_transformers.json");
    readPrompts(model, config);
    if (const JsonValue cut = model.optional("truncate_dim"); cut.exists())
        config.dimensions = cut.integer(1, maxContext);
    if (const auto path = folder / "modules.json"; isListed(path)) {
        readModules(folder, readJson(path), isClassifier, config);
    }
    return config;
}

bool hasPoolingModule(const std::filesystem::path& folder) {
    if (!isListed(folder / "modules.json")) return false;
    return std::ranges::any_of(readJson(folder / "modules.json").elements(),
                               [](const JsonValue& module) { return kindOf(module) == "Pooling"; });
}

}  // namespace keel::formats
