module;

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/CharacterCounter.h"

module Keel.Models;

import :PlacedText;

namespace keel {

PlacedText::PlacedText(std::string_view text, std::vector<PlacedToken> tokens, std::size_t promptBytes)
    : text_(text), tokens_(std::move(tokens)) {
    CharacterCounter characters{text};
    for (PlacedToken& token : tokens_) {
        if (promptBytes > 0 && token.range.end <= promptBytes) token = {.id = token.id};
        for (std::size_t* const edge : {&token.range.begin, &token.range.end}) *edge -= std::min(*edge, promptBytes);
        characters_.push_back({characters.before(token.range.begin), characters.before(token.range.end)});
    }
}

}  // namespace keel
