/// What the forms of attention share.
module;

#include <cstdint>
#include <optional>
#include <string_view>

#include "Kernels/Attention/Heads.h"

module Keel.Operations:Heads;

import Keel.Graph;
import :Attention;
import :Norm;

namespace keel {

/// Refuses unless qkv has these heads.
void requireHeads(const NodeSetup& node, const Value& qkv, int heads, int kvHeads, int headSize);
/// The same for the options' heads, and it checks the other options too.
void requireOptions(const NodeSetup& node, const Value& qkv, const AttentionOptions& options);

/// The options' scale and soft cap, in the form that kernels take.
struct ScoreScales {
    float scale;
    float tanhScale;
};

ScoreScales scoreScalesOf(const AttentionOptions& options);
std::optional<Value> declareSinks(const Value& qkv, const AttentionOptions& options);

inline bool usesLongRope(const std::optional<Rotary>& rotary) {
    return rotary && rotary->scaling == RotaryScaling::LongRope;
}

/// Checks a node's rotary settings, if it has any, and reads their frequencies.
class RotaryTable {
public:
    RotaryTable(NodeSetup& node, Graph graph, const std::optional<Rotary>& rotary, int headSize);

    kernels::HeadRotation at(const LaunchContext& launch) const;

private:
    kernels::HeadRotation sizes_;
    Slot frequencies_;
};

/// Checks the norms of a node's heads, and reads their gains.
class HeadNorms {
public:
    HeadNorms(NodeSetup& node, const Value& qkv, const AttentionOptions& options);

    kernels::HeadNorm ofQueries(const LaunchContext& at) const {
        return {at[queryGain_], ofQueries_.gainOffset, ofQueries_.epsilon};
    }
    kernels::HeadNorm ofKeys(const LaunchContext& at) const {
        return {at[keyGain_], ofKeys_.gainOffset, ofKeys_.epsilon};
    }
    kernels::HeadNorm ofValues() const { return ofValues_; }

private:
    kernels::HeadNorm ofQueries_;
    kernels::HeadNorm ofKeys_;
    kernels::HeadNorm ofValues_;
    Slot queryGain_;
    Slot keyGain_;
};

enum class KeyHeads : std::uint8_t { Grouped, Repeated };

/// Normalizes the heads of qkv, and rotates its queries and keys. With no offsets it refuses LongRoPE.
Value prepareHeads(const Value& qkv, const Value& positions, const std::optional<Value>& offsets,
                   const AttentionOptions& options, KeyHeads keyHeads, std::string_view name);

}  // namespace keel
