#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "Compute/PackedWeights.h"
#include "Support/Configs.h"

#include "Models/QuantizedFolders.h"

import Keel.Test.Sweep;

using namespace keel;
using namespace keel::test;
using nlohmann::json;

namespace {

const std::vector<std::string>& fixtures() {
    static const std::vector<std::string> names{"fp8-block",
                                                "fp8-tensor",
                                                "awq",
                                                "awq-experts",
                                                "gptq",
                                                "gptq-order",
                                                "gptq-v2",
                                                "compressed-fp8",
                                                "compressed-fp4",
                                                "compressed-int4",
                                                "compressed-order",
                                                "mxfp4"};
    return names;
}

double distance(const std::vector<float>& found, const std::vector<float>& wanted) {
    REQUIRE(found.size() == wanted.size());
    double squares = 0;
    for (std::size_t i = 0; i < found.size(); ++i) squares += std::pow(found[i] - wanted[i], 2);
    return std::sqrt(squares / static_cast<double>(found.size()));
}

constexpr const char* down = "model.layers.0.mlp.down_proj.";

}  // namespace

TEMPLATE_TEST_CASE("Quantized folders hold what their own libraries do", "[models][stored]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (const std::string& name : fixtures()) {
        CAPTURE(name);
        const json expected = expectedOf(name);
        const OpenedDecoder opened{context->getSpec(), quantizedFolder(name)};
        const Network network{*context, opened.plan, *opened.weights};
        const auto held = network.storedWeights();
        for (const auto& [matrix, checksum] : expected["checksums"].items()) {
            CAPTURE(matrix);
            const std::vector<float> expanded = floatsOf(*opened.weights, matrix);
            CHECK(checksumOf(expanded) == checksum.template get<std::uint32_t>());
            REQUIRE(held->describe(matrix).type == DType::F32);  // Only what is quantized is read back so.
            const std::vector<float> values = heldValues(*held, *opened.weights, matrix);
            // NVFP4's library divides by the scale of the whole matrix, and Keel multiplies by its inverse.
            if (packedFormatOf(*opened.weights, matrix) == Quantization::Nvfp4) {
                CHECK(std::ranges::equal(values, expanded,
                                         [](float a, float b) { return std::abs(a - b) <= 0x1p-22F * std::abs(b); }));
            } else {
                CHECK(checksumOf(values) == checksum.template get<std::uint32_t>());
            }
        }
    }
}

TEMPLATE_TEST_CASE("Quantized folders compute what transformers does from their expansion", "[models][stored]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const char* const ownError = TestType::id.type == DeviceType::Cpu ? "errorOnCpu" : "errorOnGpu";
    for (const std::string& name : fixtures()) {
        CAPTURE(name);
        const json expected = expectedOf(name);
        CHECK(distance(scoresOf(*context, quantizedFolder(name), {.type = DType::F32}), expected["logProbs"]) < 1e-5);
        CHECK(distance(scoresOf(*context, quantizedFolder(name)), expected["logProbs"]) <=
              1.5 * expected[ownError].template get<double>());
    }
}

TEMPLATE_TEST_CASE("Stored scales may be negative or zero", "[models][stored]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const TemporaryFolder folder{quantizedFolder("gptq")};
    editWeights(folder, [](HostWeights& weights) {
        for (const std::string& name : weights.names()) {
            if (!name.ends_with(".scales")) continue;
            std::vector<double> scales = decode(DType::F16, bytesOf(weights, name));
            for (std::size_t i = 0; i < scales.size(); ++i) scales[i] *= static_cast<double>(i % 3) - 1;
            weights.add(name, DType::F16, weights.describe(name).shape, scales);
        }
    });
    const char* const ownError = TestType::id.type == DeviceType::Cpu ? "errorOnCpu" : "errorOnGpu";
    CHECK(distance(scoresOf(*context, folder.path()), scoresOf(*context, folder.path(), {.type = DType::F32})) <=
          1.5 * expectedOf("gptq")[ownError].template get<double>());
}

