module;

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Formats/Limits.h"
#include "Formats/Support/Choices.h"

module Keel.Models;

namespace keel {
namespace {

using namespace formats;

constexpr Choices<ProblemType, 3> problemTypes{{{"single_label_classification", ProblemType::SingleLabel},
                                                {"multi_label_classification", ProblemType::MultiLabel},
                                                {"regression", ProblemType::Regression}}};

double positive(const JsonValue& value, std::optional<double> fallback = {}) {
    return value.number(1e-6, 1e15, fallback);
}

void readYarn(const JsonValue& rope, Rotary& rotary) {
    const auto orIfFalsy = [&](std::string_view key, double fallback) {
        return rope[key].isTruthy() ? positive(rope[key]) : fallback;
    };
    const auto growth = [&](double rate) { return rotary.factor <= 1 ? 1 : 1 + rate * std::log(rotary.factor) / 10; };
    const bool hasRates = rope["mscale"].isTruthy() && rope["mscale_all_dim"].isTruthy();
    const double usual =
        hasRates ? growth(positive(rope["mscale"])) / growth(positive(rope["mscale_all_dim"])) : growth(1);

    rotary.magnitude = rope.optional("attention_factor").number(1e-6, 1e6, usual);
    rotary.fastTurns = orIfFalsy("beta_fast", rotary.fastTurns);
    rotary.slowTurns = orIfFalsy("beta_slow", rotary.slowTurns);
    rotary.blendsWholePairs = rope["truncate"].boolean(true);
}

/// Version 4 has rope_scaling beside rope_theta. Version 5 has both in rope_parameters, perhaps by type of layer.
JsonValue findRope(const JsonValue& config, std::string_view layerType) {
    JsonValue rope = config["rope_scaling"].isTruthy() ? config["rope_scaling"] : config.optional("rope_parameters");
    if (!rope["sliding_attention"].exists() && !rope["full_attention"].exists()) return rope;
    if (!rope[layerType].isObject()) rope[layerType].expected("an object");
    return rope[layerType];
}

/// A file that names no class has a head if it names labels. Old releases wrote the default names for any model.
bool hasHead(const JsonValue& config, std::string_view head) {
    if (!config["architectures"].isTruthy()) return config.optional("id2label")["0"].text("LABEL_0") != "LABEL_0";
    return std::ranges::any_of(config["architectures"].elements(),
                               [&](const JsonValue& name) { return name.text().ends_with(head); });
}

std::vector<std::string> readLabelNames(const JsonValue& config) {
    const JsonValue names = config.optional("id2label");
    const auto named = names.exists() ? names.members() : decltype(names.members()){};
    std::vector<std::string> labels(named.empty() ? config.optional("num_labels").integer(1, maxLabels, 2)
                                                  : named.size());
    for (std::size_t label = 0; label < labels.size(); ++label) {
        const std::string number = std::to_string(label);
        labels[label] = named.empty() ? "LABEL_" + number : std::string{names[number].text()};
    }
    return labels;
}

}  // namespace

int readCount(const JsonValue& count, std::int64_t fallback) {
    return static_cast<int>(count.integer(1, maxCount, fallback));
}

float readEpsilon(const JsonValue& epsilon, double fallback) {
    return static_cast<float>(epsilon.number(0, 1, fallback));
}

double readTheta(const JsonValue& theta, double fallback) {
    return positive(theta, fallback);
}

Activation readActivation(const JsonValue& name, std::string_view fallback) {
    constexpr auto activations = std::to_array<std::pair<std::string_view, Activation>>({
        {"silu", Activation::Silu},
        {"swish", Activation::Silu},
        {"relu", Activation::Relu},
        {"gelu", Activation::Gelu},
        {"gelu_python", Activation::Gelu},
        {"gelu_new", Activation::GeluTanh},
        {"gelu_fast", Activation::GeluTanh},
        {"gelu_accurate", Activation::GeluTanh},
        {"gelu_pytorch_tanh", Activation::GeluTanh},
        {"gelu_python_tanh", Activation::GeluTanh},
    });
    return choose(name, fallback, activations);
}

int evenHeadSize(std::int64_t width, int heads, const JsonValue& key) {
    if (width % heads != 0 || width / heads > maxCount) {
        key.expected("a count that divides the width, " + std::to_string(width) + ", into heads of at most " +
                     std::to_string(maxCount));
    }
    return static_cast<int>(width / heads);
}

Rotary readRotary(const JsonValue& config, const JsonValue& rope, double theta, std::int64_t contextLimit) {
    constexpr Choices<RotaryScaling, 4> scalings{{{"default", RotaryScaling::None},
                                                  {"linear", RotaryScaling::Linear},
                                                  {"llama3", RotaryScaling::Llama3},
                                                  {"yarn", RotaryScaling::Yarn}}};
    const JsonValue share = rope.optional("partial_rotary_factor").orElse(config.optional("partial_rotary_factor"));
    if (share.number(0, 1, 1) != 1) share.unsupported();
    if (config["rope_interleaved"].isTruthy()) config["rope_interleaved"].unsupported();

    Rotary rotary{.theta = positive(rope.optional("rope_theta"), theta),
                  .scaling = choose(rope["rope_type"].orElse(rope["type"]), "default", scalings)};
    if (rotary.scaling == RotaryScaling::None) return rotary;
    if (rotary.scaling != RotaryScaling::Linear) {
        constexpr std::string_view original = "original_max_position_embeddings";
        rotary.originalContext = config.optional(original).orElse(rope[original]).integer(1, maxContext, contextLimit);
    }
    const bool impliesFactor = rotary.scaling == RotaryScaling::Yarn && rope["factor"].exists();
    const double implied = static_cast<double>(contextLimit) / static_cast<double>(rotary.originalContext);
    rotary.factor = impliesFactor ? positive(rope.optional("factor"), implied) : positive(rope["factor"]);

    if (rotary.scaling == RotaryScaling::Yarn) readYarn(rope, rotary);
    if (rotary.scaling == RotaryScaling::Llama3) {
        rotary.lowFrequencyFactor = positive(rope["low_freq_factor"]);
        rotary.highFrequencyFactor = positive(rope["high_freq_factor"]);
        if (rotary.highFrequencyFactor < rotary.lowFrequencyFactor) {
            rope["high_freq_factor"].expected("at least low_freq_factor");
        }
    }
    return rotary;
}

Rotary readRotary(const JsonValue& config, std::int64_t contextLimit, std::string_view layerType) {
    return readRotary(config, findRope(config, layerType), readTheta(config.optional("rope_theta"), 10000),
                      contextLimit);
}

ClassLabels readLabels(const JsonValue& config, std::string_view head) {
    if (!hasHead(config, head)) return {};
    return {readLabelNames(config), choose(config.optional("problem_type"), problemTypes[0].first, problemTypes)};
}

ClassLabels readTextLabels(const JsonValue& config) {
    if (config["architectures"].isTruthy() && hasHead(config, "ForTokenClassification"))
        return {.names = readLabelNames(config), .areOfTokens = true};
    return readLabels(config, "ForSequenceClassification");
}

std::string_view toString(ProblemType problem) noexcept {
    return problemTypes[static_cast<std::size_t>(problem)].first;
}

void requireFullAttention(const JsonValue& config, std::int64_t contextLimit) {
    if (const JsonValue types = config.optional("layer_types"); types.exists()) {
        for (const JsonValue& type : types.elements()) {
            if (type.text() != "full_attention") type.unsupported();
        }
    } else if (const JsonValue window = config["sliding_window"];
               window.isTruthy() && config.optional("use_sliding_window").boolean(true)) {
        if (window.integer(1, maxContext) < contextLimit) window.unsupported();
    }
}

}  // namespace keel
