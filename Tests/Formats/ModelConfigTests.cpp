#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Files.h"

import Keel.Compute;
import Keel.Formats;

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

auto sizesOf(const ModelConfig& c) {
    return std::vector<std::int64_t>{c.vocabulary, c.width, c.hiddenWidth, c.contextLimit,
                                     c.layers,     c.heads, c.kvHeads,     c.headSize};
}

auto readSampling(std::string_view generation) {
    const TemporaryFolder folder;
    if (!generation.empty()) writeFile(folder / "generation_config.json", generation);
    const Sampling sampling = readSamplingDefaults(folder.path());
    return std::tuple{sampling.temperature, sampling.topK, sampling.topP};
}

TEST_CASE("A Llama configuration is read in full", "[formats][config]") {
    const ModelConfig config = readConfig(llamaWith(R"(
        "vocab_size": 99, "hidden_size": 24, "intermediate_size": 56, "max_position_embeddings": 300.0,
        "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
        "rms_norm_eps": 1e-5, "hidden_act": "gelu", "tie_word_embeddings": true, "attention_bias": true)"));
    CHECK(config.family == ModelFamily::Llama);
    CHECK(sizesOf(config) == std::vector<std::int64_t>{99, 24, 56, 300, 3, 4, 2, 16});
    CHECK(config.normEpsilon == 1e-5F);
    CHECK(config.activation == Activation::Gelu);
    CHECK(config.tiedEmbeddings);
    CHECK(config.attentionBias);
    CHECK_FALSE(config.mlpBias);
    CHECK(readConfig(llamaWith(R"("mlp_bias": true)")).mlpBias);
}

TEST_CASE("A GPT-2 configuration is read in full", "[formats][config]") {
    const ModelConfig config = readConfig(R"({"model_type": "gpt2", "vocab_size": 99, "n_embd": 24, "n_inner": 56,
        "n_positions": 300, "n_ctx": 7, "n_layer": 3, "n_head": 4, "layer_norm_epsilon": 1e-3,
        "activation_function": "relu", "tie_word_embeddings": false, "scale_attn_weights": false,
        "scale_attn_by_inverse_layer_idx": true})");
    CHECK(config.family == ModelFamily::Gpt2);
    CHECK(sizesOf(config) == std::vector<std::int64_t>{99, 24, 56, 300, 3, 4, 4, 6});
    CHECK(config.normEpsilon == 1e-3F);
    CHECK(config.activation == Activation::Relu);
    CHECK_FALSE(config.tiedEmbeddings);
    CHECK_FALSE(config.scaleScores);
    CHECK(config.scaleScoresByLayer);
    CHECK(readConfig(R"({"model_type": "gpt2", "hidden_size": 36})").width == 36);
}

TEST_CASE("Missing keys take the family's defaults", "[formats][config]") {
    const ModelConfig llama = readConfig(llamaWith(R"("head_dim": null, "num_key_value_heads": null)"));
    CHECK(sizesOf(llama) == std::vector<std::int64_t>{32000, 4096, 11008, 2048, 32, 32, 32, 128});
    CHECK(llama.normEpsilon == 1e-6F);
    CHECK(llama.activation == Activation::Silu);
    CHECK(llama.rotary == Rotary{.theta = 10000});
    CHECK_FALSE(llama.tiedEmbeddings);

    const ModelConfig gpt2 = readConfig(R"({"model_type": "gpt2", "n_inner": null})");
    CHECK(sizesOf(gpt2) == std::vector<std::int64_t>{50257, 768, 3072, 1024, 12, 12, 12, 64});
    CHECK(gpt2.normEpsilon == 1e-5F);
    CHECK(gpt2.activation == Activation::GeluTanh);
    CHECK_FALSE(gpt2.rotary.has_value());
    CHECK((gpt2.tiedEmbeddings && gpt2.attentionBias && gpt2.mlpBias && gpt2.scaleScores));
}

