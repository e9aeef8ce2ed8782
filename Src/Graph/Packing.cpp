#include "Graph/Packing.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

namespace keel {

// The largest go first, each into the lowest gap that is free for its whole life: small tensors then fill the holes
// that large ones leave.
Packing pack(std::span<const Lifetime> lifetimes) {
    using Range = std::pair<std::size_t, std::size_t>;

    std::vector<std::size_t> order(lifetimes.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater{}, [&](std::size_t i) { return std::pair{lifetimes[i].bytes, ~i}; });

    Packing packing{std::vector<std::size_t>(lifetimes.size())};
    std::vector<std::vector<Range>> takenAtStep;
    std::vector<Range> taken;
    for (const std::size_t index : order) {
        const auto [bytes, first, last] = lifetimes[index];
        takenAtStep.resize(std::max(takenAtStep.size(), last + 1));
        const std::span steps = std::span{takenAtStep}.subspan(first, last - first + 1);

        taken.clear();
        for (const auto& step : steps) taken.insert(taken.end(), step.begin(), step.end());
        std::ranges::sort(taken);
        std::size_t offset = 0;
        for (const auto& [begin, end] : taken) {
            if (begin >= offset + bytes) break;
            offset = std::max(offset, end);
        }

        for (auto& step : steps) step.emplace_back(offset, offset + bytes);
        packing.offsets[index] = offset;
        packing.bytes = std::max(packing.bytes, offset + bytes);
    }
    return packing;
}

}  // namespace keel
