#include "Formats/Tokenizer/CharacterMap.h"

#include <simdutf.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/Unicode.h"

namespace keel::formats {
namespace {

static_assert(std::endian::native == std::endian::little);

/// One place in a double array of darts-clone. It is a node, or else the value of the key that ends at a node.
struct Unit {
    static constexpr std::uint32_t valueFlag = 1U << 31;

    bool isValue() const noexcept { return (bits & valueFlag) != 0; }
    std::uint32_t value() const noexcept { return bits & ~valueFlag; }
    bool isNodeFor(unsigned char byte) const noexcept { return (bits & (valueFlag | 0xFF)) == byte; }
    bool endsKey() const noexcept { return (bits & 0x100) != 0; }
    /// A node's place XOR this is the place of its value, and XOR a byte as well, that of its child.
    std::uint32_t offset() const noexcept { return bits >> 10 << ((bits & 0x200) != 0 ? 8 : 0); }

    std::uint32_t bits;
};

std::string decodeBase64(const JsonValue& encoded) {
    const std::string_view text = encoded.text();
    std::string bytes(simdutf::maximal_binary_length_from_base64(text.data(), text.size()), '\0');
    const simdutf::result result = simdutf::base64_to_binary(text.data(), text.size(), bytes.data());
    if (result.error != simdutf::SUCCESS) encoded.fail("is not base64");
    bytes.resize(result.count);
    return bytes;
}

/// Notes how many characters each one of a replacement uses up. Spare ones of the old text go to the last written, so
/// as in the library, those that are removed before anything is written shift all later offsets.
void countUse(std::string_view old, std::string_view replacement, std::vector<int>& used) {
    const std::size_t before = countCharacters(old);
    const std::size_t after = countCharacters(replacement);
    for (std::size_t i = 0; i < after; ++i) used.push_back(i < before ? 1 : 0);
    if (before > after && !used.empty()) used.back() += static_cast<int>(before - after);
}

}  // namespace

CharacterMap::CharacterMap(const JsonValue& encoded) {
    const std::string bytes = decodeBase64(encoded);
    std::uint32_t trieBytes = 0;
    if (bytes.size() >= sizeof trieBytes) std::memcpy(&trieBytes, bytes.data(), sizeof trieBytes);
    if (trieBytes == 0 || trieBytes % sizeof(Unit) != 0 || trieBytes > bytes.size() - sizeof trieBytes) {
        encoded.fail("is not a table of replacements, or is one that was cut off");
    }
    trie_.resize(trieBytes / sizeof(Unit));
    std::memcpy(trie_.data(), &bytes[sizeof trieBytes], trieBytes);
    replacements_ = bytes.substr(sizeof trieBytes + trieBytes);
    check(encoded);
    for (unsigned char byte = 0; byte < 0x80; ++byte) {
        isKeptAscii_[byte] = byte != '\r' && !findReplacement(std::string(1, static_cast<char>(byte)));
    }
}

void CharacterMap::check(const JsonValue& encoded) const {
    if (findInvalidUtf8(replacements_)) encoded.fail("has replacements that are not UTF-8");
    for (std::size_t length = 0; const char byte : replacements_) {
        length = byte == '\0' ? 0 : length + 1;
        if (length > longestReplacement) {
            encoded.fail("has a replacement past the limit of " + std::to_string(longestReplacement) + " bytes");
        }
    }
    for (std::size_t place = 0; place < trie_.size(); ++place) {
        const Unit node{trie_[place]};
        if (node.isValue() || !node.endsKey()) continue;
        const std::size_t valuePlace = place ^ node.offset();
        const std::size_t start = valuePlace < trie_.size() ? Unit{trie_[valuePlace]}.value() : SIZE_MAX;
        if (start >= replacements_.size() || !startsCharacter(replacements_[start])) {
            encoded.fail("has a rule that leads to no replacement");
        }
    }
}

std::optional<std::string_view> CharacterMap::findReplacement(std::string_view text) const noexcept {
    std::size_t place = Unit{trie_[0]}.offset();
    for (const unsigned char byte : text) {
        place ^= byte;
        if (byte == 0 || place >= trie_.size()) break;
        const Unit node{trie_[place]};
        if (!node.isNodeFor(byte)) break;
        place ^= node.offset();
        if (node.endsKey()) return std::string_view{&replacements_[Unit{trie_[place]}.value()]};
    }
    return std::nullopt;
}

std::size_t CharacterMap::unchangedLength(std::string_view text) const noexcept {
    std::size_t length = 0;
    while (length < text.size() && isKeptAscii_[static_cast<unsigned char>(text[length])]) ++length;
    const bool lastMayTakeMark = length > 0 && length < text.size() && (text[length] & 0x80) != 0;
    return lastMayTakeMark ? length - 1 : length;
}

// A short grapheme is replaced whole if any start of it has a rule, even though that loses the rest. Any other is
// replaced character by character.
TracedText CharacterMap::operator()(TracedView source) const {
    constexpr std::size_t longestWholeGrapheme = 5;
    TracedText out;
    out.text.reserve(source.text.size());
    std::vector<int> used;
    const auto write = [&](std::string_view old, std::string_view replacement) {
        out.text += replacement;
        if (source.origins != nullptr) countUse(old, replacement, used);
    };
    for (std::string_view rest = source.text; !rest.empty();) {
        const std::size_t unchanged = unchangedLength(rest);
        std::string_view part = rest.substr(0, unchanged > 0 ? unchanged : graphemeLength(rest));
        rest.remove_prefix(part.size());
        if (unchanged > 0) {
            write(part, part);
        } else if (const auto whole = part.size() <= longestWholeGrapheme ? findReplacement(part) : std::nullopt) {
            write(part, *whole);
        } else {
            while (!part.empty()) {
                const std::string_view character = part.substr(0, firstCharacter(part).length);
                write(character, findReplacement(character).value_or(character));
                part.remove_prefix(character.size());
            }
        }
    }
    out.align(source, used);
    return out;
}

}  // namespace keel::formats
