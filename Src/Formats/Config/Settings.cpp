#include "Formats/Config/Settings.h"

#include <cmath>

namespace keel::formats {
namespace {

double positive(const Json& value, std::optional<double> fallback = {}) {
    return value.number(1e-6, 1e15, fallback);
}

void readYarn(const Json& rope, Rotary& rotary) {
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

}  // namespace

int readCount(const Json& count, std::int64_t fallback) {
    return static_cast<int>(count.integer(1, maxCount, fallback));
}

float readEpsilon(const Json& epsilon, double fallback) {
    return static_cast<float>(epsilon.number(0, 1, fallback));
}

Activation readActivation(const Json& name, std::string_view fallback) {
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

int evenHeadSize(std::int64_t width, int heads, const Json& key) {
    if (width % heads != 0 || width / heads > maxCount) {
        key.expected("a count that divides the width, " + std::to_string(width) + ", into heads of at most " +
                     std::to_string(maxCount));
    }
    return static_cast<int>(width / heads);
}

Json findRope(const Json& config, std::string_view layerKind) {
    Json rope = config["rope_scaling"].isTruthy() ? config["rope_scaling"] : config.optional("rope_parameters");
    if (!rope["sliding_attention"].exists() && !rope["full_attention"].exists()) return rope;
    if (!rope[layerKind].isObject()) rope[layerKind].expected("an object");
    return rope[layerKind];
}

Rotary readRotary(const Json& config, const Json& rope, double theta, std::int64_t contextLimit) {
    constexpr Choices<RotaryScaling, 4> scalings{{{"default", RotaryScaling::None},
                                                  {"linear", RotaryScaling::Linear},
                                                  {"llama3", RotaryScaling::Llama3},
                                                  {"yarn", RotaryScaling::Yarn}}};
    const Json share = rope.optional("partial_rotary_factor").orElse(config.optional("partial_rotary_factor"));
    if (share.number(0, 1, 1) != 1) share.refuse();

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

}  // namespace keel::formats