TEST_CASE("A quantized folder's footprint is known from its config.json alone", "[models][stored]") {
    const DeviceSpec card = DeviceSpec::named("h100");
    for (const std::string& name : fixtures()) {
        CAPTURE(name);
        const ModelConfig alone = ModelConfig::fromJson(readFile(quantizedFolder(name) / "config.json"));
        const Footprint footprint = Generator::footprint(card, alone, {.context = 2});
        CHECK(footprint == Generator::footprint(card, ModelConfig::read(quantizedFolder(name)), {.context = 2}));
        CHECK(footprint.weights < Generator::footprint(card, alone, {.type = DType::BF16, .context = 2}).weights);
    }
}

TEST_CASE("Expanded and repacked tensors can be read in any pieces", "[models][stored]") {
    const CpuExecutionContext context;
    for (const std::string& name : fixtures()) {
        const OpenedDecoder opened{context.getSpec(), quantizedFolder(name)};
        for (const std::string& matrix : opened.weights->names()) {
            std::vector<std::string> tensors{matrix};
            if (const Quantization format = packedFormatOf(*opened.weights, matrix); format != Quantization::None) {
                for (const PackedSection& section : sectionsOf({format}))
                    tensors.push_back(matrix + suffixOf(format, section.kind));
            }
            for (const std::string& tensor : tensors) {
                CAPTURE(name, tensor);
                const std::vector<std::byte> whole = bytesOf(*opened.weights, tensor);
                std::vector<std::byte> pieces(whole.size());
                for (std::size_t at = 0, size = 3; at < whole.size(); at += size, size = size * 7 % 1999)
                    opened.weights->read(tensor, at, std::span{pieces}.subspan(at, std::min(size, whole.size() - at)));
                CHECK(pieces == whole);
                CHECK_THROWS_AS(opened.weights->read(tensor, 1, pieces), std::out_of_range);
            }
        }
    }
}

TEST_CASE("The tensors say which layers are quantized, whatever the configuration lists", "[models][stored]") {
    CpuExecutionContext context;
    const TemporaryFolder folder{quantizedFolder("awq")};
    patchConfig(folder, R"({"quantization_config": {"modules_to_not_convert": ["mlp"]}})");
    CHECK(scoresOf(context, folder.path()) == scoresOf(context, quantizedFolder("awq")));
    CHECK(Generator{context, folder.path()}.footprint() == Generator{context, quantizedFolder("awq")}.footprint());
}

TEST_CASE("Another format is made from the exact expansion, and the stored one is kept", "[models][stored]") {
    CpuExecutionContext context;
    const auto [name, format] =
        GENERATE(std::pair{"gptq-order", Quantization::Int4Group64}, std::pair{"compressed-fp4", Quantization::Fp8});
    const OpenedDecoder opened{context.getSpec(), quantizedFolder(name)};
    const HostWeights expanded{*opened.weights};
    const ModelConfig plain = ModelConfig::fromJson(
        patchJson(readFile(quantizedFolder(name) / "config.json"), R"({"quantization_config": null})"));
    const GeneratorOptions options{.context = 64, .quantization = format};
    CHECK(scoresOf(context, quantizedFolder(name), options) ==
          Generator{context, plain, expanded, options}.score(expectedOf(name)["ids"].get<std::vector<std::int32_t>>()));
}

TEST_CASE("An adapter is merged into the expansion of the matrices that it changes", "[models][stored]") {
    CpuExecutionContext context;
    const TemporaryFolder adapter;
    writeFile(adapter / "adapter_config.json",
              R"({"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["v_proj"]})");
    HostWeights factors;
    const std::string layer = "base_model.model.model.layers.0.self_attn.v_proj.";
    factors.add(layer + "lora_A.weight", DType::F32, {1, 64}, std::vector(64, 0.5));
    factors.add(layer + "lora_B.weight", DType::F32, {32, 1}, std::vector(32, 0.25));
    SafeTensors::write(adapter / "adapter_model.safetensors", factors);

    const ModelFiles files{quantizedFolder("gptq-order"), adapter.path()};
    const std::vector<float> exact = scoresOf(context, files, {.type = DType::F32});
    CHECK(distance(exact, expectedOf("gptq-order")["logProbs"]) > 0.1);
    CHECK(distance(scoresOf(context, files), exact) < 2 * expectedOf("gptq-order")["errorOnCpu"].get<double>());
    const TemporaryFolder bare;
    writeFile(bare / "config.json", readFile(files.base() / "config.json"));
    CHECK(Generator::footprint(context.getSpec(), ModelConfig::read({bare.path(), adapter.path()})) ==
          Generator{context, files}.footprint());
}

