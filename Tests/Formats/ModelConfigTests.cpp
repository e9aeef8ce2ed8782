#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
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
        {R"("model_type": "mamba")", R"(model_type is "mamba", which Keel does not support; it has llama, gpt2)"},
        {R"("hidden_act": "relu2")", R"(hidden_act is "relu2")"},
        {R"("rope_scaling": {"type": "dynamic", "factor": 2})", R"(rope_scaling.type is "dynamic")"},
        {R"("rope_parameters": {"rope_type": "yarn"})", R"(rope_parameters.rope_type is "yarn")"},
        {R"("rope_scaling": {"type": "linear"})", "rope_scaling.factor is missing"},
        {R"("rope_scaling": "linear")", "rope_scaling is \"linear\"; expected an object"},
        {R"("rope_parameters": {"sliding_attention": {}})", "rope_parameters.full_attention is missing"},
        {R"("rope_theta": Infinity)", "rope_theta is Infinity"},
        {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5"},
        {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "rope_parameters.partial_rotary_factor"},
        {R"("quantization_config": {"quant_method": "awq"})", R"(quantization_config is {"quant_method":"awq"})"},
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
}

TEST_CASE("Sampling that Keel cannot express is refused by name", "[formats][config]") {
    const std::string member =
        GENERATE(R"("repetition_penalty": 1.1)", R"("num_beams": 4)", R"("no_repeat_ngram_size": 3)",
                 R"("min_p": 0.05)", R"("typical_p": 0.9)", R"("bad_words_ids": [[1]])", R"("forced_bos_token_id": 0)",
                 R"("temperature": -1)", R"("top_p": 1.5)", R"("top_k": -1)");
    const std::string key = member.substr(1, member.rfind('"') - 1);
    CHECK_THROWS_WITH(readSampling(R"({"do_sample": true, )" + member + "}"),
                      says("generation_config.json: " + key + " is "));
}

}  // namespace
}  // namespace keel::test
