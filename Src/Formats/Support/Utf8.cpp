#include "Formats/Support/Utf8.h"

#include <simdutf.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

namespace keel::formats {

using enum Utf8Character::State;

std::size_t countCharacters(std::string_view text) noexcept {
    return std::ranges::count_if(text, startsCharacter);
}

Utf8Character lastCharacter(std::string_view text) noexcept {
    std::size_t start = text.size() - 1;
    while (start > 0 && !startsCharacter(text[start])) --start;
    return firstCharacter(text.substr(start));
}

void appendUtf8(std::string& text, char32_t code) {
    std::array<utf8proc_uint8_t, 4> bytes{};
    const auto length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
    for (const utf8proc_uint8_t byte : std::span{bytes}.first(length)) text += static_cast<char>(byte);
}

std::size_t asciiLength(std::string_view bytes) noexcept {
    std::size_t length = 0;
    for (std::uint64_t eight = 0; length + sizeof eight <= bytes.size(); length += sizeof eight) {
        std::memcpy(&eight, &bytes[length], sizeof eight);
        if ((eight & 0x8080808080808080) != 0) break;
    }
    while (length < bytes.size() && (bytes[length] & 0x80) == 0) ++length;
    return length;
}

std::optional<std::size_t> findInvalidUtf8(std::string_view bytes) noexcept {
    const simdutf::result result = simdutf::validate_utf8_with_errors(bytes.data(), bytes.size());
    return result.error == simdutf::SUCCESS ? std::nullopt : std::optional{result.count};
}

std::size_t unfinishedUtf8(std::string_view bytes) noexcept {
    for (std::size_t length = std::min<std::size_t>(3, bytes.size()); length > 0; --length) {
        if (firstCharacter(bytes.substr(bytes.size() - length)).state == Unfinished) return length;
    }
    return 0;
}

std::string repairUtf8(std::string_view bytes) {
    std::string text;
    while (const auto invalid = findInvalidUtf8(bytes)) {
        text.append(bytes.substr(0, *invalid)).append("\uFFFD");
        bytes.remove_prefix(*invalid + firstCharacter(bytes.substr(*invalid)).length);
    }
    return text.append(bytes);
}

}  // namespace keel::formats
