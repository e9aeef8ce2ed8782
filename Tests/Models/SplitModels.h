/// What the tests of split decoders share. Include it after every standard header.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Support/Checks.h"
#include "Support/Configs.h"

import Keel.Test;

namespace keel::test {

inline std::unique_ptr<IExecutionContext> cpuRanks(int count) {
    return makeGroup(std::vector(count, DeviceId::cpu()), {.cpuThreads = 1});
}

inline double distance(const std::vector<float>& found, const std::vector<float>& wanted) {
    REQUIRE(found.size() == wanted.size());
    double squares = 0;
    for (std::size_t i = 0; i < found.size(); ++i) squares += std::pow(found[i] - wanted[i], 2);
    return std::sqrt(squares / static_cast<double>(found.size()));
}

inline void checkPlannedBytes(const Generator& generator, int ranks) {
    REQUIRE(std::ssize(generator.rankMemory()) == ranks);
    for (const RankMemory& rank : generator.rankMemory()) CHECK(rank.allocatedBytes == rank.plannedBytes);
}

/// A tiny model's settings with sizes that span several quantized blocks, and random weights.
struct WideModel {
    WideModel(const std::string& name, const std::string& patch)
        : config(ModelConfig::fromJson(patchedConfig(name, patch))) {
        CpuExecutionContext context;
        Graph graph{context.getSpec()};
        const Value rows = graph.input("rows", DType::I32, {2});
        const auto attend = [&](const Value& qkv, std::string_view layer, const AttentionOptions& options) {
            return causalAttention(qkv, layer, rows, rows, options);
        };
        const auto recur = [&](const Value& qkvz, const Value& rates, std::string_view layer,
                               const DeltaNetOptions& options) {
            return gatedDeltaNet(qkvz, rates, layer, rows, options);
        };
        const DecoderSpec& decoder = config.spec().decoder.value();
        linear(decoder.hidden({DType::F32, rows, rows, attend, {}, recur}), decoder.headName(), decoder.headLayer());
        weights = HostWeights{*Network{context, Plan{graph}, RandomWeights{}}.storedWeights()};
    }

    std::vector<float> scores(int ranks, Quantization format) const {
        const auto context = cpuRanks(ranks);
        Generator generator{*context, config, weights, {.type = DType::F16, .context = 16, .quantization = format}};
        checkPlannedBytes(generator, ranks);
        return generator.score(std::vector<std::int32_t>{3, 70, 41, 5, 69, 26, 53, 58, 9, 32, 38, 46, 2, 64, 33, 17});
    }

    ModelConfig config;
    HostWeights weights;
};

inline constexpr const char* wideLlama = R"({"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 1,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64})";

}  // namespace keel::test
