#pragma once

#include <string>
#include <string_view>

// Byte-level vocabularies write each of the 256 bytes as one visible character: a space is "Ġ".
namespace keel::formats {

/// The character for a byte, in UTF-8.
std::string_view spellByte(char byte) noexcept;

/// The bytes that a token spells. A token with any other character in it stands for its own text.
std::string unspellBytes(std::string_view token);

}  // namespace keel::formats
