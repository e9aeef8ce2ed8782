#include "Formats/Tokenizer/TokenizerParts.h"

namespace keel::formats {
namespace {

TokenizerParts::Model readModel(const JsonValue& settings, const ModelTables& tables) {
    if (modelType(settings) == "BPE") return BytePairModel{settings, tables};
    if (modelType(settings) == "Unigram") return UnigramModel{settings, tables};
    return WordPieceModel{settings, tables};
}

}  // namespace

std::string_view modelType(const JsonValue& model) {
    std::string_view type = model["type"].text("");
    // Old files leave the type out.
    if (type.empty() && model["merges"].exists()) type = "BPE";
    if (type.empty() && model["max_input_chars_per_word"].exists()) type = "WordPiece";
    if (type.empty() && model["vocab"].isArray()) type = "Unigram";
    if (type != "BPE" && type != "Unigram" && type != "WordPiece") {
        model["type"].unsupported("it has BPE, Unigram and WordPiece");
    }
    return type;
}

TokenizerParts::TokenizerParts(const JsonValue& rules, const ModelTables& tables)
    : model(readModel(rules["model"], tables)),
      normalize(rules.optional("normalizer")),
      preTokenize(rules.optional("pre_tokenizer"), normalize),
      postProcessor(rules.optional("post_processor")),
      decoder(rules.optional("decoder")),
      addedList(rules.optional("added_tokens"), vocabulary()) {}

const Vocabulary& TokenizerParts::vocabulary() const {
    return std::visit([](const auto& kind) -> const Vocabulary& { return kind.vocabulary(); }, model);
}

}  // namespace keel::formats
