#include "Formats/TextSettings.h"

#include <algorithm>
#include <string_view>

#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"

namespace keel::formats {
namespace {

/// BERT's class rebuilds the normalizer from these settings, whereas the tokenizers library follows its own file.
void requireAgreement(const JsonValue& config, const std::filesystem::path& tokenizer) {
    if (!isListed(tokenizer)) return;
    const JsonValue normalizer =
        readJson(tokenizer, "normalizer").optional("normalizer");  // The vocabulary follows it.
    if (normalizer["type"].text("") != "BertNormalizer") return;

    const auto require = [&](std::string_view key, bool inTokenizer) {
        if (config.optional(key).boolean(inTokenizer) == inTokenizer) return;
        config[key].fail(
            "contradicts the normalizer in tokenizer.json; make the two agree with how the model was trained");
    };
    const bool lowercases = normalizer["lowercase"].boolean();
    require("do_lower_case", lowercases);
    require("strip_accents", normalizer.optional("strip_accents").boolean(lowercases));
    require("tokenize_chinese_chars", normalizer["handle_chinese_chars"].boolean());
}

}  // namespace

TextSettings TextSettings::read(const std::filesystem::path& folder) {
    const std::filesystem::path path = folder / "tokenizer_config.json";
    if (!isListed(path)) return {};
    const JsonValue config = readJson(path);

    const std::string_view kind = config.optional("tokenizer_class").text("");
    const bool isGeneric = kind == "PreTrainedTokenizerFast" || kind == "TokenizersBackend";
    if (!isGeneric) requireAgreement(config, folder / "tokenizer.json");

    const JsonValue inputs = config.optional("model_input_names");
    const auto isSegments = [](const JsonValue& name) { return name.text() == "token_type_ids"; };
    return {.matchesSpecialTokens = !config["split_special_tokens"].isTruthy(),
            .sendsSegments = inputs.exists() ? std::ranges::any_of(inputs.elements(), isSegments) : !isGeneric,
            .truncatesStart = config.optional("truncation_side").text("right") == "left"};
}

}  // namespace keel::formats
