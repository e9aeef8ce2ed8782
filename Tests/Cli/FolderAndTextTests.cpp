// The keel program on damaged folders, and on texts that are taken whole.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Checks.h"
#include "Support/Files.h"
#include "Support/Programs.h"

import Keel.Test;

using namespace keel::test;
using nlohmann::json;

namespace {

json readData(const std::string& name) {
    return json::parse(readFile(sourcePath("Tests/Data/" + name)));
}

/// A model, and a command that loads it.
struct Kind {
    std::string folder;
    std::vector<std::string> command;
};

}  // namespace

TEST_CASE("keel footprint refuses a folder in the words that loading it would", "[cli]") {
    const Kind decoder{"Models/keel-tiny", {"generate", "--prompt", "a"}};
    const Kind encoder{"Tests/Data/Models/bert", {"embed", "--file", "/dev/null"}};
    const Kind images{"Tests/Data/Models/vit", {"classify", sourcePath("README.md")}};
    // A file gets a merge patch, or these bytes if it is not JSON. With neither it is removed.
    const auto check = [](const Kind& kind, const std::string& name, const std::string& change,
                          const std::string& words) {
        CAPTURE(kind.folder, name, change);
        const TemporaryFolder folder{sourcePath(kind.folder)};
        const std::string file = folder / name;
        writeFile(file, change.starts_with('{') ? patchJson(readFile(file), change) : change);
        if (change.empty()) std::filesystem::remove(file);
        if (name == "pytorch_model.bin") std::filesystem::remove(folder / "model.safetensors");

        std::vector<std::string> load = kind.command;
        load.insert(load.begin() + 1, {folder.path(), "--device", "cpu"});
        const Outcome stated = runProgram("keel", {"footprint", folder.path(), "--target", "h100"});
        CHECK(stated.status == 1);
        CHECK(stated.output.empty());
        CHECK_THAT(stated.messages, says(words));
        CHECK(stated.messages == runProgram("keel", load).messages);
    };
    for (const Kind& kind : {decoder, encoder, images}) {
        const std::string weights = readFile(sourcePath(kind.folder) / "model.safetensors");
        check(kind, "config.json", R"({"intermediate_size": 8})", "to be floating-point [8, ");
        check(kind, "config.json", R"({"num_hidden_layers": 9})", "tensor");
        check(kind, "config.json", R"({"num_hidden_layers": 1})", "has no place in the model");
        check(kind, "model.safetensors", weights.substr(0, weights.size() / 2), "model.safetensors");
        check(kind, "pytorch_model.bin", "PK", "reads only safetensors");
    }
    for (const Kind& kind : {decoder, encoder}) {
        check(kind, "tokenizer.json", "", "has no tokenizer.json");
        check(kind, "tokenizer_config.json", R"({"tokenizer_class": "Mine"})", "tokenizer_class");
    }
    check(images, "preprocessor_config.json", "", "preprocessor_config.json");
    check(images, "preprocessor_config.json", R"({"resample": 99})", "resample");
}

TEST_CASE("keel footprint checks a tokenizer ahead of the weights' download, and a draft's weights", "[cli]") {
    const std::string model = sourcePath("Models/keel-tiny");
    const TemporaryFolder folder{model};
    writeFile(folder / "config.json", patchJson(readFile(folder / "config.json"), R"({"num_hidden_layers": 1})"));
    CHECK_THAT(runProgram("keel", {"footprint", model, "--draft", folder.path()}).messages, says("has no place"));

    std::filesystem::remove(folder / "model.safetensors");
    writeFile(folder / "model.safetensors.index.json", R"({"weight_map": {"a": "model-1-of-2.safetensors"}})");
    CHECK(runProgram("keel", {"footprint", folder.path()}).status == 0);
    writeFile(folder / "tokenizer.json", R"({"model": {"type": "WordLevel"}})");
    CHECK_THAT(runProgram("keel", {"footprint", folder.path()}).messages, says("WordLevel"));
}

TEMPLATE_TEST_CASE("keel score gives transformers' strided perplexity of a long text", "[cli]", Cpu, Cuda) {
    const std::string device = toString(contextOn(TestType::id)->getDeviceId());
    const TemporaryFolder folder;
    writeFile(folder / "text", readData("Models/Learnt/keel-tiny.json")["text"].get<std::string>());
    for (const json& expected : readData("Models/Learnt/keel-tiny-windows.json")) {
        CAPTURE(expected["stride"].dump());
        std::vector<std::string> command{"score",     sourcePath("Models/keel-tiny"),
                                         "--file",    folder / "text",
                                         "--device",  device,
                                         "--weights", "fp32",
                                         "--context", expected["context"].dump()};
        if (2 * expected["stride"].get<int>() != expected["context"].get<int>())
            command.insert(command.end(), {"--stride", expected["stride"].dump()});
        const json result = resultOf(command);
        const std::vector<double> found = result["logProbs"];
        const std::vector<double> wanted = expected["logProbs"];
        CHECK(std::ranges::equal(found, wanted, [](double a, double b) { return std::abs(a - b) < 2e-4; }));
        CHECK(std::abs(result["perplexity"].get<double>() / expected["perplexity"].get<double>() - 1) < 1e-4);
        CHECK(result["context"] == expected["context"]);
    }
}

TEST_CASE("keel tokenize gives the tokenizers library's offsets", "[cli]") {
    const std::string model = sourcePath("Tests/Data/Tokenizers/xlmr");
    const json expected = readData("Tokenizers/xlmr/expected.json").at(10);
    const TemporaryFolder folder;
    writeFile(folder / "text", expected["text"].get<std::string>());
    const json result = resultOf({"tokenize", model, "--file", folder / "text", "--offsets"});
    json places = json::array();
    for (std::size_t i = 0; i < result["offsets"].size(); ++i) {
        const json& word = result["words"][i];
        places.insert(places.end(),
                      {result["offsets"][i][0], result["offsets"][i][1], word.is_null() ? json(-1) : word});
    }
    CHECK(result["ids"] == expected["ids"]);
    CHECK(places == expected["places"]);

    writeFile(folder / "text", "\xEF\xBB\xBF\n<s>");
    CHECK(runProgram("keel", {"tokenize", model, "--file", folder / "text", "--offsets"}).output ==
          "1\t0\t0\t-\t\"\"\n1\t1\t4\t0\t\"<s>\"\n2\t0\t0\t-\t\"\"\n");
}
