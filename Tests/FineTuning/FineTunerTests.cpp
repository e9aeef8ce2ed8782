// Runs from one folder to another.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "FineTuning/BlowUp.h"
#include "FineTuning/TrainingFiles.h"
#include "Support/Checks.h"
#include "Support/FileSizeLimit.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;
using nlohmann::json;

namespace {

namespace fs = std::filesystem;

struct Workshop {
    explicit Workshop(DeviceId device = Cpu::id, const std::string& lines = sums(12)) : context(contextOn(device)) {
        writeFile(data, lines);
    }

    FineTuner start(const fs::path& to) const { return {*context, model, data, to, options}; }
    std::vector<StepRecord> run(const fs::path& to) const {
        FineTuner tuner = start(to);
        while (!tuner.isDone()) tuner.step();
        tuner.finish();
        return tuner.history();
    }

    std::unique_ptr<IExecutionContext> context;
    TemporaryFolder folder;
    fs::path model = tinyModel();
    fs::path data = folder / "data.jsonl";
    fs::path output = folder / "tuned";
    FineTuningOptions options{.model = {.chunk = 32}, .steps = 6, .learningRate = 2e-3};
};

fs::path testModel(const std::string& name) {
    return sourcePath("Tests/Data/Models/" + name);
}

}  // namespace

TEMPLATE_TEST_CASE("A tuned decoder loads, and scores its data as it did in training", "[training]", Cpu, Cuda) {
    Workshop shop{TestType::id, R"({"text": "a red boat sails"})"};
    shop.model = GENERATE(tinyModel(), testModel("Text/gpt2"));
    const TemporaryFolder asDecoder{shop.model};
    if (shop.model != tinyModel()) {
        json config = json::parse(readFile(shop.model / "config.json"));
        config["architectures"] = {"GPT2LMHeadModel"};
        writeFile(asDecoder / "config.json", config.dump());
        shop.model = asDecoder.path();
    }
    shop.options.model.type = DType::F32;
    shop.options.model.loraRank = GENERATE(0, 2);
    shop.options.validationFile = shop.data;
    const std::vector<StepRecord> history = shop.run(shop.output);
    CHECK(history.back().validationLoss < history.front().result.loss);

    const Example example = TrainingData::read(shop.data, shop.model, ModelConfig::read(shop.model)).examples.at(0);
    Generator generator{*shop.context, shop.output, {.type = DType::F32, .context = 32}};
    const std::vector<float> scores = generator.score(example.ids);
    const float loss = -std::reduce(scores.begin(), scores.end()) / static_cast<float>(scores.size());
    CHECK(std::abs(loss - history.back().validationLoss.value()) < 1e-3);
}

TEMPLATE_TEST_CASE("A model with a new head learns the data's labels, and loads", "[training]", Cpu, Cuda) {
    Workshop shop{TestType::id, labelled};
    const std::string name = GENERATE("bert", "bert-classifier", "Text/roberta", "Text/modernbert", "Text/qwen3");
    shop.model = testModel(name);
    shop.options = {.model = {.type = DType::F32, .loraRank = name == "Text/qwen3" ? 0 : GENERATE(0, 2)},
                    .steps = 30,
                    .learningRate = 1e-2,
                    .validationFile = shop.data};
    CAPTURE(name, shop.options.model.loraRank);
    const float trained = shop.run(shop.output).back().validationLoss.value();

    TextEncoder encoder{*shop.context, shop.output, {.type = DType::F32}};
    REQUIRE(encoder.config().labels == std::vector<std::string>{"air", "land", "water"});
    const auto single = encoder.classify(std::vector<std::string>{"a boat", "kite", "two boats sail"});
    const auto pair = encoder.classify(std::vector<TextPair>{{"the red car", "on a road"}});
    const float loss = -std::log(single[0].probabilities[2] * single[1].probabilities[0] * single[2].probabilities[2] *
                                 pair[0].probabilities[1]) /
                       4;
    CHECK(std::abs(loss - trained) < 1e-3);
    CHECK(loss < 0.5);

    if (name != "bert" || shop.options.model.loraRank == 0) return;
    // These are what PEFT needs to rebuild it.
    const json adapter = json::parse(readFile(shop.output / "adapter_config.json"));
    CHECK(adapter["modules_to_save"] == json::array({"classifier", "pooler.dense"}));
    CHECK(adapter["target_modules"].size() == 6);
    CHECK(SafeTensors{shop.output / "adapter_model.safetensors"}.contains(
        "base_model.model.bert.encoder.layer.2.attention.self.key.lora_B.weight"));
}