TEST_CASE("Rotary settings mean the same in every spelling", "[formats][config]") {
    const auto rotaryOf = [](const std::string& members) { return readConfig(llamaWith(members)).rotary; };
    const Rotary plain{.theta = 500000};
    CHECK(rotaryOf(R"("rope_theta": 500000.0, "rope_scaling": null)") == plain);
    CHECK(rotaryOf(R"("rope_parameters": {"rope_type": "default", "rope_theta": 500000})") == plain);
    CHECK(rotaryOf(R"("rope_parameters": {"full_attention": {"rope_theta": 500000}})") == plain);
    CHECK(rotaryOf(R"("rope_theta": 7, "rope_scaling": {}, "rope_parameters": {"rope_theta": 500000})") == plain);

    const Rotary linear{.scaling = RotaryScaling::Linear, .factor = 4};
    CHECK(rotaryOf(R"("rope_scaling": {"type": "linear", "factor": 4})") == linear);
    CHECK(rotaryOf(R"("rope_scaling": {"type": "yarn", "rope_type": "linear", "factor": 4},
                      "rope_parameters": {"rope_theta": 7})") == linear);

    const std::string scaling = R"("rope_type": "llama3", "factor": 32, "low_freq_factor": 2, "high_freq_factor": 5)";
    const std::string original = R"(, "original_max_position_embeddings": 2048)";
    const Rotary llama3{500000, RotaryScaling::Llama3, 32, 2, 5, 2048};
    CHECK(rotaryOf(R"("max_position_embeddings": 9000, "rope_theta": 5e5, "rope_scaling": {)" + scaling + original +
                   "}") == llama3);
    CHECK(rotaryOf(R"("rope_parameters": {"rope_theta": 5e5, )" + scaling + "}") == llama3);
}

TEST_CASE("YaRN takes the defaults of transformers", "[formats][config]") {
    const auto yarn = [](const std::string& members, const std::string& family = "llama") {
        return readConfig(R"({"model_type": ")" + family + R"(", "max_position_embeddings": 1000,
                              "rope_scaling": {"type": "yarn", )" +
                          members + "}}");
    };
    const Rotary usual = yarn(R"("factor": 4, "beta_fast": null)").rotary.value();
    CHECK(std::abs(usual.magnitude - 1.1386294) < 1e-7);
    CHECK(std::tuple{usual.originalContext, usual.fastTurns, usual.slowTurns, usual.blendsWholePairs} ==
          std::tuple{1000, 32.0, 1.0, true});
    CHECK(yarn(R"("factor": null, "original_max_position_embeddings": 125)").rotary.value().factor == 8);
    CHECK(std::abs(yarn(R"("factor": 4, "mscale": 2, "mscale_all_dim": 1)").rotary.value().magnitude - 1.1217511) <
          1e-7);
    CHECK(yarn(R"("factor": 4)").contextLimit == 1000);
    CHECK(yarn(R"("factor": 4)", "qwen2").contextLimit == 4000);
}

TEST_CASE("Each family has its own rule for which layers slide", "[formats][config]") {
    const auto [members, pattern] = GENERATE(table<std::string, std::string>({
        {R"("mistral")", "4096 sssssss"},
        {R"("mistral", "sliding_window": null)", ""},
        {R"("qwen2", "sliding_window": 8, "max_window_layers": 2)", ""},
        {R"("qwen2", "sliding_window": 8, "max_window_layers": 2, "use_sliding_window": true)", "8 ffsssss"},
        {R"("qwen3", "use_sliding_window": true)", ""},
        {R"("gemma3_text")", "4096 sssssfs"},
        {R"("gemma3_text", "sliding_window": 512, "sliding_window_pattern": 3)", "512 ssfssfs"},
    }));
    const ModelConfig config = readConfig(R"({"num_hidden_layers": 7, "model_type": )" + members + "}");
    std::string found;
    if (config.window) {
        found = std::to_string(config.window->tokens) + " ";
        for (const bool slides : config.window->layers) found += slides ? 's' : 'f';
    }
    CHECK(found == pattern);
}

TEST_CASE("Llama's relatives have defaults of their own", "[formats][config]") {
    using Sizes = std::vector<std::int64_t>;
    CHECK(sizesOf(readConfig(R"({"model_type": "mistral"})")) == Sizes{32000, 4096, 14336, 131072, 32, 32, 8, 128});
    CHECK(sizesOf(readConfig(R"({"model_type": "qwen2", "num_attention_heads": 64, "num_key_value_heads": null})")) ==
          Sizes{151936, 4096, 22016, 32768, 32, 64, 64, 64});
    CHECK(sizesOf(readConfig(R"({"model_type": "qwen3", "hidden_size": 2560})")) ==
          Sizes{151936, 2560, 22016, 32768, 32, 32, 32, 128});
    CHECK(readConfig(R"({"model_type": "qwen3"})").stopIds.empty());
}

TEST_CASE("Gemma 3 reads the same in version 4, in version 5 and beside a vision tower", "[formats][config]") {
    const std::string older = R"({"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8}})";
    const std::string newer = R"({"model_type": "gemma3_text", "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}})";
    const std::string nested =
        R"({"model_type": "gemma3", "torch_dtype": "bfloat16", "eos_token_id": [1, 106], "text_config": )" + older +
        "}";
    for (const std::string& text : {older, newer, nested}) {
        const ModelConfig config = readConfig(text);
        CHECK(sizesOf(config) == std::vector<std::int64_t>{262208, 2304, 9216, 131072, 26, 8, 4, 256});
        CHECK(config.rotary == Rotary{1e6, RotaryScaling::Linear, 8});
        CHECK(config.window.value().rotary == Rotary{1e4});
        CHECK(config.scoreScale == 1.0F / 16);
        CHECK(config.tiedEmbeddings);
    }
    CHECK(readConfig(nested).stopIds == Ids{1, 106});
    CHECK(readConfig(nested).type == DType::BF16);
}

