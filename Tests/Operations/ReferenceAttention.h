#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "Operations/Reference.h"

namespace keel::reference {

/// How products of queries and keys become the terms of a softmax.
struct Scoring {
    double scale = 1;
    std::optional<std::int64_t> window;
    std::optional<double> softCap;
    std::vector<double> sinks;  ///< For each head, or none.
};

/// Causal attention over one whole sequence.
Matrix attended(const Matrix& queries, const Matrix& keys, const Matrix& values, int headSize, const Scoring& scoring);

/// What attention makes of the queries or the keys of a sequence of this length. `rotated` takes it to be short.
Matrix rotatedInSequence(const Matrix& x, const std::vector<std::int32_t>& positions, int headSize, Rotary rotary,
                         std::int64_t length, bool areQueries);

}  // namespace keel::reference
