#include "Formats/Tokenizer/ByteSpelling.h"

#include <array>
#include <charconv>
#include <cstddef>

#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

/// GPT-2's bytes_to_unicode. Visible Latin-1 characters stand for themselves. The other 68 bytes take the characters
/// from U+0100 on, in order.
struct Alphabet {
    std::array<std::array<char, 2>, 256> spellings{};
    std::array<std::optional<char>, 256 + 68> bytes{};

    constexpr Alphabet() {
        unsigned nextStandIn = 0x100;
        for (unsigned byte = 0; byte < 256; ++byte) {
            const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
            const unsigned code = visible ? byte : nextStandIn++;
            bytes[code] = static_cast<char>(byte);
            if (code < 0x80) {
                spellings[byte] = {static_cast<char>(code), '\0'};
            } else {
                spellings[byte] = {static_cast<char>(0xC0 | code >> 6), static_cast<char>(0x80 | (code & 0x3F))};
            }
        }
    }
};

constexpr Alphabet alphabet;

}  // namespace

std::string_view spellByte(char byte) noexcept {
    const auto& spelling = alphabet.spellings[static_cast<unsigned char>(byte)];
    return {spelling.data(), spelling[1] == '\0' ? 1U : 2U};
}

std::string unspellBytes(std::string_view token) {
    std::string bytes;
    for (std::string_view rest = token; !rest.empty();) {
        const Utf8Character character = firstCharacter(rest);
        const auto byte = character.code < alphabet.bytes.size() ? alphabet.bytes[character.code] : std::nullopt;
        if (!byte) return std::string{token};
        bytes += *byte;
        rest.remove_prefix(character.length);
    }
    return bytes;
}

std::string byteToken(char byte) {
    constexpr std::string_view digits = "0123456789ABCDEF";
    return {'<', '0', 'x', digits[byte >> 4 & 0xF], digits[byte & 0xF], '>'};
}

std::optional<char> parseByteToken(std::string_view token) noexcept {
    if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
    unsigned char byte = 0;
    if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
    return static_cast<char>(byte);
}

}  // namespace keel::formats
