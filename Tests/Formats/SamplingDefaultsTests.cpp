#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <filesystem>
#include <string>
#include <string_view>
#include <tuple>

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
        GENERATE(R"("repetition_penalty": 0)", R"("num_beams": 4)", R"("no_repeat_ngram_size": 3)", R"("min_p": 0.05)",
                 R"("typical_p": 0.9)", R"("bad_words_ids": [[1]])", R"("forced_bos_token_id": 0)",
                 R"("temperature": -1)", R"("top_p": 1.5)", R"("top_k": -1)");
    const std::string key = member.substr(1, member.rfind('"') - 1);
    CHECK_THROWS_WITH(readSampling(R"({"do_sample": true, )" + member + "}"),
                      says("generation_config.json: " + key + " is "));
}

}  // namespace
}  // namespace keel::test
