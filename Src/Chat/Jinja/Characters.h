/// Characters as Python sees them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "Chat/Jinja/Budget.h"
#include "Chat/Jinja/Text.h"
#include "Formats/Support/Utf8.h"

namespace keel::jinja {

bool isSpace(char32_t code) noexcept;
bool isLetter(char32_t code) noexcept;
bool isDecimal(char32_t code) noexcept;
bool isDigit(char32_t code);
bool isNumeric(char32_t code) noexcept;
bool isAlphanumeric(char32_t code) noexcept;
bool isPrintable(char32_t code) noexcept;
bool isLower(char32_t code) noexcept;
bool isUpper(char32_t code) noexcept;
bool isCased(char32_t code) noexcept;

/// Calls `visit(code, offset, bytes)` for each character.
template <class Visit>
void forEachCharacter(std::string_view text, Visit visit) {
    Budget::spendOnCharacters(text.size());
    for (std::size_t offset = 0; offset < text.size();) {
        const formats::Utf8Character character = formats::firstCharacter(text.substr(offset));
        visit(character.code, offset, std::size_t{character.length});
        offset += character.length;
    }
}

std::size_t countCharacters(std::string_view text);
/// Where the character with this index starts. A negative one counts from the end, and neither goes outside the text.
std::size_t offsetOfCharacter(std::string_view text, std::int64_t index);

enum class Case : std::uint8_t { Lower, Upper, Capitalized, Title, Swapped, Folded };

Text changeCase(const Text& text, Case wanted);

}  // namespace keel::jinja
