#include "Formats/Tokenizer/AddedTokens.h"

#include <algorithm>
#include <map>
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

std::vector<AddedToken> readAddedTokens(const JsonValue& list, const Vocabulary& vocabulary,
                                        const Normalizer& normalize) {
    if (!list.exists()) return {};
    std::map<std::string_view, AddedToken> byContent;
    auto nextFree = static_cast<TokenId>(vocabulary.size());
    for (const JsonValue& entry : list.elements()) {
        const std::string_view content = entry["content"].text();
        if (content.empty()) continue;

        // The tokenizers library works the id out in this way, and ignores the one in the file.
        const auto earlier = byContent.find(content);
        const TokenId id =
            earlier != byContent.end() ? earlier->second.id : vocabulary.find(content).value_or(nextFree);
        nextFree = std::max(nextFree, id + 1);
        if (readTokenId(entry["id"]) != id) {
            entry["id"].expected(std::to_string(id) + ", the id that the tokenizers library gives " + quote(content));
        }

        const bool special = entry["special"].boolean(false);
        const bool normalized = entry["normalized"].boolean(!special);
        byContent[content] = {.content = std::string{content},
                              .text = normalized ? normalize(content) : std::string{content},
                              .id = id,
                              .special = special,
                              .normalized = normalized,
                              .singleWord = entry["single_word"].boolean(false),
                              .stripsLeft = entry["lstrip"].boolean(false),
                              .stripsRight = entry["rstrip"].boolean(false)};
    }
    std::vector<AddedToken> tokens;
    tokens.reserve(byContent.size());
    for (auto& [content, token] : byContent) tokens.push_back(std::move(token));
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

void AddedTokenFinder::split(std::string_view text, bool matchSpecial, std::vector<TokenId>& ids,
                             const std::function<void(std::string_view)>& between) const {
    std::size_t taken = 0;
    for (std::size_t at = tokens_.empty() ? text.size() : 0; at < text.size();) {
        const bool mayStart = firstBytes_[static_cast<unsigned char>(text[at])];
        const AddedToken* const token = mayStart ? longestAtStart(text.substr(at)) : nullptr;
        if (token == nullptr) {
            ++at;
            continue;
        }
        const std::size_t begin = std::exchange(at, at + token->text.size());
        if (token->special && !matchSpecial) continue;
        if (token->singleWord && touchesWord(text.substr(0, begin), text.substr(at))) continue;

        // As in the tokenizers library, the search goes on inside white space that the last token has swallowed.
        std::string_view before = begin > taken ? text.substr(taken, begin - taken) : "";
        if (token->stripsLeft) before = withoutTrailingSpace(before);
        if (!before.empty()) between(before);
        const std::size_t end = token->stripsRight ? text.size() - withoutLeadingSpace(text.substr(at)).size() : at;
        if (!token->stripsLeft || end > taken) ids.push_back(token->id);
        taken = end;
    }
    if (taken < text.size()) between(text.substr(taken));
}

}  // namespace keel::formats
