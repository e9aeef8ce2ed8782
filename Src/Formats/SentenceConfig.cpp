#include "Formats/SentenceConfig.h"

#include <array>
#include <limits>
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
    const JsonValue output = json.optional("modality_config")["text"].optional("method_output_name");
    const std::string_view usual = isClassifier ? "logits" : "last_hidden_state";
    if (output.isArray() || output.text(usual) != usual) output.unsupported();
}

/// The transformer, then its pooling, then perhaps a normalization.
void readModules(const std::filesystem::path& folder, const JsonValue& list, bool isClassifier,
                 SentenceConfig& config) {
    constexpr std::array<std::string_view, 3> order{".Transformer", ".Pooling", ".Normalize"};
    const std::vector<JsonValue> modules = list.elements();
    for (std::size_t place = 0; place < modules.size(); ++place) {
        const JsonValue type = modules[place]["type"];
        if (place >= order.size() || !type.text().starts_with("sentence_transformers.") ||
            !type.text().ends_with(order[place])) {
            type.unsupported("it has Transformer, Pooling and Normalize, in that order");
        }
    }
    if (modules.size() < 2) {
        if (isClassifier) return;
        list.expected("a Transformer and a Pooling");
    }
    if (const JsonValue path = modules[0]["path"]; path.text("") != "" && path.text() != ".") {
        path.unsupported("the transformer's files must be in the folder itself");
    }
    const JsonValue pooling = readJson(folder / modules[1]["path"].text() / "config.json");
    if (!config.prompt.empty() && !pooling["include_prompt"].boolean(true)) pooling["include_prompt"].unsupported();
    config.poolings = readPoolings(pooling);
    config.unitLength = modules.size() == order.size();
}

}  // namespace

SentenceConfig readSentenceConfig(const std::filesystem::path& folder, SentenceConfig defaults, bool isClassifier) {
    SentenceConfig config = std::move(defaults);
    const JsonValue length = readJsonIfListed(folder / "tokenizer_config.json").optional("model_max_length");
    const double limit = length.number(1, std::numeric_limits<double>::infinity(), 1e30);  // 1e30 is no limit.
    if (limit <= maxContext) config.context = static_cast<std::int64_t>(limit);
    readTransformer(readJsonIfListed(folder / "sentence_bert_config.json"), isClassifier, config);

    const JsonValue model = readJsonIfListed(folder / "config_sentence_transformers.json");
    if (const JsonValue name = model.optional("default_prompt_name"); name.exists()) {
        config.prompt = model["prompts"][name.text()].text();
    }
    if (const JsonValue cut = model.optional("truncate_dim"); cut.exists()) cut.unsupported();
    if (const auto path = folder / "modules.json"; isListed(path)) {
        readModules(folder, readJson(path), isClassifier, config);
    }
    return config;
}

}  // namespace keel::formats
