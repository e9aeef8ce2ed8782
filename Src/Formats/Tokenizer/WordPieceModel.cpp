#include "Formats/Tokenizer/WordPieceModel.h"

#include <algorithm>
#include <cstdint>

#include "Formats/Support/Utf8.h"

namespace keel::formats {

WordPieceModel::WordPieceModel(const JsonValue& settings, const ModelTables& tables)
    : vocabulary_(tables.vocabulary),
      prefix_(settings["continuing_subword_prefix"].text()),
      maxCharacters_(settings["max_input_chars_per_word"].integer(0, INT64_MAX)) {
    const auto unknown = vocabulary_.find(settings["unk_token"].text());
    if (!unknown) settings["unk_token"].expected("a token in the vocabulary");
    unknown_ = *unknown;
    for (TokenId id = 0; id < vocabulary_.idLimit(); ++id) {
        longestToken_ = std::max(longestToken_, vocabulary_.token(id).value_or("").size());
    }
}

WordPieceModel::Match WordPieceModel::findLongest(std::string_view text, std::size_t least) const {
    for (std::size_t length = std::min(text.size(), longestToken_); length > least; --length) {
        if (length < text.size() && !startsCharacter(text[length])) continue;
        if (const auto id = vocabulary_.find(text.substr(0, length))) return {*id, length};
    }
    return {};
}

bool WordPieceModel::spell(std::string_view word, std::string& continuation, Tokens& tokens) const {
    if (word.size() > maxCharacters_ && countCharacters(word) > maxCharacters_) return false;
    auto [first, taken] = findLongest(word, 0);
    if (taken == 0) return false;
    tokens.add(first, 0, taken);
    while (taken < word.size()) {
        continuation.assign(prefix_).append(word.substr(taken, longestToken_));
        const auto [id, length] = findLongest(continuation, prefix_.size());
        if (length == 0) return false;
        tokens.add(id, taken, taken + length - prefix_.size());
        taken += length - prefix_.size();
    }
    return true;
}

void WordPieceModel::encode(const Pieces& pieces, Tokens& tokens) const {
    std::string continuation;
    for (std::size_t i = 0; i < pieces.size(); ++i) {
        const TracedView word = pieces[i];
        tokens.startWord(word);
        if (spell(word.text, continuation, tokens)) continue;
        tokens.restartWord();
        tokens.add(unknown_, 0, word.text.size());
    }
}

}  // namespace keel::formats
