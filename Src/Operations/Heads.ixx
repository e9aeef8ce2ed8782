/// What the forms of attention share.
module;

#include <cstdint>
#include <optional>
#include <string_view>

#include "Kernels/Attention/Attention.h"

module Keel.Operations:Heads;

import Keel.Graph;
import :Attention;
import :Norm;

namespace keel {

/// Refuses unless qkv has these heads.
void requireHeads(const NodeSetup& node, const Value& qkv, int heads, int kvHeads, int headSize);
/// The same for the options' heads, and it checks the other options too.
void requireOptions(const NodeSetup& node, const Value& qkv, const AttentionOptions& options);

float checkedMagnitude(const NodeSetup& node, const Rotary& rotary);
Slot readFrequencies(NodeSetup& node, Graph graph, const Rotary& rotary, int headSize);

kernels::HeadNorm checkedHeadNorm(const NodeSetup& node, const std::optional<Norm>& norm);
Slot readHeadGain(NodeSetup& node, const Value& qkv, int headSize, const std::optional<Norm>& norm);

enum class KeyHeads : std::uint8_t { Grouped, Repeated };

/// Normalizes and rotates the queries and the keys of qkv.
Value prepareHeads(const Value& qkv, const Value& positions, const AttentionOptions& options, KeyHeads keyHeads,
                   std::string_view name);

}  // namespace keel
