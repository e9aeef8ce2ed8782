/// What a scheduler asks of an engine.
module;

#include <cstdint>
#include <optional>
#include <span>

module Keel.Models:Span;

import Keel.Compute;
import :Cache;
import :ShapeBuckets;

namespace keel {

/// A sequence's rows in a pass: a chunk of its prompt, its latest token, or that token and guesses at the next.
struct Span {
    std::int64_t rows() const noexcept { return fedFrom ? 1 : std::ssize(text) - first + std::ssize(drafts); }
    /// A token is drawn after the text, and after each draft.
    std::int64_t draws() const noexcept { return samples ? 1 + std::ssize(drafts) : 0; }

    const Pages* pages = nullptr;
    std::span<const std::int32_t> text;  ///< From the sequence's start.
    std::int64_t first = 0;              ///< The cache holds the tokens before this.
    /// If the host has not seen the span's one token yet: its place among the draws of the pass before.
    std::optional<std::int64_t> fedFrom;
    std::span<const std::int32_t> drafts;
    bool samples = false;
    Sampling sampling;
    bool isSteered = false;
};

/// What a pass has drawn, in order.
struct Draws {
    std::span<const std::int32_t> ids;
    std::span<const TokenLogProb> logProbs;  ///< A fixed number for each draw. Only those asked for mean anything.
};

/// What one pass can take.
struct PassLimits {
    std::int64_t context = 0;
    int sequences = 0;
    std::int64_t chunk = 0;  ///< Rows of prompts.
    std::int64_t draws = 0;
    ShapeBuckets steps;             ///< For one row of each sequence, with a draw after it.
    ShapeBuckets mixed;             ///< For any spans.
    std::int64_t cheapPadding = 0;  ///< Rows that cost less than a further pass.
    /// A sequence of more tokens is long, for LongRoPE. It is the context, if none can be.
    std::int64_t shortContext = 0;
};

}  // namespace keel
