#include "Graph/Packing.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <utility>

namespace keel {
namespace {

using Range = std::pair<std::size_t, std::size_t>;  // The first byte, and the one past the last.

/// Keeps the ranges in order, and joins those that touch.
void add(std::vector<Range>& ranges, Range added) {
    const auto first = std::ranges::lower_bound(ranges, added.first, {}, &Range::second);
    const auto end = std::ranges::upper_bound(ranges, added.second, {}, &Range::first);
    if (first != end) added = {std::min(added.first, first->first), std::max(added.second, (end - 1)->second)};
    ranges.insert(ranges.erase(first, end), added);
}

/// Which bytes are taken at which steps. It is a binary tree over the steps, so that a long life costs little more than
/// a short one.
class Occupancy {
public:
    explicit Occupancy(std::size_t steps) : nodes_(2 * std::bit_ceil(steps)) {}

    std::size_t lowestGap(const Lifetime& life) {
        taken_.clear();
        visit(life, [&](const Node& node, bool isInside) {
            const std::vector<Range>& ranges = isInside ? node.atSomeStep : node.throughout;
            taken_.insert(taken_.end(), ranges.begin(), ranges.end());
        });
        std::ranges::sort(taken_);
        std::size_t offset = 0;
        for (const auto& [begin, end] : taken_) {
            if (begin >= offset + life.bytes) break;
            offset = std::max(offset, end);
        }
        return offset;
    }

    void take(const Lifetime& life, std::size_t offset) {
        visit(life, [&](Node& node, bool isInside) {
            add(node.atSomeStep, {offset, offset + life.bytes});
            if (isInside) add(node.throughout, {offset, offset + life.bytes});
        });
    }

private:
    /// A stretch of steps. What is taken throughout an ancestor's stretch is listed only there.
    struct Node {
        std::vector<Range> throughout;
        std::vector<Range> atSomeStep;
    };

    template <class Visit>
    void visit(const Lifetime& life, const Visit& use) {
        for (const Steps& steps : life.steps) visit(steps, use, 1);
    }

    /// Visits the nodes that overlap the steps, but none beneath one that lies inside them.
    template <class Visit>
    void visit(const Steps& life, const Visit& use, std::size_t index) {
        const std::size_t steps = nodes_.size() / 2 / std::bit_floor(index);
        const std::size_t first = (index - std::bit_floor(index)) * steps;
        const std::size_t last = first + steps - 1;
        if (last < life.first || first > life.last) return;
        const bool isInside = life.first <= first && last <= life.last;
        use(nodes_[index], isInside);
        if (isInside) return;
        visit(life, use, 2 * index);
        visit(life, use, 2 * index + 1);
    }

    std::vector<Node> nodes_;
    std::vector<Range> taken_;
};

}  // namespace

// The largest go first, each into the lowest gap that is free for its whole life: small tensors then fill the holes
// that large ones leave.
Packing pack(std::span<const Lifetime> lifetimes) {
    if (lifetimes.empty()) return {};
    std::vector<std::size_t> order(lifetimes.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater{}, [&](std::size_t i) { return std::pair{lifetimes[i].bytes, ~i}; });

    Packing packing{std::vector<std::size_t>(lifetimes.size())};
    std::size_t lastStep = 0;
    for (const Lifetime& lifetime : lifetimes) {
        for (const Steps& steps : lifetime.steps) lastStep = std::max(lastStep, steps.last);
    }
    Occupancy occupancy{lastStep + 1};
    for (const std::size_t index : order) {
        const std::size_t offset = packing.offsets[index] = occupancy.lowestGap(lifetimes[index]);
        occupancy.take(lifetimes[index], offset);
        packing.bytes = std::max(packing.bytes, offset + lifetimes[index].bytes);
    }
    return packing;
}

}  // namespace keel
