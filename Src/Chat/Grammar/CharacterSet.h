#pragma once

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

namespace keel::chat {

/// A set of Unicode characters. It never holds a surrogate, since UTF-8 cannot.
class CharacterSet {
public:
    using Range = std::pair<char32_t, char32_t>;  ///< With both its ends.

    static constexpr char32_t last = 0x10FFFF;

    static CharacterSet between(char32_t low, char32_t high) {
        CharacterSet set;
        if (low < 0xD800) set.ranges_.emplace_back(low, std::min<char32_t>(high, 0xD7FF));
        if (high > 0xDFFF) set.ranges_.emplace_back(std::max<char32_t>(low, 0xE000), high);
        return set;
    }
    static CharacterSet all() { return between(0, last); }
    static CharacterSet of(std::u32string_view characters) {
        CharacterSet set;
        for (const char32_t character : characters) set = set | between(character, character);
        return set;
    }

    /// In order, and apart from each other.
    const std::vector<Range>& ranges() const noexcept { return ranges_; }
    bool empty() const noexcept { return ranges_.empty(); }
    bool contains(char32_t code) const {
        return std::ranges::any_of(ranges_,
                                   [code](Range range) { return range.first <= code && code <= range.second; });
    }

    CharacterSet operator|(const CharacterSet& other) const {
        std::vector<Range> both(ranges_.size() + other.ranges_.size());
        std::ranges::merge(ranges_, other.ranges_, both.begin());
        CharacterSet set;
        for (const auto& [low, high] : both) {
            if (set.empty() || set.ranges_.back().second + 1 < low) set.ranges_.emplace_back(low, high);
            set.ranges_.back().second = std::max(set.ranges_.back().second, high);
        }
        return set;
    }

    CharacterSet operator~() const {
        CharacterSet surrogates;
        surrogates.ranges_.emplace_back(0xD800, 0xDFFF);
        const CharacterSet taken = *this | surrogates;
        CharacterSet set;
        char32_t next = 0;
        for (const auto& [low, high] : taken.ranges_) {
            if (next < low) set.ranges_.emplace_back(next, low - 1);
            next = high + 1;
        }
        if (next <= last) set.ranges_.emplace_back(next, last);
        return set;
    }

    CharacterSet operator-(const CharacterSet& other) const { return ~(~*this | other); }

private:
    std::vector<Range> ranges_;
};

}  // namespace keel::chat
