#include "Formats/Tokenizer/Unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <span>

#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

struct Range {
    char32_t first;
    char32_t last;
};

bool contains(std::span<const Range> sorted, char32_t code) {
    if (code < sorted.front().first) return false;
    const auto range = std::ranges::lower_bound(sorted, code, {}, &Range::last);
    return range != sorted.end() && range->first <= code;
}

// utf8proc has Unicode 17. The library's tables lack every mark, punctuation mark, format character and decomposition
// in these ranges. Benchmarks/peer_tokenizers.py --sweep checks them.
// clang-format off
constexpr auto afterUnicode9 = std::to_array<Range>({
    {0x061D, 0x061D}, {0x07FD, 0x07FD}, {0x0890, 0x08D3}, {0x08E2, 0x08E2}, {0x09FD, 0x09FE}, {0x0A76, 0x0A76},
    {0x0AFA, 0x0AFF}, {0x0B55, 0x0B55}, {0x0C04, 0x0C3C}, {0x0C77, 0x0C77}, {0x0C84, 0x0C84}, {0x0CF3, 0x0D00},
    {0x0D3B, 0x0D3C}, {0x0D81, 0x0D81}, {0x0EBA, 0x0EBA}, {0x0ECE, 0x0ECE}, {0x1715, 0x1715}, {0x180F, 0x180F},
    {0x1ABF, 0x1AEB}, {0x1B4E, 0x1B4F}, {0x1B7D, 0x1B7F}, {0x1CF7, 0x1CF7}, {0x1DF6, 0x1DFA}, {0x2E43, 0x2E5D},
    {0x32FF, 0x32FF}, {0xA7F1, 0xA7F4}, {0xA82C, 0xA82C}, {0xA8FF, 0xA8FF}, {0xAB69, 0xAB69}, {0x105C9, 0x107BA},
    {0x10D24, 0x10F89}, {0x11070, 0x11074}, {0x110C2, 0x110CD}, {0x11145, 0x11146}, {0x111CE, 0x111CF},
    {0x11241, 0x11241}, {0x1133B, 0x1133B}, {0x11383, 0x113E2}, {0x1144B, 0x1145E}, {0x11660, 0x1166C},
    {0x116B9, 0x116B9}, {0x1182C, 0x11BE1}, {0x11C41, 0x11C71}, {0x11D31, 0x11FFF}, {0x12FF1, 0x12FF2},
    {0x13430, 0x13455}, {0x1611E, 0x1612F}, {0x16D67, 0x16F4F}, {0x16F7F, 0x16F87}, {0x16FE2, 0x16FF1},
    {0x1CCD6, 0x1CF46}, {0x1E030, 0x1E6F5}, {0x1E95E, 0x1E95F}, {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9},
});
constexpr auto marksOfUnicode9 = std::to_array<Range>({
    {0x08D4, 0x08E1}, {0x1DFB, 0x1DFB}, {0xA8C5, 0xA8C5}, {0x1123E, 0x1123E}, {0x11438, 0x11446}, {0x11C30, 0x11CB6},
    {0x1E000, 0x1E02A}, {0x1E944, 0x1E94A},
});
// Its patterns lack the letters, marks and digits in these.
constexpr auto wordsOfUnicode17 = std::to_array<Range>({
    {0x088F, 0x088F}, {0x0C5C, 0x0C5C}, {0x0CDC, 0x0CDC}, {0x1ACF, 0x1AEB}, {0xA7CE, 0xA7CF}, {0xA7D2, 0xA7D2},
    {0xA7D4, 0xA7D4}, {0xA7F1, 0xA7F1}, {0x10940, 0x10959}, {0x10EC5, 0x10EC7}, {0x10EFA, 0x10EFB}, {0x11B60, 0x11B67},
    {0x11DB0, 0x11DE9}, {0x16EA0, 0x16ED3}, {0x16FF2, 0x16FF6}, {0x187F8, 0x187FF}, {0x18D09, 0x18DF2},
    {0x1E6C0, 0x1E6FF}, {0x2B73A, 0x2B73F}, {0x2CEA2, 0x2CEAD}, {0x323B0, 0x33479},
});
// clang-format on

constexpr auto enclosedLetters =
    std::to_array<Range>({{0x24B6, 0x24E9}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189}});

