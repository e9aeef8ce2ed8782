#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "Chat/Replies/ReplyFormat.h"

namespace keel::chat {

struct ParsedCall {
    std::string id;  ///< Nine letters and digits, since Mistral's templates take no other.
    std::string name;
    std::string arguments;  ///< A JSON object.

    bool operator==(const ParsedCall&) const = default;
};

struct ParsedReply {
    std::string text;
    std::string reasoning;
    std::vector<ParsedCall> calls;

    bool operator==(const ParsedReply&) const = default;
};

/// Sorts a reply into text, reasoning and calls as it arrives, in linear time. How it is split makes no difference.
/// What only looks like a call, or is damaged or cut off, comes back as text.
class ReplyParser {
public:
    /// With the default rules, all is text. The seed decides the calls' ids.
    explicit ReplyParser(ReplyRules rules = {}, std::uint64_t seed = 0);
    ReplyParser(ReplyParser&&) noexcept;
    ReplyParser& operator=(ReplyParser&&) noexcept;
    ~ReplyParser();

    /// Whether a special token with this text should be pushed. The others should be dropped.
    bool isMarker(std::string_view token) const;

    /// Takes whole characters of UTF-8, and returns what is new.
    ParsedReply push(std::string_view text);
    /// Returns what was held back.
    ParsedReply finish();

private:
    class State;
    std::unique_ptr<State> state_;
};

}  // namespace keel::chat
