module;

#include <cstdint>
#include <string_view>

export module Keel.Operations:Probability;

import Keel.Graph;

export namespace keel {

/// Over each row. Minus infinity masks an element, and a row masked whole becomes zeros.
Value softmax(const Value& x, std::string_view name = "softmax");

/// For each row of logits, the fp32 log-probability of its int32 id. An id outside the row gives zero.
Value logProbability(const Value& logits, const Value& ids, std::string_view name = "logProbability");

/// Declares an input that holds a Sampling for each row. Write a range of Sampling to it.
Value samplingInput(Graph graph, std::string_view name, std::int64_t rows);

/// Applies each row's repetition penalty to the tokens marked in `seen`: a uint8 input or state of [rows, width / 8
/// rounded up], where token t is bit t % 8 of byte t / 8. The row's int32 token is marked first. A row whose penalty is
/// one is copied, and its marks are neither read nor written.
Value penalizeRepeats(const Value& logits, const Value& settings, const Value& seen, const Value& tokens,
                      std::string_view name = "penalizeRepeats");

/// An int32 id from each row of logits. A row's seed and its int32 counter fix its draw, on any device and in any
/// batch, so give each draw of a sequence a counter of its own: its position, say. A row that has a NaN or
/// plus infinity, or nothing but minus infinity, gives -1.
Value sample(const Value& logits, const Value& settings, const Value& counters, std::string_view name = "sample");

/// Readies the next decode step on the device: each row whose position is not negative takes its sampled id as its
/// token, and moves one position on.
void advance(const Value& sampled, const Value& tokens, const Value& positions, std::string_view name = "advance");

}  // namespace keel
