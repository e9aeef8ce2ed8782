module;

#include <algorithm>

module Keel.Graph;

namespace keel {

Footprint combine(const Footprint& first, const Footprint& second) noexcept {
    return {.weights = first.weights + second.weights,
            .state = first.state + second.state,
            .activations = first.activations + second.activations,
            .scratch = std::max(first.scratch, second.scratch),
            .workspace = std::max(first.workspace, second.workspace),
            .loadStaging = std::max(first.loadStaging, second.loadStaging),
            .pinned = first.pinned + second.pinned - std::min(first.pinnedStaging, second.pinnedStaging),
            .pinnedStaging = std::max(first.pinnedStaging, second.pinnedStaging)};
}

}  // namespace keel