TEMPLATE_TEST_CASE("A LoRA trains over stored codes, and the weights themselves do not", "[models][stored]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name = GENERATE("gptq-order", "compressed-fp4");
    const ModelConfig model = ModelConfig::read(quantizedFolder(name));
    const SafeTensors weights{quantizedFolder(name)};
    const std::vector examples{Example{expectedOf(name)["ids"]}};
    const auto lossesIn = [&](std::optional<DType> type) {
        ModelTrainer trainer{
            *context, model, weights, {.type = type, .chunk = 64, .loraRank = 2, .optimizer = {.learningRate = 1e-2}}};
        std::vector<float> losses;
        while (losses.size() < 6) losses.push_back(trainer.trainer().result(trainer.step(examples)).loss);
        return losses;
    };
    const std::vector<float> exact = lossesIn(DType::F32);
    CHECK(exact.back() < exact.front() - 0.3);
    CHECK(distance(lossesIn(std::nullopt), exact) < 0.03);
    const DeviceSpec& target = context->getSpec();
    CHECK(ModelTrainer::resolve(target, model, {.loraRank = 2}).quantization == Quantization::Stored);
    CHECK_REFUSED(ModelTrainer::resolve(target, model, {.type = DType::BF16}), std::invalid_argument, "give it a LoRA");
}

TEST_CASE("A run over stored codes resumes only with the same codes, scales and order", "[models][stored]") {
    CpuExecutionContext context;
    const ModelConfig model = ModelConfig::read(quantizedFolder("gptq-order"));
    const ModelTrainerOptions options{.chunk = 64, .loraRank = 2};
    const TemporaryFolder run;
    ModelTrainer{context, model, SafeTensors{quantizedFolder("gptq-order")}, options}.trainer().save(run / "saved");
    const auto resume = [&](const std::filesystem::path& folder) {
        return ModelTrainer{context, model, SafeTensors{folder}, options, TrainingCheckpoint{run / "saved"}};
    };
    CHECK(resume(quantizedFolder("gptq-order")).trainer().steps() == 0);
    for (const std::string part : {"qweight", "qzeros", "scales", "g_idx"}) {
        CAPTURE(part);
        const TemporaryFolder folder{quantizedFolder("gptq-order")};
        std::array<std::uint32_t, 8> words{};
        SafeTensors{folder.path()}.read(down + part, 0, std::as_writable_bytes(std::span{words}));
        // Groups must keep their sizes.
        part == "g_idx" ? void(std::ranges::reverse(words)) : void(words[0] ^= 1);
        overwrite(folder, down + part, words);
        CHECK_REFUSED(resume(folder.path()), std::runtime_error, "is a checkpoint of another model");
    }
}

TEST_CASE("A quantized decoder embeds texts too", "[models][stored]") {
    CpuExecutionContext context;
    const TemporaryFolder folder{quantizedFolder("compressed-order")};
    const std::filesystem::path embedder = sourcePath("Tests/Data/Models/bert");
    std::filesystem::create_directory(folder / "1_Pooling");
    writeFile(folder / "modules.json", readFile(embedder / "modules.json"));
    writeFile(folder / "1_Pooling/config.json", R"({"pooling_mode_mean_tokens": true})");
    const ModelConfig model = ModelConfig::read(folder.path());
    const std::vector texts{Encoding{.ids = {2, 14, 15, 9}}};
    TextEncoder stored{context, model, SafeTensors{folder.path()}, {.chunk = 64}};
    TextEncoder exact{context, model, SafeTensors{folder.path()}, {.type = DType::F32, .chunk = 64}};
    CHECK(stored.footprint().weights < exact.footprint().weights / 2);
    CHECK(distance(stored.embed(texts).at(0), exact.embed(texts).at(0)) < 0.003);
}

