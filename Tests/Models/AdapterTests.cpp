// LoRA adapters, against what PEFT computes with them unmerged.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;
using nlohmann::json;

namespace {

namespace fs = std::filesystem;

/// A copy of an adapter, free to be edited.
struct Fixture {
    explicit Fixture(const std::string& name) : folder(sourcePath("Tests/Data/Adapters/" + name)) {}

    ModelFiles files() const { return {base, folder.path()}; }
    std::vector<std::int32_t> ids() const { return expected["ids"]; }

    void patch(const std::string& settings) const {
        writeFile(folder / "adapter_config.json", patchJson(readFile(folder / "adapter_config.json"), settings));
    }
    void edit(const std::function<void(HostWeights&)>& change) const {
        HostWeights weights{SafeTensors{folder / "adapter_model.safetensors"}};
        change(weights);
        SafeTensors::write(folder / "adapter_model.safetensors", weights);
    }

    std::vector<float> scores(IExecutionContext& context, const ModelFiles& from) const {
        return Generator{context, from, {.type = DType::F32, .context = 32}}.score(ids());
    }
    double errorOf(const std::vector<float>& found) const {
        REQUIRE(found.size() == expected["values"].size());
        double largest = 0;
        for (std::size_t i = 0; i < found.size(); ++i)
            largest = std::max(largest, std::abs(found[i] - expected["values"][i].get<double>()));
        return largest;
    }

    TemporaryFolder folder;
    json expected = json::parse(readFile(folder / "expected.json"));
    fs::path base = sourcePath("Tests/Data/Models/" + expected["base"].get<std::string>());
};

constexpr double tolerance = 2e-4;

std::vector<double> valuesOf(const WeightSource& source, const std::string& name) {
    const auto [type, shape, byteFormat] = source.describe(name);
    std::vector<std::byte> bytes(shape.elements() * sizeOf(type));
    source.read(name, 0, bytes);
    return decode(type, bytes);
}

}  // namespace

TEMPLATE_TEST_CASE("A language model with an adapter scores as it does in PEFT", "[models][adapter]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name =
        GENERATE("plain", "patterns", "saved-modules", "tied-embedding", "tied-head", "kept-tied", "kept-tied-whole",
                 "more-tokens", "more-tokens-once", "copied-embedding", "transposed");
    CAPTURE(name);
    const Fixture adapter{name};
    Generator generator{*context, adapter.files(), {.type = DType::F32}};
    CHECK(adapter.errorOf(generator.score(adapter.ids())) < tolerance);
    CHECK(generator.footprint() ==
          Generator::footprint(context->getSpec(), ModelConfig::read(adapter.files()), {.type = DType::F32}));
    CHECK(context->getMemoryUse().deviceBytes == generator.footprint().total());
}

TEST_CASE("Only an adapter that parts the head from the embedding costs memory", "[models][adapter]") {
    const auto weightsOf = [](const ModelFiles& files) {
        return Generator::footprint(DeviceSpec::named("h100"), ModelConfig::read(files)).weights;
    };
    const std::size_t tied = weightsOf(sourcePath("Tests/Data/Models/llama-tied-biased"));
    CHECK(weightsOf(Fixture{"kept-tied"}.files()) == tied);
    CHECK(weightsOf(Fixture{"kept-tied-whole"}.files()) == tied);
    CHECK(weightsOf(Fixture{"tied-head"}.files()) > tied);
}

