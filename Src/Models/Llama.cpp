// Llama, and the families that differ from it by options: Mistral, Qwen2, Qwen3 and Gemma 3.
module;

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "Substitutes/Formatted.h"

module Keel.Models;

import Keel.Operations;
import :Decoder;

namespace keel {

Value llama(const ModelConfig& model, const DecoderInputs& in) {
    const bool isGemma = model.family == ModelFamily::Gemma3;
    const std::int64_t queryWidth = std::int64_t{model.heads} * model.headSize;
    const std::int64_t keyWidth = std::int64_t{model.kvHeads} * model.headSize;
    const auto norm = [&](const std::string& name) {
        return Norm{name, NormKind::Rms, model.normEpsilon, isGemma ? 1.0F : 0.0F};
    };

    const auto attend = [&](const Value& qkv, const std::string& self, int layer) {
        AttentionOptions options{model.heads, model.kvHeads, model.headSize, model.scoreScale, model.rotary};
        if (model.headNorms) {
            options.queryNorm = norm(self + ".q_norm");
            options.keyNorm = norm(self + ".k_norm");
        }
        if (!model.window || !model.window->layers[layer]) return attention(qkv, self, in.sequences, options);
        options.window = model.window->tokens;
        if (model.window->rotary) options.rotary = model.window->rotary;
        return attention(qkv, self, in.slidingSequences.value_or(in.sequences), options);
    };
    // Gemma normalizes a branch once more on its way back into the stream.
    const auto rejoin = [&](const Value& x, const Value& branch, const std::string& name, bool bias,
                            const std::string& normName) {
        LinearOptions options{.features = model.width, .bias = bias, .quantization = in.quantization};
        if (isGemma) return normalizeAndAdd(linear(branch, name, options), norm(normName), x);
        options.residual = x;
        return linear(branch, name, options);
    };

    const auto embeddingScale = static_cast<float>(isGemma ? std::sqrt(model.width) : 1);
    Value x = embedding(in.tokens, "embed_tokens",
                        {.entries = model.vocabulary, .width = model.width, .type = in.type, .scale = embeddingScale});
    for (int layer = 0; layer < model.layers; ++layer) {
        const std::string block = formatted("layers.{}.", layer);
        const std::string self = block + "self_attn";
        const std::string afterAttention = block + "post_attention_layernorm";

        const Value qkv =
            joinedLinear(x, self + ".qkv_proj",
                         {{self + ".q_proj", queryWidth}, {self + ".k_proj", keyWidth}, {self + ".v_proj", keyWidth}},
                         {.bias = model.attentionBias || model.qkvBias,
                          .norm = norm(block + "input_layernorm"),
                          .quantization = in.quantization});
        x = rejoin(x, attend(qkv, self, layer), self + ".o_proj", model.attentionBias, afterAttention);

        const Value hidden = gatedLinear(x, block + "mlp.gate_proj", block + "mlp.up_proj",
                                         {.features = model.hiddenWidth,
                                          .bias = model.mlpBias,
                                          .activation = model.activation,
                                          .norm = norm(isGemma ? block + "pre_feedforward_layernorm" : afterAttention),
                                          .quantization = in.quantization});
        x = rejoin(x, hidden, block + "mlp.down_proj", model.mlpBias, block + "post_feedforward_layernorm");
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