TEST_CASE("Settings are read as published folders spell them", "[models][stored]") {
    using enum Quantization;
    const auto group = [](const std::string& weights, const std::string& more) {
        return R"("compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights": {)" + weights +
               "}}}, " + more;
    };
    // The formats of attention, of the experts and of the head.
    const std::vector<std::pair<std::string, std::array<Quantization, 3>>> cases{
        {R"("fp8", "fmt": "e4m3", "weight_block_size": [128, 128], "scale_fmt": "ue8m0")", {Fp8Block, Fp8Block, None}},
        {R"("fp8", "weight_block_size": null, "ignored_layers": ["model.layers.0.self_attn.q_proj"])",
         {None, Fp8, None}},
        {R"("fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["*.experts"])", {Fp8, None, None}},
        {R"("awq", "version": "GEMM", "modules_to_not_convert": ["mlp.gate", "model.layers.1."])", {Int4, Int4, None}},
        {R"("gptq", "group_size": 32, "dynamic": {"-:.*attn.*": {}}, "lm_head": true)",
         {None, Int4Group32, Int4Group32}},
        {R"("gptq", "desc_act": true, "static_groups": true, "dynamic": null, "meta": {})", {Int4, Int4, None}},
        {R"("gptq", "modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.up_proj"]])", {Int4, None, None}},
        {R"("gptq", "dynamic": {"lm_head": {}, "-:.*attn.*": {}})", {None, Int4, None}},
        {R"("gptq", "lm_head": false, "dynamic": {"+:.*": {"group_size": 64}})", {Int4Group64, Int4Group64, None}},
        {R"("gptq", "lm_head": true, "modules_in_block_to_quantize": [["self_attn.q_proj"]])", {Int4, None, Int4}},
        {R"("awq", "dynamic": {"-:.*attn.*": {}})", {None, Int4, None}},
        {R"("mxfp4")", {None, Mxfp4, None}},
        {group(R"("num_bits": 8, "type": "float")", R"("format": "naive-quantized", "sparsity_config": {})"),
         {Fp8, Fp8, Fp8}},
        {group(
             R"("num_bits": 4, "type": "float", "strategy": "group", "group_size": 16, "actorder": null)",
             R"("ignore": ["re:.*self_attn.*", "re:.*gate$", "model.layers.0.mlp", "lm_head"], "transform_config": {})"),
         {None, Nvfp4, None}}};
    for (const auto& [scheme, formats] : cases) {
        CAPTURE(scheme);
        const ModelConfig model = ModelConfig::fromJson(
            patchedConfig("qwen3-moe", R"({"quantization_config": {"quant_method": )" + scheme + "}}"));
        const PolicyByName policy = detail::quantizeBlocks(model, model.spec().decoder.value().names, Stored);
        CHECK(policy("layers.0.self_attn.q_proj.weight") == ParameterPolicy{formats[0]});
        CHECK(policy("layers.0.mlp.experts.gate_up_proj") == ParameterPolicy{formats[1]});
        CHECK(policy("lm_head.weight") == ParameterPolicy{formats[2]});
    }
}

