// What each rank of a split decoder reads of its checkpoint.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Compute/Shapes.h"
#include "Models/SplitModels.h"

using namespace keel;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using nlohmann::json;
using enum Quantization;

class CountedReads final : public WeightSource {
public:
    explicit CountedReads(const WeightSource& stored) : stored_(stored) {}

    std::size_t bytesRead(const std::string& name) const { return bytes_.at(name); }

    std::string origin() const override { return stored_.origin(); }
    std::vector<std::string> names() const override { return stored_.names(); }
    bool contains(std::string_view name) const override { return stored_.contains(name); }
    StoredTensor describe(std::string_view name) const override { return stored_.describe(name); }
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        const std::scoped_lock lock{mutex_};
        bytes_[std::string{name}] += bytes.size();
        stored_.read(name, offset, bytes);
    }

private:
    const WeightSource& stored_;
    mutable std::mutex mutex_;
    mutable std::map<std::string, std::size_t> bytes_;
};

/// gpt-oss's tiny MXFP4 experts, made so wide that a share is only some of the pieces in which an expert is read.
class WidenedExperts final : public WeightSource {
public:
    static constexpr std::int64_t factor = 256;

    explicit WidenedExperts(const std::filesystem::path& folder) : stored_(folder) {}

    std::string origin() const override { return stored_.origin(); }
    std::vector<std::string> names() const override { return stored_.names(); }
    bool contains(std::string_view name) const override { return stored_.contains(name); }
    StoredTensor describe(std::string_view name) const override {
        StoredTensor tensor = stored_.describe(name);
        const int axis = name.find("gate_up_proj") != name.npos ? 1 : name.find("down_proj") != name.npos ? 2 : 9;
        if (axis < tensor.shape.rank()) tensor.shape = withExtent(tensor.shape, axis, tensor.shape[axis] * factor);
        return tensor;
    }
    /// The stored bytes repeat.
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        const StoredTensor tensor = stored_.describe(name);
        const std::size_t size = tensor.shape.elements() * sizeOf(tensor.type);
        for (offset %= size; !bytes.empty(); offset = 0) {
            const std::size_t count = std::min(bytes.size(), size - offset);
            stored_.read(name, offset, bytes.first(count));
            bytes = bytes.subspan(count);
        }
    }

private:
    SafeTensors stored_;
};

}  // namespace

TEST_CASE("Each rank reads only its share of a checkpoint, but for whole rows that have one scale", "[models][split]") {
    constexpr int ranks = 4;
    const auto [name, patch] = GENERATE(table<std::string, std::string>({
        {"llama", wideLlama},
        {"qwen3-moe", R"({"moe_intermediate_size": 512, "intermediate_size": 512, "num_attention_heads": 8,
            "num_key_value_heads": 4})"},
    }));
    const WideModel model{name, patch};
    const auto context = cpuRanks(ranks);
    for (const Quantization format : {None, Int4, Fp8}) {
        const CountedReads reads{model.weights};
        const Generator generator{*context, model.config, reads, {.context = 16, .quantization = format}};
        for (const std::string& tensor : reads.names()) {
            CAPTURE(name, toString(format), tensor);
            const bool isWhole =
                tensor.ends_with("norm.weight") || tensor.ends_with("gate.weight") || tensor.ends_with("o_proj.bias");
            const bool hasSplitRows = tensor.find("o_proj") != tensor.npos || tensor.find("down_proj") != tensor.npos;
            const std::size_t bytes = reads.describe(tensor).shape.elements() * sizeof(float);
            const int readers = isWhole || (hasSplitRows && format == Fp8) ? ranks : 1;
            // Each also reads a few bytes, to see that all have the same checkpoint.
            CHECK(reads.bytesRead(tensor) - readers * bytes <= ranks * 32);
        }
    }
}

TEST_CASE("Each rank reads only its share of a quantized folder's codes", "[models][split]") {
    const auto [name, codes] = GENERATE(table<std::string, std::string>({{"awq", "qweight"},
                                                                         {"gptq", "qweight"},
                                                                         {"fp8-block", "weight"},
                                                                         {"compressed-int4", "weight_packed"},
                                                                         {"compressed-fp4", "weight_packed"}}));
    const std::filesystem::path folder = sourcePath("Tests/Data/Quantized/" + name);
    const SafeTensors stored{folder};
    const CountedReads reads{stored};
    const auto context = cpuRanks(2);
    const Generator generator{*context, ModelConfig::read(folder), reads, {.context = 16}};
    for (const std::string layer : {"self_attn.q_proj.", "mlp.gate_proj.", "mlp.up_proj.", "mlp.down_proj."}) {
        CAPTURE(name, layer);
        const std::string tensor = "model.layers.0." + layer + codes;
        const StoredTensor found = stored.describe(tensor);
        CHECK(reads.bytesRead(tensor) - found.shape.elements() * sizeOf(found.type) <= 2 * 32);
    }
}

TEST_CASE("Ranks share out the reading of experts whose gates alternate with up", "[models][split]") {
    const std::filesystem::path folder = sourcePath("Tests/Data/Quantized/mxfp4");
    const json patch{{"intermediate_size", 96 * WidenedExperts::factor}, {"num_experts_per_tok", 3}};
    const ModelConfig model = ModelConfig::fromJson(patchJson(readFile(folder / "config.json"), patch.dump()));
    const WidenedExperts weights{folder};
    const auto scoresOn = [&](int ranks) {
        const CountedReads reads{weights};
        const auto context = cpuRanks(ranks);
        Generator generator{*context, model, reads, {.context = 8}};
        const std::string codes = "model.layers.0.mlp.experts.gate_up_proj_blocks";
        CHECK(reads.bytesRead(codes) < 1.5 * reads.describe(codes).shape.elements());
        return generator.score(Ids{3, 30, 11, 5, 29, 26, 13, 8});
    };
    CHECK(distance(scoresOn(4), scoresOn(1)) <
          json::parse(readFile(folder / "expected.json"))["errorOnCpu"].get<double>());
}
