module;

#include <cstdint>
#include <optional>
#include <string_view>

export module Keel.Operations:DeltaNet;

import Keel.Graph;
import :Share;

export namespace keel {

/// Which sequence each packed row belongs to, and where the sequences' recurrent states are. All are int32.
///
/// A slot holds one state. Within a pass it has at most one writer, and then no reader but that same sequence, which
/// reads first. An entry that is negative, or not below `slots`, names no slot.
struct StateSlots {
    /// [rows]. A row whose position is negative is padding: it gives zeros and stores nothing.
    Value positions;
    std::optional<Value> offsets;  ///< As those of Sequences.
    Value loads;                   ///< [sequences]: the slot that each starts from. With none, it starts from zeros.
    /// [rows]: the slot that receives the state after each row, if any. A prompt is fastest if few rows name one.
    Value stores;
    std::int64_t slots = 0;
};

struct DeltaNetOptions {
    int keyHeads = 0;
    int valueHeads = 0;  ///< A whole number to each key head.
    int keySize = 0;
    int valueSize = 0;
    int taps = 4;  ///< Of the convolution.
    float normEpsilon = 1e-6F;
    HeadShares shares;  ///< If the layer is split, which of its value heads and key heads these are.

    /// Those shares in features, for the projections.
    Share keyShare() const noexcept { return shares.keyHeads.times(keySize); }
    Share valueShare() const noexcept { return shares.heads.times(valueSize); }
};

/// The options with only this rank's heads, as shareOfHeads gives them for the matrix that reads the result.
DeltaNetOptions splitHeads(const Graph& graph, std::string_view matrix, DeltaNetOptions whole);

/// Gated DeltaNet: linear attention, whose state has a fixed size however long a sequence is.
///
/// Each row of qkvz holds its queries, keys, values and output gates. The first three pass through a causal depthwise
/// convolution and SiLU. Each row of `rates` holds a write strength for each value head and then a decay for each,
/// before their activations. The result is the delta rule's, normalized by head and multiplied by SiLU of the gates.
/// The weights are `name`.conv1d.weight, .A_log, .dt_bias and .norm.weight, as Qwen3.5 has them.
Value gatedDeltaNet(const Value& qkvz, const Value& rates, std::string_view name, const StateSlots& states,
                    const DeltaNetOptions& options);

/// The same on whole sequences, with no state kept, which gives it a gradient. The offsets are causalAttention's.
Value gatedDeltaNet(const Value& qkvz, const Value& rates, std::string_view name, const Value& offsets,
                    const DeltaNetOptions& options);

}  // namespace keel
