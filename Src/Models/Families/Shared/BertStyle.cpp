module;

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "Formats/Limits.h"

module Keel.Models;

import :BertStyle;

namespace keel {

BertSizes BertSizes::read(const JsonValue& config) {
    BertSizes sizes{.width = config["hidden_size"].integer(1, formats::maxWidth, 768),
                    .mlpWidth = config["intermediate_size"].integer(1, formats::maxWidth, 3072),
                    .layers = readCount(config["num_hidden_layers"], 12),
                    .heads = readCount(config["num_attention_heads"], 12),
                    .normEpsilon = readEpsilon(config["layer_norm_eps"], 1e-12),
                    .activation = readActivation(config["hidden_act"], "gelu")};
    sizes.headSize = evenHeadSize(sizes.width, sizes.heads, config["num_attention_heads"]);
    return sizes;
}

Value bertAttention(const Value& x, const std::string& name, const Value& offsets, const BertSizes& sizes,
                    const LinearOptions& options) {
    const std::vector<Projection> projections{
        {name + ".query", sizes.width}, {name + ".key", sizes.width}, {name + ".value", sizes.width}};
    const Value qkv = joinedLinear(x, name + ".qkv", projections, options);
    return bidirectionalAttention(qkv, name, offsets, {sizes.heads, sizes.headSize});
}

}  // namespace keel
