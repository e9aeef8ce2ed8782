#pragma once

#include <optional>
#include <string>
#include <string_view>

// Byte-level vocabularies write each of the 256 bytes as one visible character: a space is "Ġ". Those with a byte
// fallback have a token for each, such as "<0x0A>".
namespace keel::formats {

/// The character for a byte, in UTF-8.
std::string_view spellByte(char byte) noexcept;

/// The bytes that a token spells. A token with any other character in it stands for its own text.
std::string unspellBytes(std::string_view token);

/// The fallback token for a byte.
std::string byteToken(char byte);
/// The byte that a fallback token stands for.
std::optional<char> parseByteToken(std::string_view token) noexcept;

}  // namespace keel::formats