TEST_CASE("Any other scheme is refused by name", "[models][stored]") {
    const auto compressed = [](const std::string& weights, const std::string& more = "") {
        return R"("compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights": {)" + weights +
               "}}}" + more;
    };
    const std::string int4 = R"("num_bits": 4, "group_size": 64)";
    const std::vector<std::pair<std::string, std::string>> cases{
        {R"("bitsandbytes")", R"(quant_method is "bitsandbytes", which Keel does not support; it has awq, )"},
        {R"("gptq", "bits": 8)", "bits is 8"},
        {R"("gptq", "group_size": 16)", "group_size is 16"},
        {R"("gptq", "checkpoint_format": "marlin")", R"(checkpoint_format is "marlin")"},
        {R"("gptq", "is_marlin_format": true)", "is_marlin_format is true"},
        {R"("gptq", "dynamic": {"+:.*mlp": {"bits": 3}})", "bits is 3"},
        {R"("gptq", "dynamic": {"-:(": {}})", "is not a pattern that Keel can follow"},
        {R"("awq", "version": "GEMV")", R"(version is "GEMV")"},
        {R"("awq", "zero_point": false)", "zero_point is false"},
        {R"("fp8", "fmt": "e5m2")", R"(fmt is "e5m2")"},
        {R"("fp8", "weight_block_size": [1, 32])", "weight_block_size is [1,32]"},
        {compressed(R"("num_bits": 8, "strategy": "channel")"), "num_bits is 8"},
        {compressed(R"("num_bits": 4, "strategy": "tensor")"), R"(strategy is "tensor")"},
        {compressed(R"("num_bits": 8, "type": "float", "group_size": 32, "strategy": "group")"),
         R"(strategy is "group")"},
        {compressed(R"("num_bits": 6, "type": "float")"), "num_bits is 6"},
        {compressed(int4, R"(, "format": "marlin-24")"), R"(format is "marlin-24")"},
        {compressed(int4, R"(, "sparsity_config": {"format": "sparse-bitmask"})"), R"(format is "sparse-bitmask")"},
        {compressed(int4, R"(, "transform_config": {"config_groups": {}})"), "transform_config is"},
        {compressed(int4, R"(, "keel": {"version": 2})"), "a newer Keel wrote this folder"},
        {compressed(int4, R"(, "keel": {"version": 1, "weights": "fp8"})"), "is not what config_groups describes"}};
    for (const auto& [scheme, words] : cases) {
        const std::string patch = R"({"quantization_config": {"quant_method": )" + scheme + "}}";
        CHECK_REFUSED(ModelConfig::fromJson(patchedConfig("llama", patch)), std::runtime_error, words);
    }
    const char* const gptq = R"({"quantization_config": {"quant_method": "gptq", "desc_act": true}})";
    CHECK_REFUSED(ModelConfig::fromJson(patchedConfig("vit", gptq)), std::runtime_error, "an image model");
    CHECK_REFUSED(
        Generator::footprint(DeviceSpec::named("h100"), ModelConfig::fromJson(patchedConfig("qwen3-moe", gptq))),
        std::invalid_argument, "have an activation order");
}

TEST_CASE("Damaged or inconsistent tensors are refused by name", "[models][stored]") {
    CpuExecutionContext context;
    using Edit = std::function<void(const TemporaryFolder&)>;
    const auto set = [](const std::string& tensor, auto value) -> Edit {
        return [=](const TemporaryFolder& folder) { overwrite(folder, tensor, value); };
    };
    const auto patch = [](const std::string& settings) -> Edit {
        return
            [=](const TemporaryFolder& folder) { patchConfig(folder, R"({"quantization_config": )" + settings + "}"); };
    };
    const auto edit = [](const std::function<void(HostWeights&)>& change) -> Edit {
        return [=](const TemporaryFolder& folder) { editWeights(folder, change); };
    };
    const auto remove = [&](const std::string& tensor) { return edit([=](HostWeights& all) { all.remove(tensor); }); };
    const std::string layer = down;
    const std::string experts = "model.layers.0.mlp.experts.";
    constexpr std::uint16_t nan = 0x7fff;
    const std::vector<std::tuple<const char*, Edit, std::string>> cases{
        {"awq", set(layer + "scales", nan), "down_proj.scales' has a scale that is not finite"},
        {"awq", remove(layer + "qzeros"), "has no tensor 'model.layers.0.mlp.down_proj.qzeros'"},
        {"awq", patch(R"({"group_size": 32})"), "in groups of 32, expected floating-point ["},
        {"awq", patch(R"({"quant_method": "gptq", "format": null})"), ".scales' is fp16 ["},
        {"awq", patch("null"), "has no place in the model"},
        {"gptq", set(layer + "bias", std::uint16_t{1}), "down_proj.bias' has no place"},
        {"gptq-order", set(layer + "g_idx", 3), "down_proj.g_idx' names group 3, but there are 3"},
        {"gptq-order", set(layer + "g_idx", -1), "names group -1"},
        {"gptq-order", set(layer + "g_idx", std::array<int, 65>{}), "gives group 0 too many columns"},
        {"gptq-order", patch(R"({"desc_act": false})"), "has an activation order, but quantization_config says"},
        {"compressed-int4", set(layer + "weight_shape", std::int64_t{65}), "weight_shape' says [65, 256]"},
        {"compressed-int4", remove(layer + "weight_zero_point"), "down_proj.weight_zero_point'"},
        {"compressed-fp8", set(layer + "weight", std::uint8_t{0xff}), "down_proj.weight' has a weight that is NaN"},
        {"compressed-fp8", remove(layer + "weight_scale"), "down_proj.weight' is F8_E4M3"},
        {"compressed-fp4", set(layer + "weight_scale", std::uint8_t{0x7f}), "has a scale that is not finite"},
        {"compressed-fp4", set(layer + "weight_global_scale", 0.0F), "weight_global_scale' is 0"},
        {"fp8-block", patch(R"({"weight_block_size": [64, 128]})"), "weight_scale_inv' is fp32 [1, 2]"},
        {"mxfp4", set(experts + "down_proj_scales", std::uint8_t{0xff}), "down_proj_scales' has a scale that is not"},
        {"awq-experts", edit([=](HostWeights& all) {
             for (const char* const part : {"qweight", "qzeros", "scales"}) all.remove(experts + "1.up_proj." + part);
         }),
         "has no tensor 'model.layers.0.mlp.experts.1.up_proj.weight'"},
        {"awq-experts", edit([=](HostWeights& all) { all.add(experts + "1.up_proj.bias", DType::F32, {1}, {{1.0}}); }),
         "'model.layers.0.mlp.experts.1.up_proj.bias' has no place"}};
    for (const auto& [name, damage, words] : cases) {
        CAPTURE(name);
        const TemporaryFolder folder{quantizedFolder(name)};
        damage(folder);
        for (const std::optional<DType> type : {std::optional<DType>{}, {DType::F32}})
            CHECK_REFUSED((Generator{context, folder.path(), {.type = type, .context = 1}}), std::runtime_error, words);
    }
}

TEST_CASE("Joined layers whose activation orders differ can only be expanded", "[models][stored]") {
    CpuExecutionContext context;
    const TemporaryFolder folder{quantizedFolder("compressed-order")};
    std::array<std::int32_t, 64> groups{};
    std::fill(groups.begin(), groups.begin() + 32, 1);
    overwrite(folder, "model.layers.0.mlp.up_proj.weight_g_idx", groups);
    CHECK_REFUSED(scoresOf(context, folder.path()), std::runtime_error, "different activation orders");
    CHECK(scoresOf(context, folder.path(), {.type = DType::BF16}).size() == 63);
}

TEMPLATE_TEST_CASE("Any failure in loading a quantized folder is survived", "[sweep][stored]", Cpu, Cuda) {
    const std::string name = GENERATE("gptq-order", "mxfp4");
    const ModelConfig model = ModelConfig::read(quantizedFolder(name));
    const Plan plan = OpenedDecoder{contextOn(TestType::id)->getSpec(), quantizedFolder(name)}.plan;
    const std::string last = name == "mxfp4" ? "layers.0.mlp.experts.gate_up_proj" : "layers.0.mlp.down_proj.weight";
    sweep(TestType::id, [&](IExecutionContext& context) {
        const SafeTensors stored{quantizedFolder(name)};
        const Network network{context, plan,
                              *detail::openCheckpoint(model, model.spec().decoder.value().names, plan, stored)};
        return std::vector<double>{static_cast<double>(checksumOf(floatsOf(*network.storedWeights(), last)))};
    });
}