TEST_CASE("An adapter is found beside the weights, and finds its base model", "[models][adapter]") {
    CpuExecutionContext context;
    const Fixture adapter{"plain"};
    CHECK(adapter.errorOf(adapter.scores(context, adapter.base)) > 100 * tolerance);

    const TemporaryFolder both{adapter.base};
    for (const char* const name : {"adapter_config.json", "adapter_model.safetensors"})
        fs::copy(adapter.folder / name, both.path());
    CHECK(adapter.errorOf(adapter.scores(context, both.path())) < tolerance);
    Generator inSteps{context, ModelConfig::read(both.path()), SafeTensors{both.path()}};
    CHECK(adapter.errorOf(inSteps.score(adapter.ids())) < tolerance);
    const Fixture other{"patterns"};
    CHECK(other.errorOf(other.scores(context, {both.path(), other.folder.path()})) < tolerance);

    CHECK_REFUSED(adapter.scores(context, adapter.folder.path()), std::runtime_error, "hf download keel/llama");
    adapter.patch(json{{"base_model_name_or_path", adapter.base}}.dump());
    CHECK(adapter.errorOf(adapter.scores(context, adapter.folder.path())) < tolerance);
}

TEST_CASE("A fine-tune's own tokenizer and stop ids come before its base model's", "[models][adapter]") {
    const Fixture adapter{"plain"};
    CHECK(adapter.files().tokenizer() == adapter.base);
    writeFile(adapter.folder / "tokenizer.json", "{}");
    writeFile(adapter.folder / "generation_config.json", R"({"eos_token_id": 77})");
    CHECK(adapter.files().tokenizer() == adapter.folder.path());
    CHECK(ModelConfig::read(adapter.files()).stopIds == std::vector{77});
}

TEST_CASE("An adapter's tensors may be named as any trainer leaves them", "[models][adapter]") {
    CpuExecutionContext context;
    const Fixture adapter{"plain"};
    const std::string prefix = GENERATE("", "_orig_mod.base_model.model.", "base_model.model._orig_mod.");
    adapter.edit([&](HostWeights& weights) {
        for (const std::string& name : weights.names()) {
            const std::string inModel = name.substr(name.find(".model.") + 7);
            weights.rename(name, prefix + inModel.substr(0, inModel.rfind('.')) + ".default.weight");
        }
    });
    CHECK(adapter.errorOf(adapter.scores(context, adapter.files())) < tolerance);
}

TEST_CASE("An adapter may have tensors for a part that is not loaded, and weights that its base lacks",
          "[models][adapter]") {
    CpuExecutionContext context;
    const Fixture adapter{"plain"};
    HostWeights base{SafeTensors{adapter.base}};
    adapter.edit([&](HostWeights& weights) {
        for (const std::string& name : weights.names())
            weights.rename(name, std::string{name}.insert(name.find("layers."), "language_model."));
        const std::string tower = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj.";
        weights.add(tower + "lora_A.weight", DType::F32, {2, 1}, std::vector{1.0, 1.0});
        weights.add(tower + "lora_B.weight", DType::F32, {1, 2}, std::vector{1.0, 1.0});
        weights.add("base_model.model.model.language_model.norm.weight", DType::F32, {48},
                    valuesOf(base, "model.norm.weight"));
    });
    base.remove("model.norm.weight");
    CHECK(adapter.errorOf(Generator{context, ModelConfig::read(adapter.files()), base}.score(adapter.ids())) <
          tolerance);
}

TEST_CASE("An adapter's folder gives its own tokenizer with no base at hand, or else the base's", "[models][adapter]") {
    const Fixture adapter{"embedder"};
    const std::vector<std::int32_t> ids = Tokenizer{adapter.base}.encode("the keel");
    {
        const TemporaryFolder complete{adapter.folder.path()};
        for (const char* const name : {"tokenizer.json", "tokenizer_config.json"})
            fs::copy(adapter.base / name, complete.path());
        CHECK(Tokenizer{complete.path()}.encode("the keel") == ids);
    }
    adapter.patch(json{{"base_model_name_or_path", adapter.base}}.dump());
    CHECK(Tokenizer{adapter.folder.path()}.encode("the keel") == ids);
}

TEST_CASE("Modules that the configuration does not target are left alone", "[models][adapter]") {
    CpuExecutionContext context;
    const Fixture narrowed{"plain"};
    narrowed.patch(GENERATE(R"({"layers_to_transform": 1})", R"({"target_modules": ".*\\.1\\..*"})",
                            R"({"exclude_modules": ".*\\.0\\..*"})"));
    const Fixture trimmed{"plain"};
    trimmed.edit([](HostWeights& weights) {
        for (const std::string& name : weights.names()) {
            if (name.find(".0.") != std::string::npos) weights.remove(name);
        }
    });
    CHECK(narrowed.scores(context, narrowed.files()) == trimmed.scores(context, trimmed.files()));
}

