module;

#include <algorithm>
#include <cstddef>

module Keel.Graph;

namespace keel {

bool Footprint::fits(const DeviceSpec& target) const noexcept {
    return peak() + driverShare(target) + ncclShare(target) <= target.memoryBytes;
}

std::size_t driverShare(const DeviceSpec& target) noexcept {
    // What the driver keeps grows with the card, and so does a CUDA context.
    return target.type == DeviceType::Cpu ? 0 : (std::size_t{800} << 20) + target.memoryBytes / 200;
}

std::size_t ncclShare(const DeviceSpec& target) noexcept {
    if (target.type == DeviceType::Cpu || target.rank.isAlone()) return 0;
    constexpr std::size_t kernelsMiB = 512;    // Their code and stacks.
    constexpr std::size_t connectionMiB = 10;  // The buffers of its three protocols.
    constexpr std::size_t multicastMiB = 512;  // For sums in an NVSwitch, from Hopper on.

    const bool mayHaveNvSwitch =
        target.architecture == 80 || target.architecture / 10 == 9 || target.architecture / 10 == 10;
    const std::size_t channels = mayHaveNvSwitch ? 32 : 8;
    // On each channel a rank receives from its neighbour in a ring, and from up to three in a tree.
    const auto peers = static_cast<std::size_t>(std::min(target.rank.count - 1, 4));
    const bool multicasts = mayHaveNvSwitch && target.architecture >= 90 && target.rank.count > 2;
    return (kernelsMiB + channels * peers * connectionMiB + (multicasts ? multicastMiB : 0)) << 20;
}

Footprint combine(const Footprint& first, const Footprint& second) noexcept {
    return {.weights = first.weights + second.weights,
            .state = first.state + second.state,
            .activations = first.activations + second.activations,
            .scratch = std::max(first.scratch, second.scratch),
            .workspace = std::max(first.workspace, second.workspace),
            .loadStaging = std::max(first.loadStaging, second.loadStaging),
            .pinned = first.pinned + second.pinned - std::min(first.pinnedStaging, second.pinnedStaging),
            .pinnedStaging = std::max(first.pinnedStaging, second.pinnedStaging),
            .images = first.images + second.images,
            .hostImages = first.hostImages + second.hostImages};
}

}  // namespace keel
