module;

#include <cstdint>
#include <format>
#include <optional>
#include <string>
#include <vector>

module Keel.Models;

import Keel.Operations;
import :Decoder;

namespace keel {

Value llama(const ModelConfig& model, const DecoderInputs& in) {
    const std::int64_t queryWidth = std::int64_t{model.heads} * model.headSize;
    const std::int64_t keyWidth = std::int64_t{model.kvHeads} * model.headSize;
    const auto norm = [&](const std::string& name) { return Norm{name, NormKind::Rms, model.normEpsilon}; };

    Value x = embedding(in.tokens, "embed_tokens", {model.vocabulary, model.width, in.type});
    for (int layer = 0; layer < model.layers; ++layer) {
        const std::string block = std::format("layers.{}.", layer);
        const std::string self = block + "self_attn";

        const Value qkv = joinedLinear(
            x, self + ".qkv_proj",
            {{self + ".q_proj", queryWidth}, {self + ".k_proj", keyWidth}, {self + ".v_proj", keyWidth}},
            {.bias = model.attentionBias, .norm = norm(block + "input_layernorm"), .quantization = in.quantization});
        const Value attended = attention(
            qkv, self, in.sequences,
            {.heads = model.heads, .kvHeads = model.kvHeads, .headSize = model.headSize, .rotary = model.rotary});
        x = linear(
            attended, self + ".o_proj",
            {.features = model.width, .bias = model.attentionBias, .residual = x, .quantization = in.quantization});

        const Value hidden = gatedLinear(x, block + "mlp.gate_proj", block + "mlp.up_proj",
                                         {.features = model.hiddenWidth,
                                          .bias = model.mlpBias,
                                          .activation = model.activation,
                                          .norm = norm(block + "post_attention_layernorm"),
                                          .quantization = in.quantization});
        x = linear(hidden, block + "mlp.down_proj",
                   {.features = model.width, .bias = model.mlpBias, .residual = x, .quantization = in.quantization});
    }
    if (in.wantedRows) x = pickRows(x, *in.wantedRows);
    // The output projection's errors reach the logits directly, so it keeps eight bits, or all if it is the embedding
    // too.
    const bool exactHead = in.quantization == Quantization::None || model.tiedEmbeddings;
    return linear(x, model.tiedEmbeddings ? "embed_tokens" : "lm_head",
                  {.features = model.vocabulary,
                   .bias = false,
                   .norm = norm("norm"),
                   .fp32Output = true,
                   .quantization = exactHead ? Quantization::None : Quantization::Fp8});
}

}  // namespace keel
