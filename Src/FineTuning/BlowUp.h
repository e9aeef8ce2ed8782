#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

namespace keel::tuning {

struct BlowUp {
    std::size_t index = 0;
    float usual = 0;  ///< The median of the losses just before it.
};

/// The first place from which every loss is above all of the twenty before, and above twice their median plus one.
/// Those that are not finite do not count, since their steps changed nothing.
inline std::optional<BlowUp> findBlowUp(std::span<const float> losses) {
    constexpr std::size_t window = 20;
    const auto isNotFinite = [](float loss) { return !std::isfinite(loss); };
    std::optional<BlowUp> first;
    float lowestAfter = HUGE_VALF;
    std::vector<float> before;
    for (std::size_t index = losses.size(); index-- > 0;) {
        if (isNotFinite(losses[index])) continue;
        lowestAfter = std::min(lowestAfter, losses[index]);
        const auto recent = losses.first(index).last(std::min(index, window));
        before.assign(recent.begin(), recent.end());
        std::erase_if(before, isNotFinite);
        if (before.empty() || lowestAfter <= std::ranges::max(before)) continue;
        std::ranges::sort(before);
        const float usual = before[(before.size() - 1) / 2];
        if (lowestAfter > 2 * usual + 1) first = {index, usual};
    }
    return first;
}

}  // namespace keel::tuning
