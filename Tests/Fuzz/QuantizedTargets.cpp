#include "QuantizedTargets.h"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Compute/PackedWeights.h"
#include "Refusable.h"

import Keel.Models;

namespace keel::test {
namespace {

using nlohmann::json;

constexpr std::int64_t mostElements = 1 << 14;

/// A view that reads past the end of a tensor gets std::out_of_range, which is no refusal.
class DescribedWeights final : public WeightSource {
public:
    explicit DescribedWeights(const json& tensors) {
        const std::map<std::string, DType> types{{"F32", DType::F32}, {"F16", DType::F16}, {"BF16", DType::BF16},
                                                 {"I64", DType::I64}, {"I32", DType::I32}, {"I8", DType::I8}};
        for (const auto& [name, fields] : tensors.items()) {
            const std::string type = fields.at(0);
            const TensorShape shape{fields.at(1).get<std::vector<std::int64_t>>()};
            const std::vector<std::uint8_t> pattern = fields.at(2);
            if (shape.elements() > mostElements || pattern.empty()) continue;
            const ByteFormat format = type == "E4M3"   ? ByteFormat::E4M3
                                      : type == "E8M0" ? ByteFormat::E8M0
                                                       : ByteFormat::Integer;
            tensors_[name] = {{types.contains(type) ? types.at(type) : DType::U8, shape, format}, pattern};
        }
    }

    std::string origin() const override { return "the input"; }
    std::vector<std::string> names() const override {
        std::vector<std::string> names;
        names.reserve(tensors_.size());
        for (const auto& [name, tensor] : tensors_) names.push_back(name);
        return names;
    }
    bool contains(std::string_view name) const override { return tensors_.contains(name); }
    StoredTensor describe(std::string_view name) const override {
        if (!contains(name)) throw std::runtime_error("no such tensor");
        return tensors_.find(name)->second.stored;
    }
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        const StoredTensor tensor = describe(name);
        if (offset + bytes.size() > tensor.shape.elements() * sizeOf(tensor.type)) throw std::out_of_range("read");
        const std::vector<std::uint8_t>& pattern = tensors_.find(name)->second.pattern;
        for (std::byte& byte : bytes) byte = std::byte{pattern[offset++ % pattern.size()]};
    }

private:
    struct Tensor {
        StoredTensor stored;
        std::vector<std::uint8_t> pattern;
    };

    std::map<std::string, Tensor, std::less<>> tensors_;
};

void readInTwo(const WeightSource& weights, const std::string& name) {
    const StoredTensor tensor = weights.describe(name);
    std::vector<std::byte> bytes(tensor.shape.elements() * sizeOf(tensor.type));
    weights.read(name, 0, std::span{bytes}.first(bytes.size() / 3));
    weights.read(name, bytes.size() / 3, std::span{bytes}.subspan(bytes.size() / 3));
}

Plan planOfExperts() {
    Graph graph{DeviceSpec::named("h100")};
    for (const char* const name : {"e.gate_up_proj", "e.down_proj", "e.gate_up_proj_bias"})
        graph.output(std::string{name} + ".copy", cast(graph.weight(name, DType::F32, {1, 1}), DType::F16));
    return Plan{graph};
}

}  // namespace

void readQuantized(std::string_view bytes) try {
    static const Plan plan = planOfExperts();
    const json input = json::parse(bytes);
    const json config{{"model_type", "llama"}, {"quantization_config", input.at("config")}};
    const ModelConfig model = ModelConfig::fromJson(config.dump());
    const CheckpointNames names{.blocks = "layers.", .interleavesExperts = input.contains("interleaves")};
    const DescribedWeights stored{input.at("tensors")};
    const auto weights = detail::openCheckpoint(model, names, plan, stored);
    for (const std::string& name : weights->names()) {
        refusable([&] { detail::quantizeBlocks(model, names, Quantization::Stored)(name); });
        refusable([&] { readInTwo(*weights, name); });
        refusable([&] { readInTwo(*weights, name + orderSuffix); });
        const Quantization format = packedFormatOf(*weights, name);
        for (const PackedSection& section : sectionsOf({format}))
            refusable([&] { readInTwo(*weights, name + suffixOf(format, section.kind)); });
    }
} catch (const json::exception&) {  // NOLINT(bugprone-empty-catch): it is not of that form.
}

}  // namespace keel::test
