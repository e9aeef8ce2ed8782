// The OPT family of language models, which Keel does not have built in.
module;

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

export module Opt;

import Keel;

using namespace keel;

struct Opt {
    Value hidden(const DecoderInputs& in) const {
        // The stored table of positions starts with two rows that no token uses.
        const Slice used{.shape = {contextLimit + 2, width}, .axis = 0, .first = 2};
        const Value positions = in.tokens.graph().weight("positions", in.type, {contextLimit, width},
                                                         {.parts = {{"embed_positions.weight", contextLimit, used}}});
        Value x = embedding(in.tokens, "embed_tokens", {vocabulary, width, in.type, pickRows(positions, in.positions)});

        for (int layer = 0; layer < layers; ++layer) {
            const std::string block = "layers." + std::to_string(layer) + ".";
            const std::string self = block + "self_attn";
            const std::vector<Projection> parts{
                {self + ".q_proj", width}, {self + ".k_proj", width}, {self + ".v_proj", width}};
            const Value qkv = joinedLinear(x, self + ".qkv", parts, {.norm = norm(block + "self_attn_layer_norm")});
            const Value attended = in.attention(qkv, self, {heads, heads, static_cast<int>(width / heads)});
            x = linear(attended, self + ".out_proj", {.features = width, .residual = x});

            const Value mixed =
                linear(x, block + "fc1",
                       {.features = mlpWidth, .activation = activation, .norm = norm(block + "final_layer_norm")});
            x = linear(mixed, block + "fc2", {.features = width, .residual = x});
        }
        return x;
    }

    static Norm norm(const std::string& name) { return {name, NormKind::Layer, 1e-5F}; }

    std::int64_t vocabulary, contextLimit, width, mlpWidth;
    int layers, heads;
    Activation activation;
};

ModelSpec readOpt(const JsonValue& config) {
    const Opt model{.vocabulary = config["vocab_size"].integer(1, 1 << 24, 50272),
                    .contextLimit = config["max_position_embeddings"].integer(1, 1 << 20, 2048),
                    .width = config["hidden_size"].integer(1, 1 << 20, 768),
                    .mlpWidth = config["ffn_dim"].integer(1, 1 << 20, 3072),
                    .layers = static_cast<int>(config["num_hidden_layers"].integer(1, 4096, 12)),
                    .heads = static_cast<int>(config["num_attention_heads"].integer(1, 4096, 12)),
                    .activation = readActivation(config["activation_function"], "relu")};

    // Whatever the graph does not follow must be an error, or the model would run and be wrong.
    for (const char* key :
         {"do_layer_norm_before", "enable_bias", "layer_norm_elementwise_affine", "tie_word_embeddings"}) {
        if (!config[key].boolean(true)) config[key].unsupported();
    }
    if (config["_remove_final_layer_norm"].isTruthy()) config["_remove_final_layer_norm"].unsupported();
    config.optional("word_embed_proj_dim").integer(model.width, model.width, model.width);
    if (model.width % model.heads != 0) config["num_attention_heads"].expected("a divisor of hidden_size");

    const CheckpointNames names{
        .blocks = "layers.", .prefixes = {"model.decoder.", "decoder."}, .head = "lm_head", .tiedTo = "embed_tokens"};
    return {.layers = model.layers,
            .decoder = DecoderSpec{.names = names,
                                   .vocabulary = model.vocabulary,
                                   .contextLimit = model.contextLimit,
                                   .stopIds = {2},
                                   .hidden = std::bind_front(&Opt::hidden, model),
                                   .head = {.norm = Opt::norm("final_layer_norm")}}};
}

export ModelFamily optFamily() {
    return {.modelTypes = {"opt"}, .classPrefixes = {"OPT"}, .read = readOpt};
}
