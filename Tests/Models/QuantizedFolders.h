/// What the tests of quantized folders share. Include it after every standard header.
#pragma once

#include <zlib.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

namespace keel::test {

inline std::filesystem::path quantizedFolder(const std::string& name) {
    return sourcePath("Tests/Data/Quantized/" + name);
}

inline nlohmann::json expectedOf(const std::string& name) {
    return nlohmann::json::parse(readFile(quantizedFolder(name) / "expected.json"));
}

inline void patchConfig(const TemporaryFolder& folder, std::string_view patch) {
    writeFile(folder / "config.json", patchJson(readFile(folder / "config.json"), patch));
}

/// Puts a value's bytes at the start of a stored tensor.
template <class Value>
void overwrite(const TemporaryFolder& folder, const std::string& tensor, Value value) {
    std::string file = readFile(folder / "model.safetensors");
    std::uint64_t length = 0;
    std::memcpy(&length, file.data(), sizeof length);
    const std::size_t offset = nlohmann::json::parse(file.substr(8, length)).at(tensor)["data_offsets"][0];
    std::memcpy(&file[8 + length + offset], &value, sizeof value);
    writeFile(folder / "model.safetensors", file);
}

inline void editWeights(const TemporaryFolder& folder, const std::function<void(HostWeights&)>& edit) {
    HostWeights weights{SafeTensors{folder.path()}};
    edit(weights);
    SafeTensors::write(folder / "model.safetensors", weights);
}

inline std::vector<float> scoresOf(IExecutionContext& context, const ModelFiles& files, GeneratorOptions options = {}) {
    options.context = 64;
    return Generator{context, files, options}.score(expectedOf("gptq")["ids"].get<std::vector<std::int32_t>>());
}

inline std::vector<std::byte> bytesOf(const WeightSource& source, const std::string& name) {
    const StoredTensor tensor = source.describe(name);
    std::vector<std::byte> bytes(tensor.shape.elements() * sizeOf(tensor.type));
    source.read(name, 0, bytes);
    return bytes;
}

/// As Scripts/Fixtures/make_quantized.py computes it.
inline std::uint32_t checksumOf(std::vector<float> values) {
    for (float& value : values) value += 0.0F;
    return crc32_z(0, reinterpret_cast<const Bytef*>(values.data()), values.size() * sizeof(float));
}

/// A decoder's graph with the policy that a generator gives it, and its folder's weights as that graph reads them.
struct OpenedDecoder {
    OpenedDecoder(const DeviceSpec& target, const std::filesystem::path& folder)
        : model(ModelConfig::read(folder)),
          stored(folder),
          plan(planOn(target)),
          weights(detail::openCheckpoint(model, model.spec().decoder.value().names, plan, stored)) {}

    Plan planOn(const DeviceSpec& target) const {
        const DecoderSpec& decoder = model.spec().decoder.value();
        const GeneratorOptions options = Generator::resolve(target, model, {});
        Graph graph{target, detail::quantizeBlocks(model, decoder.names, options.quantization)};
        const Value rows = graph.input("rows", DType::I32, {2});
        const auto attend = [&](const Value& qkv, std::string_view name, const AttentionOptions& attention) {
            return causalAttention(qkv, name, rows, rows, attention);
        };
        const Value hidden = decoder.hidden({options.type.value(), rows, rows, attend});
        graph.output("logits", linear(hidden, decoder.headName(), decoder.headLayer()));
        return Plan{graph};
    }

    ModelConfig model;
    SafeTensors stored;
    Plan plan;
    std::unique_ptr<const detail::RenamedWeights> weights;
};

inline std::vector<float> floatsOf(const WeightSource& source, const std::string& name) {
    const std::vector<double> values = decode(source.describe(name).type, bytesOf(source, name));
    return {values.begin(), values.end()};
}

/// What a network holds for a matrix, with any activation order undone.
inline std::vector<float> heldValues(const WeightSource& held, const WeightSource& stored, const std::string& name) {
    std::vector<float> values = floatsOf(held, name);
    if (!stored.contains(name + "#order")) return values;
    const std::vector<std::byte> bytes = bytesOf(stored, name + "#order");
    std::vector<std::int32_t> order(bytes.size() / 4);
    std::memcpy(order.data(), bytes.data(), bytes.size());
    const std::vector<float> permuted = values;
    for (std::size_t i = 0; i < values.size(); ++i)
        values[i - i % order.size() + order[i % order.size()]] = permuted[i];
    return values;
}

}  // namespace keel::test
