// Each family against what transformers gave for the same folder.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using nlohmann::json;

/// In fp32 every log-probability is close. In 16 bits the error is at most half as large again as transformers' own.
void checkScores(Generator& generator, DType type, const json& expected, double fp32Tolerance) {
    const std::vector<float> found = generator.score(expected["ids"].get<Ids>());
    const auto wanted = expected["logProbs"].get<std::vector<double>>();
    REQUIRE(found.size() == wanted.size());
    double worst = 0;
    double squares = 0;
    for (std::size_t i = 0; i < found.size(); ++i) {
        worst = std::max(worst, std::abs(found[i] - wanted[i]));
        squares += std::pow(found[i] - wanted[i], 2);
    }
    REQUIRE(std::isfinite(squares));
    if (type == DType::F32) {
        CHECK(worst < fp32Tolerance);
    } else {
        CHECK(std::sqrt(squares / found.size()) <=
              1.5 * expected[type == DType::BF16 ? "bf16Error" : "fp16Error"].get<double>());
    }
}

void checkLearnt(DeviceId device, const std::string& name) {
    const auto context = contextOn(device);
    const json expected = json::parse(readFile(sourcePath("Tests/Data/Models/Learnt/" + name + ".json")));
    std::filesystem::path folder = sourcePath(expected["model"].get<std::string>());
    try {
        if (!exists(folder)) folder = findModelFolder(expected["model"].get<std::string>());
    } catch (const std::runtime_error& error) {
        SKIP(error.what());
    }
    const Tokenizer tokenizer{folder};
    CHECK(tokenizer.encode(expected["text"].get<std::string>()) == expected["ids"].get<Ids>());
    for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
        CAPTURE(toString(type));
        Generator generator{*context, folder, {.type = type, .context = 512}};
        checkScores(generator, type, expected, 2e-3);
        if (type != DType::F32) continue;
        const Ids ids = generator.generate({tokenizer.encode(expected["prompt"].get<std::string>()), 32}).ids;
        CHECK(ids == expected["greedy"].get<Ids>());
        CHECK(tokenizer.decode(ids) == expected["greedyText"].get<std::string>());
    }
}

}  // namespace

TEMPLATE_TEST_CASE("Tiny models agree with transformers", "[models]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (const std::string name : {"llama", "llama-tied-biased", "llama3", "gpt2", "gpt2-options"}) {
        const std::filesystem::path folder = sourcePath("Tests/Data/Models/" + name);
        const json expected = json::parse(readFile(folder / "expected.json"));
        Request request{expected["ids"].get<Ids>(), std::ssize(expected["greedy"])};
        request.prompt.resize(expected["promptLength"]);

        for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
            // A chunk of one scores through the kernels that decode.
            for (const std::int64_t chunk : {1, 27, 256}) {
                CAPTURE(name, toString(type), chunk);
                Generator generator{*context, folder, {.type = type, .chunk = chunk}};
                checkScores(generator, type, expected, 1e-4);
                if (type != DType::BF16) CHECK(generator.generate(request).ids == expected["greedy"].get<Ids>());
            }
        }
    }
}

TEMPLATE_TEST_CASE("The bundled model agrees with transformers", "[models]", Cpu, Cuda) {
    checkLearnt(TestType::id, "keel-tiny");
}

TEST_CASE("GPT-2 agrees with transformers", "[models][real]") {
    checkLearnt(Cpu::id, "gpt2");
}

TEST_CASE("SmolLM2 agrees with transformers", "[models][real]") {
    checkLearnt(Cpu::id, "smollm2");
}