TEST_CASE("An encoder has labels if its class has a head", "[formats][config]") {
    using Labels = std::vector<std::string>;
    const auto labelsOf = [](const std::string& name, const std::string& members) {
        return readConfig(R"({"model_type": "bert", "architectures": [")" + name + R"("])" + members + "}").labels;
    };
    const std::string named = R"(, "id2label": {"1": "b", "0": "a", "2": "c"})";
    CHECK(labelsOf("BertForSequenceClassification", named) == Labels{"a", "b", "c"});
    CHECK(labelsOf("BertForSequenceClassification", "") == Labels{"LABEL_0", "LABEL_1"});
    CHECK(labelsOf("BertForTokenClassification", named).empty());
    CHECK(readConfig(R"({"model_type": "bert")" + named + "}").labels.size() == 3);
    CHECK(readConfig(R"({"model_type": "bert", "id2label": {"0": "LABEL_0", "1": "LABEL_1"}})").labels.empty());
}

TEST_CASE("The weight type is a hint in either spelling", "[formats][config]") {
    CHECK(readConfig(llamaWith(R"("torch_dtype": "bfloat16")")).type == DType::BF16);
    CHECK(readConfig(llamaWith(R"("torch_dtype": "bfloat16", "dtype": "float16")")).type == DType::F16);
    CHECK(readConfig(llamaWith(R"("dtype": null)")).type == DType::F32);
    CHECK(readConfig(llamaWith(R"("dtype": "float64")")).type == DType::F32);
}

TEST_CASE("Stop ids come from the generation file first", "[formats][config]") {
    const std::string config = llamaWith(R"("eos_token_id": 3)");
    CHECK(readConfig(config).stopIds == Ids{3});
    CHECK(readConfig(config, R"({"eos_token_id": [2, 5]})").stopIds == Ids{2, 5});
    CHECK(readConfig(config, R"({"repetition_penalty": 1.1})").stopIds == Ids{3});
    CHECK(readConfig(R"({"model_type": "llama"})").stopIds == Ids{2});
    CHECK(readConfig(llamaWith(R"("eos_token_id": null)")).stopIds.empty());
    CHECK(readConfig(llamaWith(R"("eos_token_id": [-1, 0, 32000])")).stopIds == Ids{0});
    CHECK_THROWS_WITH(readConfig(config, R"({"eos_token_id": ["</s>"]})"),
                      says("generation_config.json: eos_token_id[0]"));
}

TEST_CASE("A configuration reads the same however it was saved", "[formats][config]") {
    CHECK(readConfig("\uFEFF{\"model_type\": \"gpt2\",\r\n\"n_layer\": 3}\r\n").layers == 3);
    CHECK(readConfig(utf16Bytes(u"\uFEFF{\"model_type\": \"gpt2\", \"n_layer\": 3}")).layers == 3);

    const std::string odd = R"("a": [Infinity, -Infinity, NaN, -1], "b": {"__float__": "NaN"}, "c\"": "NaN\\")";
    CHECK(readConfig(llamaWith(odd + R"(, "num_hidden_layers": 3)"), "{" + odd + "}").layers == 3);
    CHECK(readSampling("{" + odd + R"(, "do_sample": true})") == std::tuple{1.0F, 50, 1.0F});
}

TEST_CASE("Settings that change nothing are accepted", "[formats][config]") {
    CHECK_NOTHROW(readConfig(llamaWith(
        GENERATE(R"("quantization_config": null, "pruned_heads": {}, "rope_interleaved": false, "pretraining_tp": 2)",
                 R"("partial_rotary_factor": 1.0, "layer_types": ["full_attention"], "sliding_window": 16)",
                 R"("sliding_window": 2048)", R"("sliding_window": 16, "use_sliding_window": false)"))));
}

