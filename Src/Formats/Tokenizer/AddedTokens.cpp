#include "Formats/Tokenizer/AddedTokens.h"

#include <algorithm>
#include <span>
#include <utility>

#include "Formats/Support/File.h"
#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/Unicode.h"

namespace keel::formats {
namespace {

bool touchesWord(std::string_view before, std::string_view after) {
    return (!before.empty() && isWordCharacter(lastCharacter(before).code)) ||
           (!after.empty() && isWordCharacter(firstCharacter(after).code));
}

}  // namespace

AddedToken readAddedToken(const JsonValue& json, bool special) {
    if (!json.isObject()) return {.content = std::string{json.text()}, .special = special, .normalized = !special};
    special |= json["special"].boolean(false);
    return {.content = std::string{json["content"].text()},
            .special = special,
            .normalized = json["normalized"].boolean(!special),
            .singleWord = json["single_word"].boolean(false),
            .stripsLeft = json["lstrip"].boolean(false),
            .stripsRight = json["rstrip"].boolean(false)};
}

AddedTokenList::AddedTokenList(const JsonValue& list, const Vocabulary& vocabulary)
    : nextFree_(static_cast<TokenId>(vocabulary.size())) {
    if (!list.exists()) return;
    for (const JsonValue& entry : list.elements()) {
        const std::string_view content = entry["content"].text();
        add(readAddedToken(entry), vocabulary);
        // The tokenizers library ignores the id in the file.
        if (const auto id = find(content); id && readTokenId(entry["id"]) != *id) {
            entry["id"].expected(std::to_string(*id) + ", the id that the tokenizers library gives " + quote(content));
        }
    }
}

void AddedTokenList::add(AddedToken token, const Vocabulary& vocabulary) {
    if (token.content.empty()) return;
    const auto [place, isNew] = byContent_.try_emplace(token.content);
    AddedToken& entry = place->second;
    token.id = isNew ? vocabulary.find(token.content).value_or(nextFree_) : entry.id;
    token.special |= entry.special;
    nextFree_ = std::max(nextFree_, token.id + 1);
    entry = std::move(token);
}

std::optional<TokenId> AddedTokenList::find(std::string_view content) const {
    const auto found = byContent_.find(content);
    return found != byContent_.end() ? std::optional{found->second.id} : std::nullopt;
}

std::vector<AddedToken> AddedTokenList::tokens(const Normalizer& normalize) const {
    std::vector<AddedToken> tokens;
    tokens.reserve(byContent_.size());
    for (const auto& [content, token] : byContent_) {
        tokens.emplace_back(token).text = token.normalized ? normalize(content) : content;
    }
    return tokens;
}

AddedTokenFinder::AddedTokenFinder(const std::vector<AddedToken>& tokens, bool normalized) {
    for (const AddedToken& token : tokens) {
        if (token.normalized != normalized || token.text.empty()) continue;
        tokens_.push_back(token);
        firstBytes_.set(static_cast<unsigned char>(token.text.front()));
    }
    std::ranges::sort(tokens_, {}, &AddedToken::text);
}

const AddedToken* AddedTokenFinder::longestAtStart(std::string_view text) const {
    // Each byte narrows the sorted tokens to those that go on as the text does. One that ends there sorts first.
    const AddedToken* longest = nullptr;
    std::span candidates{tokens_};
    for (std::size_t i = 0; i < text.size() && !candidates.empty(); ++i) {
        const auto byteOf = [i](const AddedToken& token) {
            return i < token.text.size() ? static_cast<unsigned char>(token.text[i]) : -1;
        };
        candidates = std::ranges::equal_range(candidates, int{static_cast<unsigned char>(text[i])}, {}, byteOf);
        if (!candidates.empty() && candidates.front().text.size() == i + 1) longest = &candidates.front();
    }
    return longest;
}

void AddedTokenFinder::split(TracedView source, const SpecialTest& counts, Tokens& tokens,
                             const std::function<void(TracedView)>& between) const {
    const std::string_view text = source.text;
    std::size_t taken = 0;
    for (std::size_t at = tokens_.empty() ? text.size() : 0; at < text.size();) {
        const bool mayStart = firstBytes_[static_cast<unsigned char>(text[at])];
        const AddedToken* const token = mayStart ? longestAtStart(text.substr(at)) : nullptr;
        if (token == nullptr) {
            ++at;
            continue;
        }
        const std::size_t begin = std::exchange(at, at + token->text.size());
        if (token->special && !counts(text.substr(begin, at - begin))) continue;
        if (token->singleWord && touchesWord(text.substr(0, begin), text.substr(at))) continue;

        // As in the tokenizers library, the search goes on inside white space that the last token has swallowed.
        std::string_view before = begin > taken ? text.substr(taken, begin - taken) : "";
        if (token->stripsLeft) before = withoutTrailingSpace(before);
        if (!before.empty()) between(source.narrowedTo(before));
        const std::size_t start = token->stripsLeft ? taken + before.size() : begin;
        const std::size_t end = token->stripsRight ? text.size() - withoutLeadingSpace(text.substr(at)).size() : at;
        if (end > start) {
            tokens.startWord(source.substr(start, end - start));
            tokens.addVerbatim(token->id, 0, end - start);
        }
        taken = end;
    }
    if (taken < text.size()) between(source.substr(taken));
}

}  // namespace keel::formats
