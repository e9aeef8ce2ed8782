#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace keel::formats {

struct Utf8Character {
    enum class State : std::uint8_t { Valid, Invalid, Unfinished };

    char32_t code = 0;
    std::uint8_t length = 1;  ///< Unless valid, the bytes that one U+FFFD stands for: Unicode's "maximal subpart".
    State state = State::Valid;
};

/// The character that non-empty bytes start with.
constexpr Utf8Character firstCharacter(std::string_view bytes) noexcept {
    using enum Utf8Character::State;
    const auto lead = static_cast<unsigned char>(bytes[0]);
    if (lead < 0x80) return {lead, 1, Valid};
    if (lead < 0xC2 || lead > 0xF4) return {0, 1, Invalid};

    // The range of the second byte rules out overlong forms, surrogates and codes past U+10FFFF.
    unsigned low = 0x80;
    unsigned high = 0xBF;
    switch (lead) {
        case 0xE0: low = 0xA0; break;
        case 0xED: high = 0x9F; break;
        case 0xF0: low = 0x90; break;
        case 0xF4: high = 0x8F; break;
        default: break;
    }
    const std::uint8_t length = 2 + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
    char32_t code = lead & (0x7FU >> length);
    for (std::uint8_t i = 1; i < length; ++i, low = 0x80, high = 0xBF) {
        if (i == bytes.size()) return {0, i, Unfinished};
        const auto byte = static_cast<unsigned char>(bytes[i]);
        if (byte < low || byte > high) return {0, i, Invalid};
        code = code << 6 | (byte & 0x3FU);
    }
    return {code, length, Valid};
}

constexpr bool isOneCharacter(std::string_view text) noexcept {
    return !text.empty() && firstCharacter(text).length == text.size();
}

constexpr bool startsCharacter(char byte) noexcept {
    return (byte & 0xC0) != 0x80;
}

/// Of valid text.
std::size_t countCharacters(std::string_view text) noexcept;

/// The character that non-empty, valid text ends with.
Utf8Character lastCharacter(std::string_view text) noexcept;

void appendUtf8(std::string& text, char32_t code);

/// How many bytes at the start are ASCII.
std::size_t asciiLength(std::string_view bytes) noexcept;

/// The offset of the first byte that is not part of a whole character.
std::optional<std::size_t> findInvalidUtf8(std::string_view bytes) noexcept;

/// How many bytes at the end are the start of a character that more bytes could complete.
std::size_t unfinishedUtf8(std::string_view bytes) noexcept;

/// Puts U+FFFD in place of whatever is not a whole character.
std::string repairUtf8(std::string_view bytes);

}  // namespace keel::formats
