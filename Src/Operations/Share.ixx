/// Tensor parallelism: each rank holds a share of a layer's weights.
///
/// Layers split in pairs. The first computes only this rank's share of its outputs. The second takes that as its share
/// of the inputs, and an all-reduce adds up the ranks' results.
module;

#include <cstdint>
#include <string_view>

export module Keel.Operations:Share;

import Keel.Graph;

export namespace keel {

/// One rank's range of a layer's heads or features. The default stands for a layer that is not split.
struct Share {
    bool isSplit() const noexcept { return !rank.isAlone(); }
    /// The same range, where each unit is this many.
    Share times(std::int64_t size) const noexcept { return {first * size, count * size, whole * size, rank, isSpare}; }

    std::int64_t first = 0;
    std::int64_t count = 0;
    std::int64_t whole = 0;
    Rank rank;
    /// With fewer units than ranks, some repeat another's share, and add nothing to a sum. So no share is empty.
    bool isSpare = false;
};

/// Of heads that come in equal groups, each with one key head. A rank has whole groups if there are enough. Otherwise
/// it has some heads of one group, and a copy of that group's key head.
struct HeadShares {
    Share heads;
    Share keyHeads;
};

// These give the whole unless the graph's policy splits the matrix that takes the share as its inputs, which is named
// as it is stored: "layers.0.mlp.down_proj.weight". Only a graph for inference can be split.

/// Of a hidden layer's features. It keeps the matrix's quantized blocks whole.
Share shareOfFeatures(const Graph& graph, std::string_view matrix, std::int64_t features);
HeadShares shareOfHeads(const Graph& graph, std::string_view matrix, int heads, int keyHeads);

}  // namespace keel
