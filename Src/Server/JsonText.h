/// Answers are written as text, with no tree between: one is made for every token that is streamed.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace keel::server {

/// As a JSON string. Bytes that are not UTF-8 become U+FFFD.
std::string quote(std::string_view text);

/// Adds to a list whose entries have commas between them.
void addEntry(std::string& list, std::string_view entry);

/// What `write` makes of each of the values, with commas between.
template <class Values, class Write>
std::string listOf(const Values& values, Write write) {
    std::string list;
    for (const auto& value : values) addEntry(list, write(value));
    return list;
}

/// For an answer: the prefix and 24 random digits.
std::string newId(std::string_view prefix);

std::int64_t unixSeconds();

}  // namespace keel::server
