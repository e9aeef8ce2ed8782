module;

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>

#include "Substitutes/Formatted.h"

module Keel.Models;

import Keel.Operations;
import :Decoder;

namespace keel {

Value gpt2(const ModelConfig& model, const DecoderInputs& in) {
    const auto norm = [&](const std::string& name) { return Norm{name, NormKind::Layer, model.normEpsilon}; };
    const float scale = model.scaleScores ? 1 / std::sqrt(static_cast<float>(model.headSize)) : 1;

    Value x = embedding(in.tokens, "wte", {model.vocabulary, model.width, in.type});
    x = embedding(in.sequences.positions, "wpe", {model.contextLimit, model.width, in.type, x});
    for (int layer = 0; layer < model.layers; ++layer) {
        const std::string block = formatted("h.{}.", layer);

        const Value qkv = linear(x, block + "attn.c_attn",
                                 {.features = 3 * model.width,
                                  .norm = norm(block + "ln_1"),
                                  .transposed = true,
                                  .quantization = in.quantization});
        const Value attended =
            attention(qkv, block + "attn", in.sequences,
                      {.heads = model.heads,
                       .kvHeads = model.heads,
                       .headSize = model.headSize,
                       .scale = model.scaleScoresByLayer ? scale / static_cast<float>(layer + 1) : scale});
        x = linear(attended, block + "attn.c_proj",
                   {.features = model.width, .residual = x, .transposed = true, .quantization = in.quantization});

        const Value hidden = linear(x, block + "mlp.c_fc",
                                    {.features = model.hiddenWidth,
                                     .activation = model.activation,
                                     .norm = norm(block + "ln_2"),
                                     .transposed = true,
                                     .quantization = in.quantization});
        x = linear(hidden, block + "mlp.c_proj",
                   {.features = model.width, .residual = x, .transposed = true, .quantization = in.quantization});
    }
    if (in.wantedRows) x = pickRows(x, *in.wantedRows);
    // A few huge activations meet the output projection, so quantizing it would double the perplexity.
    return linear(x, model.tiedEmbeddings ? "wte" : "lm_head",
                  {.features = model.vocabulary, .bias = false, .norm = norm("ln_f"), .fp32Output = true});
}

}  // namespace keel
