module;

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

module Keel.Models:DecoderPlan;

import Keel.Graph;
import :Cache;
import :Generator;
import :ModelConfig;
import :ShapeBuckets;
import :Span;
import :StateCache;

namespace keel {

inline constexpr int mostPassesInFlight = 2;
inline constexpr std::array<std::string_view, mostCacheGroups> pageTableNames{"pass.pageTable", "pass.windowTable"};

/// A model planned at every size that will run.
///
/// A step is one graph, whose last node readies the next step. Any other pass is two, so that each is planned at its
/// own sizes: the blocks, which end by picking the rows to draw from, and the head. Either kind may be followed
/// by a graph that steers its draws.
///
/// For one rank of several it is that rank's share. Only the first draws, and it broadcasts its tokens: unlike
/// devices could round a draw differently, and would then go on with different texts.
struct DecoderPlan {
    /// The options must be resolved. Any draft model is left out. If this is one, `guessed` is the most tokens that
    /// its sequences together may have to take back.
    static DecoderPlan make(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& options,
                            std::int64_t guessed = 0);

    Plan plan;
    Footprint footprint;  ///< The plan's, and the engine's pinned buffer for its draws.
    std::vector<CacheGroup> cache;
    StateSizes states;
    PassLimits limits;
    ShapeBuckets heads;
    ShapeBuckets steered;
    ShapeBucket score;
    /// Whether the last layers attend from only the rows that tokens are drawn from, in a pass that has more.
    bool attendsPicks = false;
};

}  // namespace keel
