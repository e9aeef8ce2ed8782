#include "Formats/Tokenizer/AddedTokens.h"

#include <utf8proc.h>

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "Formats/Support/File.h"
#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

bool inCategories(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
    const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
    return category >= first && category <= last;
}

bool isSpace(char32_t code) {
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           inCategories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

/// Unicode's \w: letters, marks, digits, letter-like numbers, connectors, joiners and enclosed letters.
bool isWordCharacter(char32_t code) {
    const auto within = [&](char32_t first, char32_t last) { return code >= first && code <= last; };
    return inCategories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
           inCategories(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PC) || within(0x200C, 0x200D) ||
           within(0x24B6, 0x24E9) || within(0x1F130, 0x1F149) || within(0x1F150, 0x1F169) || within(0x1F170, 0x1F189);
}

bool touchesWord(std::string_view before, std::string_view after) {
    return (!before.empty() && isWordCharacter(lastCharacter(before).code)) ||
           (!after.empty() && isWordCharacter(firstCharacter(after).code));
}

std::size_t leadingSpace(std::string_view text) {
    std::string_view rest = text;
    while (!rest.empty() && isSpace(firstCharacter(rest).code)) rest.remove_prefix(firstCharacter(rest).length);
    return text.size() - rest.size();
}

std::string_view withoutTrailingSpace(std::string_view text) {
    while (!text.empty() && isSpace(lastCharacter(text).code)) text.remove_suffix(lastCharacter(text).length);
    return text;
}

}  // namespace

std::vector<AddedToken> readAddedTokens(const Json& list, const Vocabulary& vocabulary, const Normalizer& normalize) {
    if (!list.exists()) return {};
    std::map<std::string_view, AddedToken> byContent;
    auto nextFree = static_cast<TokenId>(vocabulary.size());
    for (const Json& entry : list.elements()) {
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
        byContent[content] = {.text = normalized ? normalize(content) : std::string{content},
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
        if (token.normalized != normalized) continue;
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
    for (std::size_t at = 0; at < text.size();) {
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
        const std::size_t end = at + (token->stripsRight ? leadingSpace(text.substr(at)) : 0);
        if (!token->stripsLeft || end > taken) ids.push_back(token->id);
        taken = end;
    }
    if (taken < text.size()) between(text.substr(taken));
}

}  // namespace keel::formats
