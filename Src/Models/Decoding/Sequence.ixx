module;

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

module Keel.Models:Sequence;

import :Cache;
import :Generator;

namespace keel {

/// A request on its way through the scheduler, or what is kept of one.
struct Sequence {
    enum class Stage : std::uint8_t { Waiting, Running, Ended };

    SequenceId id() const noexcept { return completion.sequence; }
    /// The tokens that it may yet generate, those being drawn included.
    std::int64_t tokensLeft() const noexcept { return longest - std::ssize(text); }
    /// What it could run now: the text that the cache lacks, or else a token that is being drawn, unless that is its
    /// last.
    std::int64_t rowsReady() const noexcept {
        return drawsInFlight == 0 ? std::ssize(text) - cached : tokensLeft() > drawsInFlight ? 1 : 0;
    }
    bool hasStarted() const noexcept { return completion.prefilledTokens > 0; }
    /// What it may take from the cache. The first new token comes from the text's last row, so that row must run.
    std::span<const std::int32_t> reusableText() const noexcept {
        return std::span{text}.first(text.size() - (tokensLeft() > 0 ? 1 : 0));
    }
    std::span<const std::int32_t> cachedText() const noexcept {
        return std::span{text}.first(std::min(cached, std::ssize(text)));
    }

    Stage stage = Stage::Waiting;
    Request request;  ///< Its prompt has moved to the text.
    Completion completion;
    Progress* report = nullptr;
    std::vector<std::int32_t> text;  ///< The prompt, and the tokens delivered so far.
    std::int64_t longest = 0;        ///< The length at which it must end.

    Pages pages;
    std::int64_t cached = 0;  ///< The positions that the pages hold, once the passes in flight have run.
    int drawsInFlight = 0;
    std::int64_t lastDraw = 0;  ///< The place of the latest among its pass's.
    std::vector<std::int32_t> drafts;
    bool allowsNothing = false;  ///< Whether its steering left no token for one of its draws.
};

}  // namespace keel
