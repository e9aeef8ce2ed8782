#include "Chat/Jinja/Characters.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <string>

namespace keel::jinja {
namespace {

constexpr char32_t dottedCapitalI = 0x130;
constexpr char32_t capitalSigma = 0x3A3;

const utf8proc_property_t& propertiesOf(char32_t code) noexcept {
    return *utf8proc_get_property(static_cast<utf8proc_int32_t>(code));
}

bool isWithin(char32_t code, utf8proc_category_t first, utf8proc_category_t last) noexcept {
    const auto category = propertiesOf(code).category;
    return first <= category && category <= last;
}

char32_t mapped(utf8proc_int32_t (*map)(utf8proc_int32_t), char32_t code) noexcept {
    return static_cast<char32_t>(map(static_cast<utf8proc_int32_t>(code)));
}

std::u32string decomposed(char32_t code, int options) {
    Budget::spend(2);
    std::array<utf8proc_int32_t, 32> codes{};
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), codes.data(), codes.size(),
                                               static_cast<utf8proc_option_t>(options), nullptr);
    return {codes.begin(), codes.begin() + std::max<utf8proc_ssize_t>(count, 0)};
}

/// Letters such as ß and ﬁ have no capital of their own, and take those of the letters that they fold to.
std::u32string capitalOf(char32_t code, bool startsWord) {
    const auto map = startsWord ? utf8proc_totitle : utf8proc_toupper;
    std::u32string letters = decomposed(code, UTF8PROC_CASEFOLD);
    const bool hasTitle = code != U'ß' && (mapped(map, code) != code || !isLower(code));
    if (letters.size() < 2 || isUpper(code) || (startsWord && hasTitle)) return {mapped(map, code)};
    for (char32_t& letter : letters) {
        letter = mapped(utf8proc_toupper, letter);
        if (startsWord && isUpper(letter)) break;
    }
    return letters;
}

std::u32string smallOf(char32_t code, bool endsWord) {
    if (code == dottedCapitalI) return U"i\u0307";
    return {code == capitalSigma && endsWord ? U'ς' : mapped(utf8proc_tolower, code)};
}

/// What one character becomes: Lower, Upper, Title or Folded.
Case caseFor(char32_t code, Case wanted, bool isFirst, bool followsCased) {
    switch (wanted) {
        case Case::Capitalized: return isFirst ? Case::Title : Case::Lower;
        case Case::Title: return followsCased ? Case::Lower : Case::Title;
        case Case::Swapped: return isLower(code) ? Case::Upper : Case::Lower;
        default: return wanted;
    }
}

bool continuesCharacter(char byte) noexcept {
    return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80;
}

}  // namespace

bool isSpace(char32_t code) noexcept {
    const utf8proc_property_t& properties = propertiesOf(code);
    return properties.category == UTF8PROC_CATEGORY_ZS || properties.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           properties.bidi_class == UTF8PROC_BIDI_CLASS_B || properties.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

bool isLetter(char32_t code) noexcept {
    return isWithin(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool isDecimal(char32_t code) noexcept {
    return propertiesOf(code).category == UTF8PROC_CATEGORY_ND;
}

bool isDigit(char32_t code) {
    if (propertiesOf(code).category != UTF8PROC_CATEGORY_NO) return isDecimal(code);
    const std::u32string plain = decomposed(code, UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT);  // As ² is a form of 2.
    return std::ranges::count_if(plain, isDecimal) == 1 && plain.find(U'\u2044') == std::u32string::npos;
}

bool isNumeric(char32_t code) noexcept {
    return isWithin(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool isAlphanumeric(char32_t code) noexcept {
    return isLetter(code) || isNumeric(code);
}

bool isPrintable(char32_t code) noexcept {
    return code == ' ' || isWithin(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool isLower(char32_t code) noexcept {
    return propertiesOf(code).category == UTF8PROC_CATEGORY_LL || utf8proc_islower(static_cast<int>(code)) != 0;
}

bool isUpper(char32_t code) noexcept {
    return propertiesOf(code).category == UTF8PROC_CATEGORY_LU || utf8proc_isupper(static_cast<int>(code)) != 0;
}

bool isCased(char32_t code) noexcept {
    return isLower(code) || isUpper(code) || propertiesOf(code).category == UTF8PROC_CATEGORY_LT;
}

std::size_t countCharacters(std::string_view text) {
    Budget::spend(1 + text.size() / 16);
    return text.size() - static_cast<std::size_t>(std::ranges::count_if(text, continuesCharacter));
}

std::size_t offsetOfCharacter(std::string_view text, std::int64_t index) {
    const std::size_t start = index < 0 ? text.size() : 0;
    std::size_t offset = start;
    for (; index > 0 && offset < text.size(); --index) {
        while (++offset < text.size() && continuesCharacter(text[offset])) {
        }
    }
    for (; index < 0 && offset > 0; ++index) {
        while (--offset > 0 && continuesCharacter(text[offset])) {
        }
    }
    Budget::spendOnCharacters(std::max(start, offset) - std::min(start, offset));
    return offset;
}

Text changeCase(const Text& text, Case wanted) {
    const std::string_view bytes = text.view();
    Text changed;
    bool followsCased = false;
    forEachCharacter(bytes, [&](char32_t code, std::size_t offset, std::size_t length) {
        const std::string_view rest = bytes.substr(offset + length);
        const bool endsWord = followsCased && (rest.empty() || !isCased(formats::firstCharacter(rest).code));
        std::u32string letters;
        switch (caseFor(code, wanted, offset == 0, followsCased)) {
            case Case::Lower: letters = smallOf(code, endsWord); break;
            case Case::Upper: letters = capitalOf(code, false); break;
            case Case::Title: letters = capitalOf(code, true); break;
            default: letters = decomposed(code, UTF8PROC_CASEFOLD); break;
        }
        std::string spelling;
        for (const char32_t letter : letters) formats::appendUtf8(spelling, letter);
        Budget::spend(2);
        changed.append(spelling, text.origins()[offset]);
        followsCased = isCased(code);
    });
    return changed;
}

}  // namespace keel::jinja
