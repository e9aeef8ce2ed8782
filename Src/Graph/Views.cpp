// An activation never changes, even if it is recomputed, and an overlay says that two tensors hold the same bytes. So
// tensors that overlays join may share memory, for as long as any of them is live.
module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

module Keel.Graph;

import :Internals;

namespace keel {
namespace {

/// A part this many times smaller than its whole is cheaper to copy than to keep the whole alive for.
constexpr std::size_t sliver = 8;

/// From a tensor's first use to its last.
struct Life {
    std::size_t bytes = 0;
    std::size_t first = 0;
    std::size_t last = 0;
};

class ViewChooser {
public:
    explicit ViewChooser(const GraphData& graph) : graph_(graph), isUpdated_(graph.tensors.size()) {
        for (const TensorInfo& tensor : graph.tensors) {
            const auto index = static_cast<int>(homes_.size());
            homes_.push_back({index, index});
            lives_.push_back({tensor.bytes(), SIZE_MAX});
        }
        for (std::size_t step = 0; step < graph.nodes.size(); ++step) {
            for (const int tensor : graph.nodes[step].used) extendLife(tensor, {.first = step, .last = step});
            for (const int tensor : graph.nodes[step].updated) isUpdated_[tensor] = true;
        }
    }

    /// Either side may move into the other, if it fills all of the memory that it has now. So the operand of a reshape
    /// can move into a result that the caller reads.
    bool tryOverlay(const Overlay& overlay) {
        if (overlay.offset % tensorAlignment != 0) return false;
        const Overlay part = homeOf(overlay.part);
        const Overlay whole = homeOf(overlay.whole);
        const std::size_t bytes = lives_[overlay.part].bytes;
        return tryMove(bytes, {part.whole, whole.whole, whole.offset + overlay.offset}) ||
               tryMove(bytes, {whole.whole, part.whole, part.offset});
    }

    std::vector<Overlay> views() const {
        std::vector<Overlay> all;
        for (const Overlay& home : homes_) {
            if (home.whole != home.part) all.push_back(homeOf(home.part));
        }
        return all;
    }

private:
    /// Where the tensor lies in one that has memory of its own, which may be itself.
    Overlay homeOf(int tensor) const {
        Overlay home{tensor, tensor};
        while (homes_[home.whole].whole != home.whole) {
            home = {tensor, homes_[home.whole].whole, home.offset + homes_[home.whole].offset};
        }
        return home;
    }

    bool tryMove(std::size_t bytes, const Overlay& move) {
        const Life& part = lives_[move.part];
        const Life& whole = lives_[move.whole];
        if (move.part == move.whole || part.bytes != bytes) return false;
        if (graph_.tensors[move.part].role != Role::Activation || isUpdated_[move.whole]) return false;
        const bool prolongs =
            !graph_.tensors[move.whole].isNamed() && (part.first < whole.first || part.last > whole.last);
        if (prolongs && bytes * sliver < whole.bytes) return false;
        homes_[move.part] = move;
        extendLife(move.whole, part);
        return true;
    }

    void extendLife(int tensor, const Life& over) {
        lives_[tensor].first = std::min(lives_[tensor].first, over.first);
        lives_[tensor].last = std::max(lives_[tensor].last, over.last);
    }

    const GraphData& graph_;
    std::vector<bool> isUpdated_;
    std::vector<Overlay> homes_;
    std::vector<Life> lives_;  ///< Each includes those of the tensors that have moved into it.
};

}  // namespace

std::vector<Overlay> chooseViews(GraphData& graph) {
    ViewChooser chooser{graph};
    for (Node& node : graph.nodes) {
        for (const Overlay& overlay : node.overlays) {
            if (!chooser.tryOverlay(overlay)) continue;
            node.trafficBytes -= std::min(node.trafficBytes, 2 * graph.tensors[overlay.part].bytes());
        }
    }
    return chooser.views();
}

}  // namespace keel
