/// Takes JSON apart as text. That keeps numbers and the order of keys as they were written, at any depth.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace keel::chat {

inline constexpr std::string_view whitespace = " \t\n\r";

inline bool isWhitespace(char byte) {
    return whitespace.find(byte) != std::string_view::npos;
}
std::string_view trimmed(std::string_view text);
/// How many bytes at the end of a text could be the start of a marker, or are all of it.
std::size_t overlap(std::string_view text, std::string_view marker);

/// Of a valid array, its items. Of a valid object, its keys and values in turn.
std::vector<std::string_view> partsOf(std::string_view json);
/// Nothing unless valid JSON is an object with this key.
std::optional<std::string_view> memberOf(std::string_view json, std::string_view key);

/// Nothing unless this is a JSON string.
std::optional<std::string> stringOf(std::string_view json);
std::string toJsonString(std::string_view text);

}  // namespace keel::chat
