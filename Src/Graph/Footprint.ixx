module;

#include <cstddef>

export module Keel.Graph:Footprint;

import Keel.Compute;

export namespace keel {

/// The bytes that Keel will request, exactly. What the driver takes for itself comes on top.
struct Footprint {
    std::size_t weights = 0;
    std::size_t state = 0;
    std::size_t activations = 0;  ///< Inputs, outputs and constants included.
    std::size_t scratch = 0;
    std::size_t workspace = 0;
    std::size_t loadStaging = 0;    ///< Held only during a load.
    std::size_t pinned = 0;         ///< Host memory, so no part of the totals.
    std::size_t pinnedStaging = 0;  ///< The part of `pinned` that networks on one context share.
    /// A bound on what an image classifier takes to decode and prepare images. It takes only what they need.
    std::size_t images = 0;
    std::size_t hostImages = 0;  ///< The same for host memory beside a GPU, so no part of the totals.

    /// All that can live in a block of the caller's.
    std::size_t networkBytes() const noexcept { return weights + state + activations + scratch; }
    std::size_t total() const noexcept { return networkBytes() + workspace; }
    std::size_t peak() const noexcept { return total() + loadStaging + images; }
    /// Whether the peak, the driver's share and NCCL's are within the memory of a device that nothing else uses.
    bool fits(const DeviceSpec& target) const noexcept;

    bool operator==(const Footprint&) const = default;
};

/// An estimate, on the safe side, of the memory that the driver keeps from a card and takes for a process. A CPU's is
/// zero.
std::size_t driverShare(const DeviceSpec& target) noexcept;
/// The same for what NCCL takes on one GPU of several. For any other target it is zero.
std::size_t ncclShare(const DeviceSpec& target) noexcept;

/// The footprint of two networks on one context, which share its scratch, workspace and staging.
Footprint combine(const Footprint& first, const Footprint& second) noexcept;

}  // namespace keel