utf8proc_category_t categoryOf(char32_t code) {
    return utf8proc_category(static_cast<utf8proc_int32_t>(code));
}

bool inCategories(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
    const utf8proc_category_t category = categoryOf(code);
    return category >= first && category <= last;
}

/// In Unicode 8, for the categories of marks, punctuation and controls. A few characters have changed theirs since.
bool wasInCategories(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
    utf8proc_category_t category = categoryOf(code);
    if (code == 0x166D || code == 0x111C9) category = UTF8PROC_CATEGORY_PO;
    if (code == 0x1734 || code == 0x1171E) category = UTF8PROC_CATEGORY_MN;
    if (code == 0x1885 || code == 0x1886 || code == 0xA9BD) return false;
    return category >= first && category <= last && !contains(afterUnicode9, code) && !contains(marksOfUnicode9, code);
}

template <class Predicate>
std::string_view dropLeading(std::string_view text, Predicate drops) {
    while (!text.empty() && drops(firstCharacter(text).code)) text.remove_prefix(firstCharacter(text).length);
    return text;
}

template <class Predicate>
std::string_view dropTrailing(std::string_view text, Predicate drops) {
    while (!text.empty() && drops(lastCharacter(text).code)) text.remove_suffix(lastCharacter(text).length);
    return text;
}

}  // namespace

bool isSpace(char32_t code) noexcept {
    if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
    return code == 0x85 || inCategories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool isWordCharacter(char32_t code) noexcept {
    if (contains(wordsOfUnicode17, code)) return false;
    return inCategories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) || categoryOf(code) == UTF8PROC_CATEGORY_PC ||
           code == 0x200C || code == 0x200D || contains(enclosedLetters, code);
}

bool isIdeograph(char32_t code) noexcept {
    // The library starts Extension E at U+2B920, which is 256 characters late.
    static constexpr auto blocks = std::to_array<Range>({{0x3400, 0x4DBF},
                                                         {0x4E00, 0x9FFF},
                                                         {0xF900, 0xFAFF},
                                                         {0x20000, 0x2A6DF},
                                                         {0x2A700, 0x2B81F},
                                                         {0x2B920, 0x2CEAF},
                                                         {0x2F800, 0x2FA1F}});
    return contains(blocks, code);
}

bool isControl(char32_t code) noexcept {
    return wasInCategories(code, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO);
}

bool isPunctuation(char32_t code) noexcept {
    if (code < 0x80) return inCategories(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_SO);
    return wasInCategories(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
}

bool isNonspacingMark(char32_t code) noexcept {
    return wasInCategories(code, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_MN);
}

bool isMark(char32_t code) noexcept {
    if (code == 0x1CF2 || code == 0x1CF3) return true;  // These two have since become letters.
    return inCategories(code, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME) && !contains(afterUnicode9, code) &&
           code != 0x111C9;
}

bool isUnknownToNormalForms(char32_t code) noexcept {
    return contains(afterUnicode9, code);
}

std::string_view withoutLeadingSpace(std::string_view text) noexcept {
    return dropLeading(text, isSpace);
}

std::string_view withoutTrailingSpace(std::string_view text) noexcept {
    return dropTrailing(text, isSpace);
}

std::size_t graphemeLength(std::string_view text) noexcept {
    Utf8Character last = firstCharacter(text);
    std::size_t length = last.length;
    for (utf8proc_int32_t state = 0; length < text.size(); length += last.length) {
        const auto before = static_cast<utf8proc_int32_t>(last.code);
        last = firstCharacter(text.substr(length));
        if (utf8proc_grapheme_break_stateful(before, static_cast<utf8proc_int32_t>(last.code), &state)) break;
    }
    return length;
}

TracedText lowercaseCharacters(TracedView text) {
    TracedText lower = rewriteBeyondAscii(text, [](char32_t code, std::string& out) {
        appendUtf8(out, static_cast<char32_t>(utf8proc_tolower(static_cast<utf8proc_int32_t>(code))));
        if (code == U'İ') out += "\u0307";  // The only character that becomes two.
    });
    for (char& byte : lower.text) byte = static_cast<char>(byte >= 'A' && byte <= 'Z' ? byte - 'A' + 'a' : byte);
    return lower;
}

}  // namespace keel::formats