TEMPLATE_TEST_CASE("Encoders take adapters, and a classifier's own labels", "[models][adapter]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Fixture embedder{"embedder"};
    TextEncoder bert{*context, embedder.files(), {.type = DType::F32}};
    CHECK(embedder.errorOf(bert.embed(std::vector<Encoding>{{embedder.ids()}}).at(0)) < tolerance);

    const Fixture labelled{"new-labels"};
    const auto another = contextOn(TestType::id);
    TextEncoder classifier{*another, labelled.files(), {.type = DType::F32}};
    CHECK(labelled.errorOf(classifier.classify(std::vector<Encoding>{{labelled.ids()}}).at(0).logits) < tolerance);
    CHECK(classifier.config().labels.at(4) == "LABEL_4");
    writeFile(labelled.folder / "config.json", R"({"problem_type": "regression", "architectures": ["BertModel"],
        "id2label": {"0": "a", "1": "b", "2": "c", "3": "d", "4": "e"}})");
    const ModelConfig named = ModelConfig::read(labelled.files());
    CHECK(named.labels.at(4) == "e");
    CHECK(named.spec().textEncoder.value().labels.problem == ProblemType::Regression);
}

TEST_CASE("An adapter brings every layer of a classifier's head", "[models][adapter]") {
    CpuExecutionContext context;
    const Fixture adapter{GENERATE("roberta-labels", "distilbert-labels")};
    TextEncoder classifier{context, adapter.files(), {.type = DType::F32}};
    CHECK(adapter.errorOf(classifier.classify(std::vector<Encoding>{{adapter.ids()}}).at(0).logits) < tolerance);
}

TEMPLATE_TEST_CASE("An image model takes an adapter, on its convolution too", "[models][adapter]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Fixture adapter{"images"};
    ImageEncoder vit{*context, ModelConfig::read(adapter.files()), SafeTensors{adapter.base}, {DType::F32, 1}};
    std::vector<float> pixels(vit.network().view("pixels").shape.elements());
    for (std::size_t i = 0; i < pixels.size(); ++i) pixels[i] = static_cast<float>(i % 23) / 11 - 1;
    vit.network().write("pixels", pixels);
    vit.network().run();
    CHECK(adapter.errorOf(vit.network().read<float>("logits")) < tolerance);
}

TEMPLATE_TEST_CASE("An adapter is merged before the weights are quantized", "[models][adapter][loading]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const bool isTransposed = GENERATE(false, true);
    const Fixture adapter{isTransposed ? "transposed" : "plain"};
    HostWeights merged{SafeTensors{adapter.base}};
    // With few bits in the factors, every product is exact and the merge has one right answer.
    adapter.edit([&](HostWeights& factors) {
        for (const std::string& name : factors.names()) {
            std::vector<double> values = valuesOf(factors, name);
            for (double& value : values) value = std::round(value * 16) / 16;
            factors.add(name, DType::BF16, factors.describe(name).shape, values);
        }
        for (const std::string& name : merged.names()) {
            const std::string module = "base_model.model." + name.substr(0, name.rfind('.'));
            if (!name.ends_with(".weight") || !factors.contains(module + ".lora_A.weight")) continue;
            const std::vector<double> a = valuesOf(factors, module + ".lora_A.weight");
            const std::vector<double> b = valuesOf(factors, module + ".lora_B.weight");
            const std::size_t inputs = a.size() / 2;
            const std::size_t outputs = b.size() / 2;
            std::vector<double> sums = valuesOf(merged, name);
            for (std::size_t i = 0; i < sums.size(); ++i) {
                const std::size_t in = isTransposed ? i / outputs : i % inputs;
                const std::size_t out = isTransposed ? i % outputs : i / inputs;
                sums[i] += 2.5 * (b[2 * out] * a[in] + b[2 * out + 1] * a[inputs + in]);
            }
            merged.add(name, DType::F32, merged.describe(name).shape, sums);
        }
    });
    const GeneratorOptions options{.context = 32, .quantization = GENERATE(Quantization::Fp8, Quantization::Int4)};
    const std::vector<float> wanted =
        Generator{*context, ModelConfig::read(adapter.base), merged, options}.score(adapter.ids());
    CHECK(Generator{*context, adapter.files(), options}.score(adapter.ids()) == wanted);
}

