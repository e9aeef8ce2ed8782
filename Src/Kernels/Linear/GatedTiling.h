#pragma once

#include "Compute/Arithmetic.h"
#include "Kernels/Linear/Linear.h"

// How GatedLinear.cu cuts a product into tiles.
namespace keel::kernels::gated {

/// The rows of x in one wgmma, and so of one consumer.
inline constexpr int consumerRows = 64;
inline constexpr int consumers = 2;
/// The blocks of a cluster. They take different rows of one tile, and so need the same weights.
inline constexpr int sharers = 2;
inline constexpr int tileRows = sharers * consumers * consumerRows;
static_assert(tileRows == gatedRows);

/// The outputs of a tile, which has twice as many weight rows.
inline constexpr int narrowTile = 112;
inline constexpr int wideTile = 128;

/// The one whose last wave ends first. Of equals, the wide one moves fewer bytes.
inline int chooseTileOutputs(const LinearProblem& p, int multiprocessors) {
    const auto cost = [&](int outputs) {
        return outputs * ceilDiv(ceilDiv(p.rows, tileRows) * ceilDiv(p.outputs, outputs), multiprocessors / sharers);
    };
    return cost(narrowTile) < cost(wideTile) ? narrowTile : wideTile;
}

}  // namespace keel::kernels::gated
