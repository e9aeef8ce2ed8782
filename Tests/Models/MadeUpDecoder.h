/// A small decoder with any mix of layers. It imports Keel, so it comes after every other header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <vector>

import Keel.Test;

namespace keel::test {

/// A weight's values depend on its name alone, so decoders with the same layers guess each other's tokens.
struct MadeUpDecoder {
    static constexpr int vocabulary = 70;
    static constexpr int width = 16;
    static constexpr int contextLimit = 4096;
    static constexpr std::int64_t window = 40;
    static constexpr DeltaNetOptions deltaNet{.keyHeads = 1, .valueHeads = 2, .keySize = 8, .valueSize = 4};

    /// A letter for each: 'r' is recurrent, 'a' attention, and 's' attention with a sliding window. 'p' adds a faint
    /// embedding of the position, which is large enough to make a draft model without it worth its time.
    std::string layers;
    Rotary rotary;

    Value hidden(const DecoderInputs& in) const {
        Value x = embedding(in.tokens, "embed", {vocabulary, width, in.type});
        for (std::size_t i = 0; i < layers.size(); ++i) {
            const std::string name = nameOf(i);
            const auto project = [&](const char* part, std::int64_t features) {
                return linear(x, name + part, {.features = features});
            };
            const auto mixed = [&] {
                if (layers[i] == 'r') return in.deltaNet(project(".in", 32), project(".rates", 4), name, deltaNet);
                const auto reach = layers[i] == 's' ? std::optional{window} : std::nullopt;
                return in.attention(project(".in", 32), name, {2, 1, 8, std::nullopt, rotary, reach});
            };
            x = layers[i] == 'p' ? embedding(in.positions, name, {contextLimit, width, in.type, x})
                                 : linear(mixed(), name + ".out", {.features = width, .residual = x});
        }
        return x;
    }

    ModelConfig config(const std::function<void(DecoderSpec&)>& edit = {}) const {
        DecoderSpec decoder{.names = {.blocks = "layers.", .head = "head"},
                            .vocabulary = vocabulary,
                            .contextLimit = contextLimit,
                            .hidden = std::bind_front(&MadeUpDecoder::hidden, *this),
                            .isRecurrent = layers.find('r') != std::string::npos};
        if (layers.find('s') != std::string::npos) decoder.window = window;
        if (rotary.scaling == RotaryScaling::LongRope) decoder.shortContext = rotary.originalContext;
        if (edit) edit(decoder);
        const auto read = [decoder, count = static_cast<int>(layers.size())](const JsonValue&) {
            return ModelSpec{.layers = count, .decoder = decoder};
        };
        return ModelConfig::fromJson(R"({"model_type": "made-up", "dtype": "float32"})",
                                     {{.modelTypes = {"made-up"}, .read = read}});
    }

    HostWeights weights() const {
        HostWeights all;
        const auto add = [&](const std::string& name, const TensorShape& shape, double spread, double mean = 0) {
            std::seed_seq seed(name.begin(), name.end());
            std::mt19937 random{seed};
            std::vector<double> values(shape.elements());
            for (double& value : values) value = mean + spread * (static_cast<double>(random() % 2001) / 1000 - 1);
            all.add(name, DType::F32, shape, values);
        };
        const auto addLinear = [&](const std::string& name, std::int64_t features, std::int64_t inputs, double bias) {
            add(name + ".weight", {features, inputs}, 0.4);
            add(name + ".bias", {features}, 0, bias);
        };
        add("embed.weight", {vocabulary, width}, 1);
        add("head.weight", {vocabulary, width}, 0.8);
        for (std::size_t i = 0; i < layers.size(); ++i) {
            const std::string name = nameOf(i);
            if (layers[i] == 'p') {
                add(name + ".weight", {contextLimit, width}, 0.1);
                continue;
            }
            addLinear(name + ".in", 32, width, 0);
            addLinear(name + ".out", width, layers[i] == 'r' ? 8 : 16, 0);
            if (layers[i] != 'r') continue;
            // Weak writes and a slow decay give the state a memory of hundreds of tokens.
            addLinear(name + ".rates", 4, width, -3);
            add(name + ".A_log", {2}, 0.5, -4);
            add(name + ".dt_bias", {2}, 0.5);
            add(name + ".conv1d.weight", {24, 1, 4}, 1);
            add(name + ".norm.weight", {4}, 0.5, 2);
        }
        return all;
    }

    Generator on(IExecutionContext& context, const GeneratorOptions& options = {}) const {
        return {context, config(), weights(), options};
    }

    DraftModel asDraft() const { return {config(), weights()}; }

private:
    std::string nameOf(std::size_t layer) const { return "layers." + std::to_string(layer) + layers[layer]; }
};

inline Rotary longRopePast(std::int64_t tokens) {
    Rotary rotary{.theta = 100, .scaling = RotaryScaling::LongRope};
    rotary.originalContext = tokens;
    rotary.shortFactors = {1, 1.1, 1.2, 1.3};
    rotary.longFactors = {2, 3, 5, 8};
    return rotary;
}

}  // namespace keel::test
