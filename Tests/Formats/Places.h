#pragma once

#include <cstdint>
#include <vector>

namespace keel::test {

/// Each token's first byte, end and word in turn, as the fixtures have them. No word is -1.
template <class PlacedTokens>
std::vector<std::int64_t> placesOf(const PlacedTokens& tokens) {
    std::vector<std::int64_t> places;
    for (const auto& [id, range, word] : tokens) {
        places.push_back(static_cast<std::int64_t>(range.begin));
        places.push_back(static_cast<std::int64_t>(range.end));
        places.push_back(word ? static_cast<std::int64_t>(*word) : -1);
    }
    return places;
}

}  // namespace keel::test
