// Data that is read in many parts, or is past a limit.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "FineTuning/StreamingEncoder.h"
#include "FineTuning/TrainingFiles.h"
#include "Support/Caps.h"
#include "Support/Checks.h"
#include "Support/Faults.h"

import Keel.Compute;
import Keel.FineTuning;
import Keel.Formats;

using namespace keel;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;

std::string jumble(const std::vector<std::string_view>& parts, std::size_t bytes) {
    std::mt19937 random{4};
    std::string text;
    while (text.size() < bytes) text += parts[random() % parts.size()];
    return text;
}

Ids encodeInParts(const Tokenizer& tokenizer, std::string_view text) {
    Ids ids;
    tuning::StreamingEncoder encoder{
        [&](std::string_view part) { return tokenizer.encode(part, {.addSpecialTokens = false}); },
        [&](const Ids& more) { ids.insert(ids.end(), more.begin(), more.end()); }};
    constexpr std::size_t step = 100'001;  // It splits characters.
    for (std::size_t at = 0; at < text.size(); at += step) encoder.push(text.substr(at, step));
    encoder.finish();
    return ids;
}

struct DataFolder : TemporaryFolder {
    TrainingData read(const std::string& name, const std::string& bytes, const DataOptions& options = {}) const {
        writeFile(*this / name, bytes);
        return TrainingData::read(*this / name, model, ModelConfig::read(model), options);
    }

    ModelFiles model{tinyModel()};
};

}  // namespace

TEST_CASE("A text that is tokenized in parts has the ids of the whole", "[training]") {
    const char* const name = GENERATE("gemma3", "gpt2", "llama2", "llama3", "mistral", "qwen2", "xlmr");
    const Tokenizer tokenizer{sourcePath("Tests/Data/Tokenizers") / name / "tokenizer.json"};
    const std::string text = GENERATE(jumble({" the", "re", ".\n", "\n", "  ", "12", "'s", "é", "長"}, 560'000),
                                      jumble({"th", "e", "12", "3", "。", "長", "e\u0301"}, 300'000));
    CAPTURE(name);
    CHECK((encodeInParts(tokenizer, text) == tokenizer.encode(text, {.addSpecialTokens = false})));
}

TEST_CASE("A text with no good place to cut loses nothing", "[training]") {
    const Tokenizer tokenizer{sourcePath("Tests/Data/Tokenizers/llama3/tokenizer.json")};
    const std::string text = "a" + std::string(300'000, GENERATE('1', ' ', '\n'));
    CHECK((tokenizer.decode(encodeInParts(tokenizer, text)) == text));
}

TEST_CASE("A long file is cut, numbered and labelled as a short one is", "[training]") {
    DataFolder folder;
    const std::string text = jumble({" the", "re", ".\n", " boat"}, 1'200'000) + "\n";
    Ids whole = Tokenizer{tinyModel()}.encode(text);
    whole.push_back(0);
    Ids learnt{whole.front()};
    std::size_t shortPieces = 0;
    for (const Example& piece : folder.read("data.txt", text, {.context = 100}).examples) {
        learnt.insert(learnt.end(), piece.ids.begin() + 1, piece.ids.end());
        shortPieces += piece.ids.size() < 101 ? 1 : 0;
    }
    CHECK((learnt == whole));
    CHECK(shortPieces <= 1);

    const std::string gap(100'000, '\n');
    CHECK_REFUSED(folder.read("data", gap + sums(1) + gap + "{}"), DataError, "line 200002: expected");
    CHECK_REFUSED(folder.read("data.txt", "[\n" + jumble({"{\"text\": \"a boat\"},\n"}, 1'200'000) + "{}]"),
                  std::runtime_error, "is one JSON document");

    folder.model = sourcePath("Tests/Data/Models/bert");
    const std::string first = R"({"text": "a", "label": "z", "note": ")" + std::string(1'200'000, 'n') + "\"}";
    const TrainingData data = folder.read("data", first + gap + R"({"text": "b", "label": "y"})");
    CHECK(data.labels.names == std::vector<std::string>{"y", "z"});
    REQUIRE(data.examples.size() == 2);
    CHECK(data.examples[0].label == 1);
}

TEST_CASE("A run holds its data in a few times the file's size", "[training][limits]") {
    if (KEEL_IS_SANITIZED) SKIP("a sanitizer holds on to freed memory");
    const TemporaryFolder folder;
    const std::string_view line = GENERATE(as<std::string_view>{}, "It was a fine morning.\n",
                                           "{\"text\": \"It was a fine morning.\", \"label\": 1}\n");
    writeFile(folder / "data", jumble({line}, 4 << 20));
    const ModelFiles model{line.starts_with('{') ? sourcePath("Tests/Data/Models/bert") : tinyModel()};
    const Caps caps{24};
    CHECK(FineTuner::plan(DeviceSpec::named("h100"), model, folder / "data", {.steps = 1}).examples > 500);
}

TEST_CASE("Data that is past a limit is refused quickly", "[training][limits]") {
    const DataFolder folder;
    writeFile(folder / "large", "a\n");
    std::filesystem::resize_file(folder / "large", (std::uintmax_t{4} << 30) + 1);
    CHECK_REFUSED(TrainingData::read(folder / "large", folder.model, ModelConfig::read(folder.model)),
                  std::runtime_error, "past the limit of 4 GiB");
    CHECK_REFUSED(folder.read("long.jsonl", "{" + std::string(32 << 20, '0')), DataError,
                  "line 1: it is past the limit of 32 MiB");
    CHECK_REFUSED(folder.read("bad.jsonl", jumble({"{}\n"}, 1'000'000)), DataError, "and 9991 more");
}
