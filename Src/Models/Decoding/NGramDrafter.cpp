module;

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

module Keel.Models;

import :Speculator;

namespace keel {
namespace {

/// A longer match is hardly better evidence.
constexpr std::int64_t longestNGram = 16;

struct Match {
    std::int64_t end = 0;
    std::int64_t length = 0;
};

/// The latest of the longest earlier occurrences of the text's last tokens. Scanning a text costs far less than
/// attending to it, so there is no index to keep.
Match findMatch(std::span<const std::int32_t> text) {
    Match best;
    for (std::int64_t end = std::ssize(text) - 1; end > best.length && best.length < longestNGram; --end) {
        const std::int64_t most = std::min(end, longestNGram);
        std::int64_t length = 0;
        while (length < most && text[end - 1 - length] == text[text.size() - 1 - length]) ++length;
        if (length > best.length) best = {end, length};
    }
    return best;
}

class NGramDrafter final : public Drafter {
public:
    // A match of one token is right about one time in ten, and one of three about half the time.
    std::vector<double> odds(const Guess& guess) const override {
        const std::int64_t matched = findMatch(guess.text).length;
        std::vector<double> each;
        for (std::int64_t i = 0; matched > 0 && i < guess.length; ++i) {
            const auto length = static_cast<double>(std::min(matched + i, longestNGram));
            each.push_back(length * length / 10);
        }
        return each;
    }

    void draft(std::span<Guess> guesses) override {
        for (Guess& guess : guesses) {
            if (guess.length == 0) continue;
            // A guess that runs past the text's end goes on with its own start.
            const auto period = guess.text.subspan(findMatch(guess.text).end);
            for (std::int64_t i = 0; i < guess.length; ++i) guess.tokens.push_back(period[i % std::ssize(period)]);
        }
    }
};

}  // namespace

std::unique_ptr<Drafter> makeNGramDrafter() {
    return std::make_unique<NGramDrafter>();
}

}  // namespace keel
