/// Answers are written as text, with no tree between: one is made for every token that is streamed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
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

/// JSON has no infinity, so a token that cannot come has OpenAI's number for that.
float finiteLogProb(float logProb) noexcept;

/// The members that name the model, and count the tokens that it read.
std::string modelAndUsage(std::string_view model, std::int64_t tokens);
/// An answer with an object for each input, which has the members that `membersOf` gives for its index.
std::string listAnswer(std::string_view object, std::size_t inputs,
                       const std::function<std::string(std::size_t)>& membersOf, std::string_view otherMembers);

/// For an answer: the prefix and 24 random digits.
std::string newId(std::string_view prefix);

std::int64_t unixSeconds();

}  // namespace keel::server
