module;

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

module Keel.Models;

import :PlacedText;

namespace keel {

PlacedText::PlacedText(std::string_view text, std::vector<PlacedToken> tokens, std::size_t promptBytes)
    : text_(text), tokens_(std::move(tokens)) {
    // Tokens come nearly in order, so each count goes on from the last.
    auto charactersBefore = [text, at = std::size_t{0}, count = std::size_t{0}](std::size_t byte) mutable {
        const auto startsOne = [&] { return (static_cast<unsigned char>(text[at]) & 0xC0U) != 0x80; };
        for (; at < byte; ++at) count += startsOne() ? 1 : 0;
        while (at > byte) {
            --at;
            count -= startsOne() ? 1 : 0;
        }
        return count;
    };
    for (PlacedToken& token : tokens_) {
        if (promptBytes > 0 && token.range.end <= promptBytes) token = {.id = token.id};
        for (std::size_t* const edge : {&token.range.begin, &token.range.end}) *edge -= std::min(*edge, promptBytes);
        characters_.push_back({charactersBefore(token.range.begin), charactersBefore(token.range.end)});
    }
}

}  // namespace keel