TEST_CASE("Unsupported and impossible settings are refused by name", "[formats][config]") {
    const auto [members, message] = GENERATE(table<std::string, std::string>({
        {R"("model_type": "mamba")",
         R"(model_type is "mamba", which Keel does not support; it has llama, gpt2, mistral)"},
        {R"("hidden_act": "relu2")", R"(hidden_act is "relu2")"},
        {R"("rope_scaling": {"type": "dynamic", "factor": 2})", R"(rope_scaling.type is "dynamic")"},
        {R"("rope_parameters": {"rope_type": "longrope"})", R"(rope_parameters.rope_type is "longrope")"},
        {R"("rope_parameters": {"rope_type": "yarn"})", "rope_parameters.factor is missing"},
        {R"("model_type": "mistral", "layer_types": ["full_attention"])", "expected one for each of 32 layers"},
        {R"("model_type": "qwen3", "layer_types": ["sliding_attention"])", "layer_types[0] slides, but"},
        {R"("model_type": "gemma3_text", "final_logit_softcapping": 30)", "final_logit_softcapping is 30"},
        {R"("model_type": "gemma3", "text_config": {"use_bidirectional_attention": true})", "text_config.use_bidi"},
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

TEST_CASE("A file that is no configuration says why", "[formats][config]") {
    CHECK_THROWS_WITH(ModelConfig::read(TemporaryFolder{}.path()), says("config.json: no such file"));
    CHECK_THROWS_WITH(readConfig("\n"), says("is empty"));
    CHECK_THROWS_WITH(readConfig("{}"), says("model_type is missing"));
    CHECK_THROWS_WITH(readConfig("[1]"), says("the top level is [1]"));
    CHECK_THROWS_WITH(readConfig("{\n\"a\": 1,\n}"), says("is not valid JSON") && says("line 3"));
    CHECK_THROWS_WITH(readConfig(R"({"a": 1e999})"), says("is not valid JSON"));
    CHECK_THROWS_WITH(readConfig(R"({"a": [1, 2)"), says("it ends early"));
    CHECK_THROWS_WITH(readConfig("{\"a\": \"\xE6\xAD"), says("it is cut off"));
    CHECK_THROWS_WITH(readConfig("version https://git-lfs.github.com/spec/v1\n"), says("Git LFS pointer"));
}

TEST_CASE("Sampling defaults are those of transformers", "[formats][config]") {
    const std::tuple greedy{0.0F, 0, 1.0F};
    CHECK(readSampling("") == greedy);
    CHECK(readSampling(R"({"temperature": 0.6, "min_p": 0.1})") == greedy);
    CHECK(readSampling(R"({"do_sample": true, "top_p": 0})") == greedy);
    CHECK(readSampling(R"({"do_sample": true, "temperature": 0.6, "top_p": 0.9})") == std::tuple{0.6F, 50, 0.9F});
    CHECK(readSampling(R"({"do_sample": true, "top_k": 0, "temperature": null})") == std::tuple{1.0F, 0, 1.0F});
    CHECK(readSampling(R"({"repetition_penalty": 1.0, "num_beams": 1, "min_length": 0, "suppress_tokens": [],
                          "forced_eos_token_id": null, "max_length": 20, "length_penalty": 2.0})") == greedy);
    CHECK_THROWS_WITH(readSamplingDefaults(TemporaryFolder{} / "absent"), says("no such folder"));
}

TEST_CASE("An older folder keeps its sampling settings in config.json", "[formats][config]") {
    const TemporaryFolder folder;
    writeFile(folder / "config.json", R"({"do_sample": true, "top_k": 7})");
    CHECK(readSamplingDefaults(folder.path()).topK == 7);
    writeFile(folder / "generation_config.json", "{}");
    CHECK(readSamplingDefaults(folder.path()).temperature == 0);
    writeFile(folder / "generation_config.json", R"({"repetition_penalty": 1.25})");
    CHECK(readSamplingDefaults(folder.path()).repetitionPenalty == 1.25F);
}

TEST_CASE("Sampling that Keel cannot express is refused by name", "[formats][config]") {
    const std::string member =
        GENERATE(R"("repetition_penalty": 0)", R"("num_beams": 4)", R"("no_repeat_ngram_size": 3)", R"("min_p": 0.05)",
                 R"("typical_p": 0.9)", R"("bad_words_ids": [[1]])", R"("forced_bos_token_id": 0)",
                 R"("temperature": -1)", R"("top_p": 1.5)", R"("top_k": -1)");
    const std::string key = member.substr(1, member.rfind('"') - 1);
    CHECK_THROWS_WITH(readSampling(R"({"do_sample": true, )" + member + "}"),
                      says("generation_config.json: " + key + " is "));
}

}  // namespace
}  // namespace keel::test
