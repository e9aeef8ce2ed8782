#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <filesystem>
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

auto readSampling(std::string_view generation) {
    const TemporaryFolder folder;
    if (!generation.empty()) writeFile(folder / "generation_config.json", generation);
    const Sampling sampling = readSamplingDefaults(folder.path());
    return std::tuple{sampling.temperature, sampling.topK, sampling.topP};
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
    CHECK(readSampling(R"({"a": [Infinity, NaN], "do_sample": true})") == std::tuple{1.0F, 50, 1.0F});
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
        GENERATE(R"("repetition_penalty": 0)", R"("num_beams": 4)", R"("no_repeat_ngram_size": 3)", R"("min_p": 1.05)",
                 R"("typical_p": 0.9)", R"("bad_words_ids": [[1]])", R"("forced_bos_token_id": 0)",
                 R"("temperature": -1)", R"("top_p": 1.5)", R"("top_k": -1)");
    const std::string key = member.substr(1, member.rfind('"') - 1);
    CHECK_THROWS_WITH(readSampling(R"({"do_sample": true, )" + member + "}"),
                      says("generation_config.json: " + key + " is "));
}

TEST_CASE("A setting that the request overrides is not read", "[formats][config]") {
    const TemporaryFolder folder;
    const auto resolve = [&](const std::string& members, const DecodingOptions& options) {
        writeFile(folder / "generation_config.json", R"({"do_sample": true, )" + members + "}");
        const GenerationConfig config{folder.path()};
        CHECK_THROWS_WITH(config.resolve(), says("generation_config.json: "));
        return config.resolve(options);
    };
    CHECK(resolve(R"("typical_p": 0.9, "top_k": -1, "num_beams": 4)", {.temperature = 0}).sampling.temperature == 0);
    CHECK(resolve(R"("top_k": -1, "temperature": 0.5)", {.topK = 3}).sampling.temperature == 0.5F);
    CHECK(resolve(R"("temperature": "hot", "min_p": 0.25)", {.temperature = 2}).sampling.minP == 0.25F);
    CHECK(resolve(R"("top_p": 7, "min_p": 7)", {.topP = 0.5F, .minP = 0}).sampling.topP == 0.5F);
    CHECK(resolve(R"("repetition_penalty": 0)", {.repetitionPenalty = 2}).sampling.repetitionPenalty == 2);
    CHECK(resolve(R"("min_new_tokens": -3)", {.minTokens = 2}).steering.minTokens == 2);
    CHECK(resolve(R"("stop_strings": 3)", {.stopStrings = {{"a"}}}).stopStrings.size() == 1);
}

TEST_CASE("A request's biases replace only the folder's for the same tokens", "[formats][config]") {
    const TemporaryFolder folder;
    writeFile(folder / "generation_config.json",
              R"({"sequence_bias": [[[1], 2.0], [[3], 1.0], [[3], -Infinity]], "suppress_tokens": [-1]})");
    CHECK(GenerationConfig{folder.path()}.resolve({.biases = std::vector<TokenBias>{{{1}, 5}}}).steering.biases ==
          std::vector<TokenBias>{{{1}, 5}, {{3}, -INFINITY}});
    writeFile(folder / "generation_config.json", R"({"forced_eos_token_id": 0})");
    CHECK_THROWS_WITH(GenerationConfig{folder.path()}, says("forced_eos_token_id is 0"));
}

TEST_CASE("A request's bans join the folder's, and its filters ask for draws", "[formats][config]") {
    const TemporaryFolder folder;
    writeFile(folder / "generation_config.json", R"({"suppress_tokens": [4], "stop_strings": "end", "top_k": 9})");
    const Decoding decoding = GenerationConfig{folder.path()}.resolve({.minP = 0.1F, .seed = 7, .bannedTokens = {5}});
    CHECK(decoding.steering.bannedTokens == std::vector{4, 5});
    CHECK(decoding.stopStrings == std::vector<std::string>{"end"});
    CHECK(decoding.sampling.temperature == 1);
    CHECK(decoding.sampling.topK == 0);
    CHECK(decoding.sampling.seed == 7);
}

}  // namespace
}  // namespace keel::test