TEST_CASE("A whole model keeps its files, its types, its tie and what was not trained", "[training]") {
    Workshop shop;
    const TemporaryFolder base{tinyModel()};
    HostWeights weights{SafeTensors{base.path()}};
    weights.add("vision.scale", DType::F32, {2}, std::vector{0.1, 7.0});
    SafeTensors::write(base / "model.safetensors", weights);
    shop.model = base.path();
    shop.options.chatTemplate = turnsTemplate;
    const auto before = contentsOf(base.path());
    shop.run(shop.output);

    CHECK(contentsOf(base.path()) == before);
    auto written = contentsOf(shop.output);
    for (const char* const name : {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"})
        CHECK(written[name] == before.at(name));
    CHECK(written["chat_template.jinja"] == turnsTemplate);
    CHECK(std::ranges::count(written["log.jsonl"], '\n') == 6);
    CHECK(written["loss.svg"].starts_with("<svg"));

    const SafeTensors tuned{shop.output};
    REQUIRE(tuned.names() == weights.names());
    for (const std::string& name : tuned.names()) {
        const auto [type, shape, byteFormat] = weights.describe(name);
        REQUIRE(tuned.describe(name).type == type);
        REQUIRE(tuned.describe(name).shape == shape);
        std::vector<std::byte> old(shape.elements() * sizeOf(type));
        std::vector<std::byte> now(old.size());
        weights.read(name, 0, old);
        tuned.read(name, 0, now);
        CAPTURE(name);
        if (!name.ends_with("norm.weight")) CHECK((old == now) == (name == "vision.scale"));
    }
}

TEMPLATE_TEST_CASE("A resumed run writes the bytes of one that was never stopped", "[training]", Cpu, Cuda) {
    Workshop shop{TestType::id};
    shop.options.model.loraRank = GENERATE(0, 2);
    shop.options.model.dropout = 0.1F;
    shop.options.model.seed = 9;
    shop.options.validationFile = shop.data;
    shop.run(shop.folder / "whole");

    shop.options.resume = true;
    for (const int steps : {1, 2, 4}) {
        FineTuner tuner = shop.start(shop.output);
        while (std::ssize(tuner.history()) < steps) tuner.step();
        tuner.checkpoint();
        tuner.step();  // This one is lost.
    }
    writeFile(shop.output / ".keel-1.partial", "what a killed run left");
    shop.run(shop.output);
    CHECK((contentsOf(shop.output) == contentsOf(shop.folder / "whole")));
}

TEST_CASE("A run resumes only as it began, though it may go on for longer", "[training]") {
    Workshop shop;
    shop.options.model.loraRank = 2;
    shop.options.schedule = Schedule::Constant;
    shop.run(shop.output);
    const auto finished = contentsOf(shop.output);
    CHECK_REFUSED(shop.start(shop.output), std::runtime_error, "holds an earlier run");

    shop.options.resume = true;
    const auto refuses = [&](const char* words, const std::function<void(FineTuningOptions&)>& change) {
        FineTuningOptions options = shop.options;
        change(options);
        CHECK_THROWS_WITH(FineTuner(*shop.context, shop.model, shop.data, shop.output, options),
                          Catch::Matchers::ContainsSubstring(words));
    };
    refuses("the seed 0, so it cannot be resumed with 1", [](FineTuningOptions& options) { options.model.seed = 1; });
    refuses("the loraRank 2", [](FineTuningOptions& options) { options.model.loraRank = 0; });
    refuses("the learningRate 0.002", [](FineTuningOptions& options) { options.learningRate = 1; });
    refuses("has taken 6 steps", [](FineTuningOptions& options) { options.steps = 5; });
    writeFile(shop.data, sums(13));
    refuses("other data", [](FineTuningOptions&) {});
    writeFile(shop.data, sums(12));
    CHECK((contentsOf(shop.output) == finished));

    shop.options.steps = 9;
    shop.run(shop.output);
    shop.run(shop.folder / "whole");
    CHECK((contentsOf(shop.output) == contentsOf(shop.folder / "whole")));
}

TEST_CASE("The output is never the model, a folder of other files, or another run's", "[training]") {
    Workshop shop;
    shop.model = shop.folder / "model";
    fs::copy(tinyModel(), shop.model);
    fs::create_directory_symlink(shop.model, shop.folder / "link");
    shop.options.resume = GENERATE(false, true);
    for (const char* const spelling : {"model", "model/", "model/.", "link", "absent/../model", "absent/../link"})
        CHECK_REFUSED(shop.start(shop.folder / spelling), std::runtime_error, "holds the model");
    CHECK_REFUSED(shop.start(shop.folder.path()), std::runtime_error, "has other files, such as 'data.jsonl'");
    CHECK_REFUSED(shop.start(shop.data), std::runtime_error, "is not a folder");
    CHECK_REFUSED(shop.start(""), std::runtime_error, "cannot be the output");
    CHECK((contentsOf(shop.model) == contentsOf(tinyModel())));

    writeFile(shop.data, "{\"text\": 1}");
    CHECK_THROWS_AS(shop.start(shop.output), DataError);
    CHECK(!exists(shop.output));

    writeFile(shop.data, sums(3));
    const FineTuner running = shop.start(shop.output);
    shop.options.resume = true;
    CHECK_REFUSED(shop.start(shop.output), std::runtime_error, "in use by another run");
}

// Never write those folders again: they stand for what users have stored.
TEST_CASE("A run that an earlier Keel stopped goes on as if it had not", "[training]") {
    Workshop shop{Cpu::id, readFile(sourcePath("Tests/Data/Training/stopped-v1.jsonl"))};
    shop.options = {.model = {.type = DType::F32, .loraRank = 1, .loraLayers = {"k_proj"}},
                    .steps = 4,
                    .learningRate = 0.01,
                    .schedule = Schedule::Constant,
                    .resume = true};
    fs::copy(sourcePath("Tests/Data/Training") / GENERATE("stopped-v1", "stopped-v2"), shop.output);
    CHECK(shop.start(shop.output).history().size() == 2);
    const std::vector<StepRecord> resumed = shop.run(shop.output);
    const std::vector<StepRecord> whole = shop.run(shop.folder / "whole");
    REQUIRE(resumed.size() == whole.size());
    for (std::size_t i = 0; i < whole.size(); ++i)
        CHECK(std::abs(resumed[i].result.loss - whole[i].result.loss) < 1e-4);
}

TEST_CASE("A resumed run tells its template the day on which it began", "[training]") {
    Workshop shop{Cpu::id,
                  R"({"messages": [{"role": "user", "content": "Day?"}, {"role": "assistant", "content": "A"}]})"};
    shop.options = {.model = {.chunk = 64, .loraRank = 1}, .steps = 1, .resume = true};
    shop.options.chatTemplate = std::string{"29 Feb 2024 00:00"} + turnsTemplate;
    const StepRecord expected = shop.run(shop.folder / "fixed").at(0);

    shop.options.chatTemplate = std::string{"{{ strftime_now('%d %b %Y %H:%M') }}"} + turnsTemplate;
    shop.start(shop.output).checkpoint();
    const auto backdate = [&](const char* date) {
        json settings = json::parse(readFile(shop.output / "training.json"));
        settings.at("date") = date;
        writeFile(shop.output / "training.json", settings.dump());
    };
    backdate("2023-02-29");
    CHECK_REFUSED(shop.start(shop.output), std::runtime_error, "expected a date");
    backdate("2024-02-29");
    CHECK(shop.run(shop.output).at(0).result == expected.result);
}

TEST_CASE("A run whose checkpoint was deleted is not started again over its result", "[training]") {
    Workshop shop;
    {
        FineTuner tuner = shop.start(shop.output);
        tuner.step();
        tuner.finish();
    }
    fs::remove(shop.output / "training.checkpoint");
    shop.options.resume = true;
    CHECK_REFUSED(shop.start(shop.output), std::runtime_error, "no longer has its run's checkpoint");
}

TEST_CASE("A full disk leaves no part of a model, and loses no checkpoint", "[training]") {
    Workshop shop;
    FineTuner tuner = shop.start(shop.output);
    tuner.step();
    tuner.checkpoint();
    tuner.step();
    const auto before = contentsOf(shop.output);
    {
        const FileSizeLimit limit{1 << 20};
        CHECK_REFUSED(tuner.checkpoint(), std::runtime_error, "cannot be written");
        CHECK_REFUSED(tuner.finish(), std::runtime_error, "model.safetensors");
    }
    CHECK((contentsOf(shop.output) == before));
    tuner.finish();
    CHECK(TrainingCheckpoint{shop.output / "training.checkpoint"}.steps() == 2);
}

TEST_CASE("A run that diverges ends, and writes no model", "[training]") {
    Workshop shop;
    shop.options = {.model = {.chunk = 32}, .steps = 40, .learningRate = 1e38, .schedule = Schedule::Constant};
    CHECK_REFUSED(shop.run(shop.output), std::runtime_error, "not finite in the last 10 steps");
    CHECK(!exists(shop.output / "model.safetensors"));
    CHECK(readFile(shop.output / "log.jsonl").ends_with("\"skipped\":true}\n"));
}

TEST_CASE("A loss has blown up if it leaps and stays high", "[training]") {
    const auto stepOf = [](const std::vector<float>& losses) {
        const std::optional<tuning::BlowUp> found = tuning::findBlowUp(losses);
        return found ? found->index + 1 : 0;
    };
    CHECK(stepOf({3, 2.5, 2.6F, 2.4F, 11}) == 5);
    CHECK(stepOf({3, 2.5, 2, 3.5, 7, 12, NAN, 9, 8}) == 5);
    CHECK(stepOf({3, 2.5, 2, 12, 9, 2.2F}) == 0);
    CHECK(stepOf({0.7F, 0.01F, 0.02F, 0.01F, 0.8F}) == 0);
    CHECK(stepOf({1, 9, 1, 1, 8}) == 0);
    CHECK(stepOf({NAN, 3, INFINITY}) == 0);
    CHECK(stepOf({}) == 0);
}

TEST_CASE("Weights that the last step left infinite are not written", "[training]") {
    Workshop shop;
    shop.options = {.model = {.chunk = 32, .loraRank = GENERATE(0, 2)}, .steps = 1, .learningRate = 1e300};
    CHECK_REFUSED(shop.run(shop.output), std::runtime_error, "not finite in");
    for (const auto& [name, bytes] : contentsOf(shop.output)) CHECK((name == "log.jsonl" || name == "training.json"));
}

TEST_CASE("A run does not resume once its model has another template", "[training]") {
    Workshop shop;
    const TemporaryFolder base{tinyModel()};
    shop.model = base.path();
    shop.start(shop.output).checkpoint();
    writeFile(base / "chat_template.jinja", turnsTemplate);
    shop.options.resume = true;
    CHECK_REFUSED(shop.start(shop.output), std::runtime_error, "other files for its tokenizer");
}

TEST_CASE("An adapter merges into a family with towers, experts, or sliced or shared layers", "[training]") {
    Workshop shop{Cpu::id, R"({"text": "abbabaab"})"};
    const TemporaryFolder base{testModel(GENERATE("gemma4", "gpt-oss", "mistral3", "phi3", "qwen3.5", "qwen3.5-moe"))};
    writeFile(base / "tokenizer.json", R"({"model": {"type": "BPE", "vocab": {"a": 1, "b": 2}, "merges": []}})");
    shop.model = base.path();
    shop.options.model.type = DType::F32;
    shop.options.model.loraRank = 2;
    shop.options.validationFile = shop.data;
    const std::vector<StepRecord> history = shop.run(shop.output);
    CHECK(history.back().validationLoss < history.front().result.loss - 0.1F);

    const Example example = TrainingData::read(shop.data, shop.model, ModelConfig::read(shop.model)).examples.at(0);
    const std::vector<float> scores =
        Generator{*shop.context, shop.output, {.type = DType::F32, .context = 32}}.score(example.ids);
    const float loss = -std::reduce(scores.begin(), scores.end()) / static_cast<float>(scores.size());
    CHECK(std::abs(loss - history.back().validationLoss.value()) < 1e-3);
}

TEST_CASE("A model with experts gets a LoRA on its attention, and cannot be trained whole", "[training]") {
    const auto plan = [](const ModelTrainerOptions& model) {
        return FineTuner::plan(DeviceSpec::named("h100"), testModel("qwen3-moe"), {}, {.model = model});
    };
    CHECK(plan({.loraRank = 2}).footprint ==
          plan({.loraRank = 2, .loraLayers = {"q_proj", "k_proj", "v_proj", "o_proj"}}).footprint);
    CHECK_REFUSED(plan({}), std::invalid_argument, "cannot be trained whole");
}

TEST_CASE("A pass is no larger than its data within a budget, nor than its sequences within a chunk", "[training]") {
    const Workshop shop;
    const auto plan = [&](const FineTuningOptions& options) {
        return FineTuner::plan(shop.context->getSpec(), shop.model, shop.data, options);
    };
    CHECK(plan({.budget = std::size_t{1} << 30}).options.chunk == plan({}).options.chunk);
    CHECK(plan({.model = {.sequences = 3, .chunk = 256}, .epochs = 1}).steps == 12 / 3);
}
