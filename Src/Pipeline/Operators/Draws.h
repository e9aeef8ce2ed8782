#pragma once

#include <cstddef>
#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Pipeline/BatchOperator.h"

namespace keel::pipeline {

/// One of a seed's many independent random sequences (SplitMix64). Checkpoints rely on these never changing.
class Draws {
public:
    KEEL_HOST_DEVICE Draws(std::uint64_t seed, std::uint64_t sequence) : state_(mix(mix(seed + step) + sequence)) {}
    /// A sample's own sequence, which does not depend on how samples fall into batches.
    Draws(const Workspace& workspace, std::size_t sample) : Draws(workspace.seed, workspace.firstSample + sample) {}

    KEEL_HOST_DEVICE std::uint64_t next() { return mix(state_ += step); }
    KEEL_HOST_DEVICE void skip(std::uint64_t draws) { state_ += draws * step; }

    /// From 0 up to, and without, 1.
    KEEL_HOST_DEVICE double fraction() { return static_cast<double>(next() >> 11) * 0x1p-53; }
    /// From 0 up to, and without, `count`.
    KEEL_HOST_DEVICE std::uint64_t below(std::uint64_t count) {
        return static_cast<std::uint64_t>(static_cast<__uint128_t>(next()) * count >> 64);
    }

private:
    static constexpr std::uint64_t step = 0x9e3779b97f4a7c15;

    KEEL_HOST_DEVICE static std::uint64_t mix(std::uint64_t bits) {
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
        return bits ^ bits >> 31;
    }

    std::uint64_t state_;
};

}  // namespace keel::pipeline
