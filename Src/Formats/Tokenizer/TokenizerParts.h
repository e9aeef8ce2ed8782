#pragma once

#include <string_view>
#include <variant>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/AddedTokens.h"
#include "Formats/Tokenizer/BytePairModel.h"
#include "Formats/Tokenizer/Decoder.h"
#include "Formats/Tokenizer/Normalizer.h"
#include "Formats/Tokenizer/PostProcessor.h"
#include "Formats/Tokenizer/PreTokenizer.h"
#include "Formats/Tokenizer/UnigramModel.h"
#include "Formats/Tokenizer/Vocabulary.h"
#include "Formats/Tokenizer/WordPieceModel.h"

namespace keel::formats {

/// "BPE", "Unigram" or "WordPiece", for the "model" of a tokenizer.json. Fails on any other.
std::string_view modelType(const JsonValue& model);

/// The stages of a tokenizer. Each reads its own part of a tokenizer.json, and refuses what it does not know.
struct TokenizerParts {
    using Model = std::variant<BytePairModel, UnigramModel, WordPieceModel>;

    explicit TokenizerParts(const JsonValue& file) : TokenizerParts(file, ModelTables::of(file["model"])) {}
    /// `rules` is a tokenizer.json whose tables are elsewhere.
    TokenizerParts(const JsonValue& rules, const ModelTables& tables);

    const Vocabulary& vocabulary() const;

    Model model;
    Normalizer normalize;
    PreTokenizer preTokenize;
    PostProcessor postProcessor;
    Decoder decoder;
    AddedTokenList addedList;
    bool matchesSpecialTokens = true;
};

}  // namespace keel::formats