TEST_CASE("Loaded weights are shared only with the adapter that they have", "[models][adapter]") {
    CpuExecutionContext context;
    const Fixture adapter{"plain"};
    const ModelConfig adapted = ModelConfig::read(adapter.files());
    const Generator base{context, adapter.base};
    CHECK_REFUSED((Generator{context, adapted, base.weights()}), std::invalid_argument, "merged as weights load");
    const Generator first{context, adapter.files()};
    const Generator second{context, adapted, first.weights()};
    CHECK(adapter.errorOf(Generator{context, adapted, second.weights()}.score(adapter.ids())) < tolerance);
}

TEST_CASE("What is not plain LoRA for this model is refused by name", "[models][adapter]") {
    CpuExecutionContext context;
    const auto refuses = [&](const char* words, const std::function<void(const Fixture&)>& change) {
        const Fixture adapter{"plain"};
        change(adapter);
        CHECK_REFUSED(adapter.scores(context, adapter.files()), std::runtime_error, words);
    };
    const auto refusesSetting = [&](const char* key, const json& value) {
        refuses(key, [&](const Fixture& adapter) { adapter.patch(json{{key, value}}.dump()); });
    };
    refusesSetting("peft_type", "PREFIX_TUNING");
    refusesSetting("use_dora", true);
    refusesSetting("lora_bias", true);
    refusesSetting("init_lora_weights", "pissa_niter_4");
    refusesSetting("alora_invocation_tokens", {1, 2});
    refusesSetting("trainable_token_indices", {0});
    refusesSetting("layer_replication", {{0, 1}, {0, 2}});
    refusesSetting("use_next_years_variant", true);
    refusesSetting("task_type", "SEQ_CLS");
    refusesSetting("rank_pattern", {{"(", 2}});
    refuses("of rank 3", [](const Fixture& adapter) { adapter.patch(R"({"r": 3})"); });
    refuses("has no weights for", [](const Fixture& adapter) { adapter.patch(R"({"target_modules": ["wte"]})"); });
    refuses("adapter_model.bin", [](const Fixture& adapter) {
        fs::rename(adapter.folder / "adapter_model.safetensors", adapter.folder / "adapter_model.bin");
    });
    refuses("no adapter_config.json",
            [](const Fixture& adapter) { fs::remove(adapter.folder / "adapter_config.json"); });

    const std::string query = "base_model.model.model.layers.0.self_attn.q_proj.";
    const auto refusesTensors = [&](const char* words, const std::function<void(HostWeights&)>& change) {
        refuses(words, [&](const Fixture& adapter) { adapter.edit(change); });
    };
    refusesTensors("its other factor", [&](HostWeights& weights) { weights.remove(query + "lora_B.weight"); });
    refusesTensors("lora_magnitude_vector", [&](HostWeights& weights) {
        weights.add(query + "lora_magnitude_vector", DType::F32, {1}, std::vector{1.0});
    });
    refusesTensors("is for another model", [&](HostWeights& weights) {
        weights.add(query + "lora_A.weight", DType::F32, {2, 1}, std::vector{1.0, 1.0});
    });
    const Fixture ofGpt2{"transposed"};
    CHECK_REFUSED(ofGpt2.scores(context, {sourcePath("Tests/Data/Models/llama"), ofGpt2.folder.path()}),
                  std::runtime_error, "is for another model");
}
