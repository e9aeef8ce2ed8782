#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Files.h"

import Keel;

namespace keel::test {
namespace {

using Ids = std::vector<std::int32_t>;

ModelConfig readConfig(std::string_view config, std::string_view generation = {}) {
    const TemporaryFolder folder;
    writeFile(folder / "config.json", config);
    if (!generation.empty()) writeFile(folder / "generation_config.json", generation);
    return ModelConfig::read(folder.path());
}

/// Later keys win, so the members may replace the model type.
std::string llamaWith(const std::string& members) {
    return R"({"model_type": "llama", )" + members + "}";
}

/// What a decoder asks of attention, layer by layer.
std::vector<AttentionOptions> attentionOf(const ModelConfig& config) {
    Graph graph{DeviceSpec::named("h100")};
    const Value ids = graph.input("ids", DType::I32, {1});
    std::vector<AttentionOptions> layers;
    const auto attend = [&](const Value&, std::string_view name, const AttentionOptions& options) {
        layers.push_back(options);
        return graph.input(name, DType::F32, {1, std::int64_t{options.heads} * options.headSize});
    };
    const auto deltaNet = [&](const Value&, const Value&, std::string_view name, const DeltaNetOptions& options) {
        return graph.input(name, DType::F32, {1, std::int64_t{options.valueHeads} * options.valueSize});
    };
    config.spec().decoder->hidden({DType::F32, ids, ids, attend, std::nullopt, deltaNet});
    return layers;
}

Rotary rotaryOf(const ModelConfig& config, int layer = 0) {
    return attentionOf(config).at(layer).rotary.value();
}

using Sizes = std::vector<std::int64_t>;

Sizes sizesOf(const ModelConfig& config) {
    const AttentionOptions first = attentionOf(config).at(0);
    return {config.vocabulary, config.contextLimit, config.layers, first.heads, first.kvHeads, first.headSize};
}

TEST_CASE("Missing keys take the family's defaults in transformers", "[models][config]") {
    const auto [members, sizes, parameters] = GENERATE(table<std::string, Sizes, std::size_t>({
        {R"("llama", "head_dim": null, "num_key_value_heads": null)", {32000, 2048, 32, 32, 32, 128}, 6'738'415'616},
        {R"("gpt2", "n_inner": null)", {50257, 1024, 12, 12, 12, 64}, 124'439'808},
        {R"("mistral")", {32000, 131072, 32, 32, 8, 128}, 7'241'732'096},
        {R"("qwen2")", {151936, 32768, 32, 32, 32, 128}, 12'049'846'272},
        {R"("qwen3")", {151936, 32768, 32, 32, 32, 128}, 12'049'461'248},
        {R"("gemma3_text")", {262208, 131072, 26, 8, 4, 256}, 2'628'658'432},
        {R"("ministral3")", {131072, 262144, 34, 32, 8, 128}, 8'489'553'920},
        {R"("qwen3_moe")", {151936, 32768, 24, 32, 4, 64}, 15'350'731'776},
        {R"("qwen3_moe", "decoder_sparse_step": 5)", {151936, 32768, 24, 32, 4, 64}, 4'020'868'096},
        {R"("qwen3_5")", {248320, 32768, 32, 16, 4, 256}, 8'953'803'264},
        {R"("qwen3_5_moe")", {248320, 32768, 40, 16, 2, 256}, 34'660'610'688},
        {R"("gemma2")", {256000, 8192, 26, 8, 4, 256}, 2'614'341'888},
        {R"("gemma4")", {262144, 131072, 30, 8, 4, 256}, 5'077'177'856},
        {R"("gemma4_unified")", {262144, 262144, 30, 8, 4, 256}, 3'010'758'400},
        {R"("gpt_oss")", {201088, 131072, 36, 64, 8, 64}, 116'829'156'672},
        {R"("phi3")", {32064, 4096, 32, 32, 32, 96}, 3'821'079'552},
        {R"("smollm3")", {128256, 32768, 36, 16, 4, 128}, 3'075'098'624},
    }));
    const ModelConfig config = ModelConfig::fromJson(R"({"model_type": )" + members + "}");
    CHECK(sizesOf(config) == sizes);
    // A tensor's size is rounded up to 256 bytes, which shows in the few that have an element for each head or layer.
    const std::size_t bytes = Generator::footprint(DeviceSpec::named("h100"), config, {.chunk = 8}).weights;
    CHECK(bytes - sizeof(float) * parameters <= std::size_t{256} * config.layers);
}

TEST_CASE("A missing setting computes as its default does, and as no other", "[models][config]") {
    const auto [type, key, usual, other] = GENERATE(table<std::string, std::string, std::string, std::string>({
        {"llama", "rms_norm_eps", "1e-6", "1e-5"},
        {"llama", "hidden_act", R"("silu")", R"("gelu")"},
        {"llama", "rope_theta", "10000", "10"},
        {"llama", "tie_word_embeddings", "false", "true"},
        {"llama", "attention_bias", "false", "true"},
        {"llama", "mlp_bias", "false", "true"},
        {"gpt2", "layer_norm_epsilon", "1e-5", "1e-6"},
        {"gpt2", "activation_function", R"("gelu_new")", R"("relu")"},
        {"gpt2", "tie_word_embeddings", "true", "false"},
        {"gpt2", "scale_attn_weights", "true", "false"},
        {"gpt2", "scale_attn_by_inverse_layer_idx", "false", "true"},
    }));
    CAPTURE(type, key);
    const auto scores = [&](const std::string& members) {
        const ModelConfig config =
            ModelConfig::fromJson(R"({"vocab_size": 9, "hidden_size": 64, "intermediate_size": 32,
            "num_hidden_layers": 2, "num_attention_heads": 2, "model_type": ")" +
                                  type + '"' + members + "}");
        CpuExecutionContext context{DeviceId::cpu(), 1};
        context.seed(1);
        return Generator{context, config, RandomWeights{}, {.context = 8}}.score(Ids{3, 1, 4, 1, 5, 8, 2, 6});
    };
    CHECK(scores("") == scores(", \"" + key + "\": " + usual));
    CHECK(scores("") != scores(", \"" + key + "\": " + other));
}

TEST_CASE("Sizes follow from each other, and may have two spellings", "[models][config]") {
    CHECK(sizesOf(readConfig(llamaWith(R"("vocab_size": 99, "hidden_size": 24, "max_position_embeddings": 300.0,
        "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16)"))) ==
          Sizes{99, 300, 3, 4, 2, 16});
    CHECK(sizesOf(readConfig(R"({"model_type": "gpt2", "vocab_size": 99, "n_embd": 24, "n_positions": 300, "n_ctx": 7,
        "n_layer": 3, "n_head": 4})")) == Sizes{99, 300, 3, 4, 4, 6});
    CHECK(sizesOf(readConfig(R"({"model_type": "gpt2", "hidden_size": 36})")).back() == 3);
    CHECK(sizesOf(readConfig(R"({"model_type": "qwen2", "num_attention_heads": 64, "num_key_value_heads": null})")) ==
          Sizes{151936, 32768, 32, 64, 64, 64});
    CHECK(sizesOf(readConfig(R"({"model_type": "qwen3", "hidden_size": 2560})")).back() == 128);
}

TEST_CASE("Rotary settings mean the same in every spelling", "[models][config]") {
    const auto rotaryWith = [](const std::string& members) { return rotaryOf(readConfig(llamaWith(members))); };
    const Rotary plain{.theta = 500000};
    CHECK(rotaryWith(R"("rope_theta": 500000.0, "rope_scaling": null)") == plain);
    CHECK(rotaryWith(R"("rope_parameters": {"rope_type": "default", "rope_theta": 500000})") == plain);
    CHECK(rotaryWith(R"("rope_parameters": {"full_attention": {"rope_theta": 500000}})") == plain);
    CHECK(rotaryWith(R"("rope_theta": 7, "rope_scaling": {}, "rope_parameters": {"rope_theta": 500000})") == plain);

    const Rotary linear{.scaling = RotaryScaling::Linear, .factor = 4};
    CHECK(rotaryWith(R"("rope_scaling": {"type": "linear", "factor": 4})") == linear);
    CHECK(rotaryWith(R"("rope_scaling": {"type": "yarn", "rope_type": "linear", "factor": 4},
                      "rope_parameters": {"rope_theta": 7})") == linear);

    const std::string scaling = R"("rope_type": "llama3", "factor": 32, "low_freq_factor": 2, "high_freq_factor": 5)";
    const std::string original = R"(, "original_max_position_embeddings": 2048)";
    const Rotary llama3{500000, RotaryScaling::Llama3, 32, 2, 5, 2048};
    CHECK(rotaryWith(R"("max_position_embeddings": 9000, "rope_theta": 5e5, "rope_scaling": {)" + scaling + original +
                     "}") == llama3);
    CHECK(rotaryWith(R"("rope_parameters": {"rope_theta": 5e5, )" + scaling + "}") == llama3);
}

TEST_CASE("YaRN takes the defaults of transformers", "[models][config]") {
    const auto yarn = [](const std::string& members, const std::string& family = "llama") {
        return readConfig(R"({"model_type": ")" + family + R"(", "max_position_embeddings": 1000,
                              "rope_scaling": {"type": "yarn", )" +
                          members + "}}");
    };
    const Rotary usual = rotaryOf(yarn(R"("factor": 4, "beta_fast": null)"));
    CHECK(std::abs(usual.magnitude - 1.1386294) < 1e-7);
    CHECK(std::tuple{usual.originalContext, usual.fastTurns, usual.slowTurns, usual.blendsWholePairs} ==
          std::tuple{1000, 32.0, 1.0, true});
    CHECK(rotaryOf(yarn(R"("factor": null, "original_max_position_embeddings": 125)")).factor == 8);
    CHECK(std::abs(rotaryOf(yarn(R"("factor": 4, "mscale": 2, "mscale_all_dim": 1)")).magnitude - 1.1217511) < 1e-7);
    CHECK(yarn(R"("factor": 4)").contextLimit == 1000);
    CHECK(yarn(R"("factor": 4)", "qwen2").contextLimit == 4000);
}

TEST_CASE("Each family has its own rule for which layers slide", "[models][config]") {
    const auto [members, pattern] = GENERATE(table<std::string, std::string>({
        {R"("mistral")", "4096 sssssss"},
        {R"("mistral", "sliding_window": null)", ""},
        {R"("qwen2", "sliding_window": 8, "max_window_layers": 2)", ""},
        {R"("qwen2", "sliding_window": 8, "max_window_layers": 2, "use_sliding_window": true)", "8 ffsssss"},
        {R"("qwen3", "use_sliding_window": true)", ""},
        {R"("gemma2")", "4096 sfsfsfs"},
        {R"("gemma4_text")", "512 sssssff"},
        {R"("gemma4_unified_text")", "1024 sssssff"},
        {R"("gpt_oss")", "128 sfsfsfs"},
        {R"("phi3")", ""},
        {R"("smollm3", "use_sliding_window": true, "sliding_window": 8)", "8 fffsfff"},
        {R"("gemma3_text")", "4096 sssssfs"},
        {R"("gemma3_text", "sliding_window": 512, "sliding_window_pattern": 3)", "512 ssfssfs"},
    }));
    const ModelConfig config = readConfig(R"({"num_hidden_layers": 7, "model_type": )" + members + "}");
    std::string found;
    if (const auto window = config.spec().decoder->window) {
        found = std::to_string(*window) + " ";
        for (const AttentionOptions& layer : attentionOf(config)) found += layer.window == window ? 's' : 'f';
    }
    CHECK(found == pattern);
}

TEST_CASE("Gemma 3 reads the same in version 4, in version 5 and beside a vision tower", "[models][config]") {
    const std::string older = R"({"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8}})";
    const std::string newer = R"({"model_type": "gemma3_text", "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}})";
    const std::string nested =
        R"({"model_type": "gemma3", "torch_dtype": "bfloat16", "eos_token_id": [1, 106], "text_config": )" + older +
        "}";
    for (const std::string& text : {older, newer, nested}) {
        const ModelConfig config = readConfig(text);
        CHECK(sizesOf(config) == Sizes{262208, 131072, 26, 8, 4, 256});
        CHECK(rotaryOf(config, 5) == Rotary{1e6, RotaryScaling::Linear, 8});
        CHECK(rotaryOf(config, 0) == Rotary{1e4});
        CHECK(attentionOf(config).at(0).scale == 1.0F / 16);
        CHECK(config.spec().decoder->names.tiedTo == "embed_tokens");
    }
    CHECK(readConfig(nested).stopIds == Ids{1, 106});
    CHECK(readConfig(nested).type == DType::BF16);
}

TEST_CASE("Mistral 3's head is tied unless the top level says otherwise", "[models][config]") {
    const auto tiedTo = [](const std::string& members) {
        return readConfig(R"({"model_type": "mistral3", )" + members + "}").spec().decoder->names.tiedTo;
    };
    CHECK(tiedTo(R"("text_config": {"tie_word_embeddings": false})") == "embed_tokens");
    CHECK(!tiedTo(R"("tie_word_embeddings": false, "text_config": {})"));
}

TEST_CASE("A model says which of its folder's parts are left out", "[models][config]") {
    using Parts = std::vector<std::string>;
    const auto [members, omitted] = GENERATE(table<std::string, Parts>({
        {R"("gemma3", "vision_config": {})", {"vision"}},
        {R"("gemma4", "vision_config": {}, "audio_config": {})", {"vision", "audio"}},
        {R"("gemma4", "vision_config": null, "audio_config": null)", {}},
        {R"("mistral3", "vision_config": {}, "text_config": {})", {"vision"}},
        {R"("qwen3_5_moe_text", "mtp_num_hidden_layers": 1)", {"multi-token prediction"}},
    }));
    CHECK(readConfig(R"({"model_type": )" + members + "}").spec().omitted == omitted);
}

TEST_CASE("An encoder has labels if its class has a head", "[models][config]") {
    using Labels = std::vector<std::string>;
    const auto labelsOf = [](const std::string& name, const std::string& members) {
        return readConfig(R"({"model_type": "bert", "architectures": [")" + name + R"("])" + members + "}").labels;
    };
    const std::string named = R"(, "id2label": {"1": "b", "0": "a", "2": "c"})";
    CHECK(labelsOf("BertForSequenceClassification", named) == Labels{"a", "b", "c"});
    CHECK(labelsOf("BertForSequenceClassification", "") == Labels{"LABEL_0", "LABEL_1"});
    CHECK(labelsOf("BertForTokenClassification", named) == Labels{"a", "b", "c"});
    CHECK(labelsOf("BertForMultipleChoice", named).empty());
    CHECK(readConfig(R"({"model_type": "bert")" + named + "}").labels.size() == 3);
    CHECK(readConfig(R"({"model_type": "bert", "id2label": {"0": "LABEL_0", "1": "LABEL_1"}})").labels.empty());
}

TEST_CASE("The weight type is a hint in either spelling", "[models][config]") {
    CHECK(readConfig(llamaWith(R"("torch_dtype": "bfloat16")")).type == DType::BF16);
    CHECK(readConfig(llamaWith(R"("torch_dtype": "bfloat16", "dtype": "float16")")).type == DType::F16);
    CHECK(readConfig(llamaWith(R"("dtype": null)")).type == DType::F32);
    CHECK(readConfig(llamaWith(R"("dtype": "float64")")).type == DType::F32);
}

TEST_CASE("Stop ids come from the generation file first", "[models][config]") {
    const std::string config = llamaWith(R"("eos_token_id": 3)");
    CHECK(readConfig(config).stopIds == Ids{3});
    CHECK(readConfig(config, R"({"eos_token_id": [2, 5]})").stopIds == Ids{2, 5});
    CHECK(readConfig(config, R"({"repetition_penalty": 1.1})").stopIds == Ids{3});
    CHECK(readConfig(R"({"model_type": "llama"})").stopIds == Ids{2});
    CHECK(readConfig(R"({"model_type": "qwen3"})").stopIds.empty());
    CHECK(readConfig(llamaWith(R"("eos_token_id": null)")).stopIds.empty());
    CHECK(readConfig(llamaWith(R"("eos_token_id": [-1, 0, 32000])")).stopIds == Ids{0});
    CHECK_THROWS_WITH(readConfig(config, R"({"eos_token_id": ["</s>"]})"),
                      says("generation_config.json: eos_token_id[0]"));
}

TEST_CASE("A configuration reads the same however it was saved", "[models][config]") {
    CHECK(readConfig("\uFEFF{\"model_type\": \"gpt2\",\r\n\"n_layer\": 3}\r\n").layers == 3);
    CHECK(readConfig(utf16Bytes(u"\uFEFF{\"model_type\": \"gpt2\", \"n_layer\": 3}")).layers == 3);

    const std::string odd = R"("a": [Infinity, -Infinity, NaN, -1], "b": {"__float__": "NaN"}, "c\"": "NaN\\")";
    CHECK(readConfig(llamaWith(odd + R"(, "num_hidden_layers": 3)"), "{" + odd + "}").layers == 3);
}

TEST_CASE("Settings that change nothing are accepted", "[models][config]") {
    CHECK_NOTHROW(readConfig(llamaWith(
        GENERATE(R"("quantization_config": null, "pruned_heads": {}, "rope_interleaved": false, "pretraining_tp": 2)",
                 R"("partial_rotary_factor": 1.0, "layer_types": ["full_attention"], "sliding_window": 16)",
                 R"("sliding_window": 2048)", R"("sliding_window": 16, "use_sliding_window": false)"))));
}

TEST_CASE("Unsupported and impossible settings are refused by name", "[models][config]") {
    const auto [members, message] = GENERATE(table<std::string, std::string>({
        {R"("model_type": "mamba")",
         R"(model_type is "mamba", which Keel does not support; it has llama, gpt2, mistral)"},
        {R"("hidden_act": "relu2")", R"(hidden_act is "relu2")"},
        {R"("rope_scaling": {"type": "dynamic", "factor": 2})", R"(rope_scaling.type is "dynamic")"},
        {R"("rope_parameters": {"rope_type": "longrope"})", "rope_parameters.short_factor is missing"},
        {R"("rope_scaling": {"type": "longrope", "short_factor": [1]})", "one for each of the 64 pairs"},
        {R"("rope_scaling": {"type": "su"})", R"(rope_scaling.type is "su")"},
        {R"("model_type": "modernbert", "rope_scaling": {"type": "longrope"})", R"(type is "longrope")"},
        {R"("model_type": "phi3", "partial_rotary_factor": 0.1)", "one or more whole pairs"},
        {R"("model_type": "phi3", "lm_head_bias": true)", "lm_head_bias is true"},
        {R"("model_type": "phi3", "num_hidden_layers": 1, "sliding_window": 4, "layer_types": ["full_attention"])",
         "sliding_window is for every layer"},
        {R"("model_type": "smollm3", "no_rope_layers": [1, 0])", "expected one for each of 36 layers"},
        {R"("model_type": "mistral3", "text_config": {"model_type": "mistral4"})", "it has mistral, ministral3"},
        {R"("model_type": "qwen3_moe", "num_experts": 4)", "num_experts_per_tok is missing; expected at most the 4"},
        {R"("model_type": "qwen3_5_text", "output_gate_type": "sigmoid")", "output_gate_type"},
        {R"("model_type": "qwen3_5", "text_config": {"hidden_act": "gelu"})", "text_config.hidden_act"},
        {R"("model_type": "qwen3_5_text", "attn_output_gate": false)", "attn_output_gate is false"},
        {R"("model_type": "qwen3_5_text", "linear_num_value_heads": 24)", "a multiple of linear_num_key_heads"},
        {R"("model_type": "qwen3_5_moe_text", "norm_topk_prob": false)", "norm_topk_prob is false"},
        {R"("model_type": "gpt_oss", "swiglu_limit": 0)", "swiglu_limit is 0"},
        {R"("model_type": "gemma2", "use_bidirectional_attention": true)", "use_bidirectional_attention"},
        {R"("model_type": "gemma2", "attn_logit_softcapping": 0)", "attn_logit_softcapping is 0"},
        {R"("model_type": "gemma4_text", "use_bidirectional_attention": "all")", "use_bidirectional_attention"},
        {R"("model_type": "gemma4_text", "num_kv_shared_layers": 26)", "leaves layer 5 no earlier layer"},
        {R"("model_type": "gemma4_text", "per_layer_config": {"30": {}})", "is not one of the 30 layers"},
        {R"("model_type": "gemma4_text", "per_layer_config": {"05": {"skip": ["mlp"]}})", "per_layer_config.05.skip"},
        {R"("model_type": "gemma4_text", "enable_moe_block": true)", "num_experts is missing"},
        {R"("model_type": "gemma4_text", "vocab_size_per_layer_input": 9)", "expected at least vocab_size"},
        {R"("rope_parameters": {"rope_type": "yarn"})", "rope_parameters.factor is missing"},
        {R"("model_type": "mistral", "layer_types": ["full_attention"])", "expected one for each of 32 layers"},
        {R"("model_type": "qwen3", "num_hidden_layers": 1, "layer_types": ["sliding_attention"])",
         "layer_types[0] slides, but"},
        {R"("model_type": "gemma3", "text_config": {"final_logit_softcapping": 30})", "final_logit_softcapping is 30"},
        {R"("model_type": "gemma3", "text_config": {"attn_logit_softcapping": 50})", "text_config.attn_logit"},
        {R"("model_type": "roberta", "pad_token_id": 511)", "max_position_embeddings"},
        {R"("model_type": "mpnet", "relative_attention_num_buckets": 16)", "relative_attention_num_buckets is 16"},
        {R"("model_type": "modernbert", "classifier_pooling": "max")", "classifier_pooling"},
        {R"("model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5})", "belongs under full_attention"},
        {R"("model_type": "bert", "position_embedding_type": "relative_key")", "position_embedding_type"},
        {R"("model_type": "bert", "is_decoder": true)", "is_decoder"},
        {R"("model_type": "bert", "id2label": {"0": "a", "2": "c"})", "id2label.1 is missing"},
        {R"("model_type": "vit", "image_size": 8)", "patch_size is missing; expected no more than image_size"},
        {R"("rope_scaling": {"type": "linear"})", "rope_scaling.factor is missing"},
        {R"("rope_scaling": "linear")", "rope_scaling is \"linear\"; expected an object"},
        {R"("rope_parameters": {"sliding_attention": {}})", "rope_parameters.full_attention is missing"},
        {R"("rope_theta": Infinity)", "rope_theta is Infinity"},
        {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5"},
        {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "rope_parameters.partial_rotary_factor"},
        {R"("quantization_config": {"load_in_8bit": true})", R"(quantization_config is {"load_in_8bit":true})"},
        {R"("quantization": {"bits": 4})", "the weights are already quantized"},
        {R"("transformers_weights": "other.safetensors")", R"(transformers_weights is "other.safetensors")"},
        {R"("sliding_window": 2047)", "sliding_window is 2047"},
        {R"("layer_types": ["full_attention", "sliding_attention"])", "layer_types[1]"},
        {R"("is_causal": false)", "is_causal"},
        {R"("rope_interleaved": true)", "rope_interleaved is true"},
        {R"("model_type": "gpt2", "add_cross_attention": true)", "add_cross_attention"},
        {R"("model_type": "gpt2", "pruned_heads": {"0": [1]})", "pruned_heads"},
        {R"("model_type": "gpt2", "n_head": 7)", "n_head is 7; expected a count that divides the width, 768"},
        {R"("num_hidden_layers": 0)", "num_hidden_layers is 0; expected a whole number from 1 to 4096"},
        {R"("num_attention_heads": 4294967297)", "num_attention_heads is 4294967297"},
        {R"("vocab_size": 1e30)", "vocab_size is 1e+30"},
        {R"("hidden_size": "4096")", R"(hidden_size is "4096")"},
        {R"("hidden_size": 40.5)", "hidden_size is 40.5"},
        {R"("hidden_size": null)", "hidden_size is null"},
        {R"("num_key_value_heads": 5)", "expected a divisor of num_attention_heads, 32"},
        {R"("head_dim": 15)", "head_dim gives heads of size 15"},
        {R"("rms_norm_eps": NaN)", "rms_norm_eps is NaN"},
        {R"("tie_word_embeddings": "false")", "expected true or false"},
    }));
    CHECK_THROWS_WITH(readConfig(llamaWith(members)), says("config.json: ") && says(message));
}

TEST_CASE("A file that is no configuration says why", "[models][config]") {
    CHECK_THROWS_WITH(ModelConfig::read(TemporaryFolder{}.path()), says("config.json: no such file"));
    CHECK_THROWS_WITH(readConfig("\n"), says("is empty"));
    CHECK_THROWS_WITH(ModelConfig::fromJson("{"), says("the configuration: is not valid JSON"));
    CHECK_THROWS_WITH(readConfig("{}"), says("model_type is missing"));
    CHECK_THROWS_WITH(readConfig("[1]"), says("the top level is [1]"));
    CHECK_THROWS_WITH(readConfig("{\n\"a\": 1,\n}"), says("is not valid JSON") && says("line 3"));
    CHECK_THROWS_WITH(readConfig(R"({"a": 1e999})"), says("is not valid JSON"));
    CHECK_THROWS_WITH(readConfig(R"({"a": [1, 2)"), says("it ends early"));
    CHECK_THROWS_WITH(readConfig("{\"a\": \"\xE6\xAD"), says("the file is cut off"));
    CHECK_THROWS_WITH(readConfig("version https://git-lfs.github.com/spec/v1\n"), says("Git LFS pointer"));
}

}  // namespace
}  // namespace keel::test
