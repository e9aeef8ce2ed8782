#pragma once

#include <cstddef>
#include <string_view>

#include "Formats/Tokenizer/Traced.h"

// Characters as the tokenizers library sees them. All text here is valid UTF-8.
namespace keel::formats {

bool isSpace(char32_t code) noexcept;
/// The \w of Unicode 16: letters, marks, digits, letter-like numbers, connectors, joiners and enclosed letters.
bool isWordCharacter(char32_t code) noexcept;
/// The CJK ideographs that BERT makes words of their own.
bool isIdeograph(char32_t code) noexcept;

// For the next three the library has the tables of Unicode 8.

/// Control, format and private-use characters.
bool isControl(char32_t code) noexcept;
/// This includes the symbols of ASCII, such as $.
bool isPunctuation(char32_t code) noexcept;
bool isNonspacingMark(char32_t code) noexcept;

// For the next two, and for normal forms, it has those of Unicode 9.

bool isMark(char32_t code) noexcept;
/// If so, the character is neither decomposed nor reordered, and nothing composes with it or across it.
bool isUnknownToNormalForms(char32_t code) noexcept;

std::string_view withoutLeadingSpace(std::string_view text) noexcept;
std::string_view withoutTrailingSpace(std::string_view text) noexcept;

/// The bytes of the extended grapheme cluster that non-empty text starts with.
std::size_t graphemeLength(std::string_view text) noexcept;

/// Lowercases each character by itself, as the library's normalizers do.
TracedText lowercaseCharacters(TracedView text);

}  // namespace keel::formats
