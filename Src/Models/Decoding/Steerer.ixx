/// Requests' masks, biases and penalties, which need a sequence's latest token on the host.
///
/// So that no device waits for that token, a pass runs as if nothing were steered. Meanwhile the pass before it ends,
/// the host works out the steering, and a small graph then draws again from the same logits.
module;

#include <cstdint>
#include <span>
#include <vector>

#include "Kernels/Steering/Steering.h"

module Keel.Models:Steerer;

import Keel.Graph;
import :Generator;

namespace keel {

inline constexpr std::int64_t mostFiniteBiases = 1024;
inline constexpr std::int64_t logProbsPerDraw = 1 + mostAlternatives;

/// Refuses steering that is out of range.
void checkSteering(const Request& request, std::int64_t vocabulary);
/// Whether the draw after this many new tokens needs a steerer.
bool isSteered(const Request& request, std::int64_t generated) noexcept;

/// Gathers the steering of one pass's draws, as its kernels read it.
class Steerer {
public:
    explicit Steerer(std::int64_t vocabulary);
    Steerer(const Steerer&) = delete;
    Steerer& operator=(const Steerer&) = delete;
    ~Steerer();

    /// Starts on a pass, with none of its draws steered.
    void reset(std::int64_t draws);
    /// `text` ends with the `generated` tokens. Returns whether any token is left to draw.
    bool steer(std::int64_t draw, const Request& request, std::span<const std::int32_t> stopIds,
               std::span<const std::int32_t> text, std::int64_t generated);

    bool wantsLogProbs() const noexcept { return wantsLogProbs_; }
    /// Enqueues the uploads for a graph of steeredDraws().
    void write(Network& network, std::size_t graph, std::int64_t rows);

private:
    std::span<std::uint32_t> maskOf(kernels::RowSteering& row);
    void ban(kernels::RowSteering& row, std::span<const std::int32_t> tokens);
    kernels::LogitEdit& editOf(kernels::RowSteering& row, std::int32_t token);
    bool allowsAny(kernels::RowSteering& row);

    std::int64_t vocabulary_;
    std::int64_t maskWords_;
    std::vector<kernels::RowSteering> rows_;
    std::vector<std::uint32_t> masks_;
    std::vector<kernels::LogitEdit> edits_;
    std::vector<std::int32_t> placeOfEdit_;  ///< By token, among the row's. It is stale unless that edit agrees.
    bool wantsLogProbs_ = false;
};

/// Makes the first rank's tokens the output "head.drawn" of every rank. The others may pass any int32 for each row.
Value shareDraws(const Value& drawn);

/// Reads what a head leaves in "head.logits", "head.sampling" and "head.seen", and "head.positions". It writes
/// "head.drawn" again, and "head.logProbs".
Graph steeredDraws(const DeviceSpec& target, std::int64_t rows, std::int64_t vocabulary, std::int64_t context);

}  // namespace keel
