#pragma once

#include <algorithm>
#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Kernels/Bidirectional/Bidirectional.h"

// How the CPU cuts packed sequences into tasks.
namespace keel::kernels::bidirectional {

struct Rows {
    std::int64_t begin;
    std::int64_t end;
};

inline std::int64_t countLiveRows(const BidirectionalProblem& p) {
    return std::clamp<std::int64_t>(p.offsets[p.sequences], 0, p.rows);
}

/// Each sequence is cut into blocks from its start. Calls body(block, sequence) for those that begin in the share.
template <class Body>
void forBlocksIn(const BidirectionalProblem& p, Rows share, std::int64_t blockRows, const Body& body) {
    const std::int64_t live = countLiveRows(p);
    const std::int64_t stop = std::min(live, share.end);
    for (std::int64_t row = share.begin; row < stop;) {
        const std::int32_t* const next = std::upper_bound(p.offsets + 1, p.offsets + p.sequences, row);
        const Rows sequence{std::clamp<std::int64_t>(next[-1], 0, row), std::clamp<std::int64_t>(*next, row + 1, live)};
        for (row = sequence.begin + roundUp(row - sequence.begin, blockRows); row < std::min(stop, sequence.end);
             row += blockRows) {
            body(Rows{row, std::min(sequence.end, row + blockRows)}, sequence);
        }
        row = sequence.end;
    }
}

/// It starts with a whole page of the sequence, so that the bits do not depend on how the blocks were cut.
inline Rows rowsInReach(const BidirectionalProblem& p, Rows block, Rows sequence) {
    const std::int64_t unseen = std::max<std::int64_t>(block.begin - p.keysBefore - sequence.begin, 0);
    return {sequence.begin + unseen - unseen % pageTokens, std::min(sequence.end, block.end + p.keysAfter)};
}

}  // namespace keel::kernels::bidirectional
