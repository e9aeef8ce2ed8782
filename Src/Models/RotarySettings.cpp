module;

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"
#include "Formats/Support/Choices.h"

module Keel.Models;

import :RotarySettings;

namespace keel {
namespace {

using namespace formats;

double positive(const JsonValue& value, std::optional<double> fallback = {}) {
    return value.number(1e-6, 1e15, fallback);
}

RotaryScaling readScaling(const JsonValue& type, const RotaryReader& reader) {
    constexpr Choices<RotaryScaling, 6> scalings{{{"default", RotaryScaling::None},
                                                  {"linear", RotaryScaling::Linear},
                                                  {"llama3", RotaryScaling::Llama3},
                                                  {"yarn", RotaryScaling::Yarn},
                                                  {"longrope", RotaryScaling::LongRope},
                                                  {"proportional", RotaryScaling::Linear}}};
    if (reader.isPhi3 && (type.text("") == "su" || type.text("") == "yarn")) return RotaryScaling::LongRope;
    const RotaryScaling scaling = choose(type, "default", scalings);
    if (scaling == RotaryScaling::LongRope && reader.headSize == 0) type.unsupported();
    return scaling;
}

/// As Rotary::width has it.
int readWidth(const JsonValue& given, const RotaryReader& reader) {
    const double share = given.number(0, 1, reader.share.value_or(1));
    if (share == 1) return 0;
    if (!reader.share) given.unsupported();
    const auto width = static_cast<int>(reader.headSize * share);
    if (width == 0 || width % 2 != 0)
        given.expected(formatted("a share of a head's {} elements that is one or more whole pairs", reader.headSize));
    return width;
}

void readLlama3(const JsonValue& rope, Rotary& rotary) {
    rotary.factor = positive(rope["factor"]);
    rotary.lowFrequencyFactor = positive(rope["low_freq_factor"]);
    rotary.highFrequencyFactor = positive(rope["high_freq_factor"]);
    if (rotary.highFrequencyFactor < rotary.lowFrequencyFactor)
        rope["high_freq_factor"].expected("at least low_freq_factor");
}

/// `stretch` is the context over the original one.
void readYarn(const JsonValue& rope, double stretch, Rotary& rotary) {
    rotary.factor = rope["factor"].exists() ? positive(rope.optional("factor"), stretch) : positive(rope["factor"]);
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

void readLongRope(const JsonValue& rope, double stretch, int pairs, Rotary& rotary) {
    const auto readFactors = [&](const JsonValue& list) {
        std::vector<double> factors;
        for (const JsonValue& factor : list.elements()) factors.push_back(positive(factor));
        if (std::ssize(factors) != pairs) list.expected(formatted("one for each of the {} pairs that rotate", pairs));
        return factors;
    };
    rotary.shortFactors = readFactors(rope["short_factor"]);
    rotary.longFactors = readFactors(rope["long_factor"]);
    const double factor = positive(rope.optional("factor"), stretch);
    const double usual = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(rotary.originalContext));
    rotary.magnitude = rope.optional("attention_factor").number(1e-6, 1e6, usual);
}

}  // namespace

Rotary RotaryReader::read(const JsonValue& config, const JsonValue& rope) const {
    if (config["rope_interleaved"].isTruthy()) config["rope_interleaved"].unsupported();
    const JsonValue type = rope["rope_type"].orElse(rope["type"]);
    const JsonValue partial = rope.optional("partial_rotary_factor").orElse(config.optional("partial_rotary_factor"));
    Rotary rotary{.theta = positive(rope.optional("rope_theta"), theta), .scaling = readScaling(type, *this)};
    if (type.text("") == "proportional") {
        // The pairs are those of a whole head, and the slowest of them stand still.
        rotary.turningShare = partial.number(0, 1, share.value_or(1));
        rotary.factor = positive(rope.optional("factor"), 1);
        return rotary;
    }

    rotary.width = readWidth(partial, *this);
    if (rotary.scaling == RotaryScaling::Linear) rotary.factor = positive(rope["factor"]);
    if (rotary.scaling == RotaryScaling::None || rotary.scaling == RotaryScaling::Linear) return rotary;

    constexpr std::string_view key = "original_max_position_embeddings";
    const bool isLongRope = rotary.scaling == RotaryScaling::LongRope;
    const JsonValue original = isPhi3 ? config.optional(key) : config.optional(key).orElse(rope[key]);
    rotary.originalContext = original.integer(isLongRope ? 2 : 1, maxContext, isPhi3 ? 4096 : contextLimit);
    const double stretch = static_cast<double>(contextLimit) / static_cast<double>(rotary.originalContext);
    if (rotary.scaling == RotaryScaling::Llama3) readLlama3(rope, rotary);
    if (rotary.scaling == RotaryScaling::Yarn) readYarn(rope, stretch, rotary);
    if (isLongRope) readLongRope(rope, stretch, (rotary.width > 0 ? rotary.width : headSize) / 2, rotary);
    return rotary;
}

JsonValue findRope(const JsonValue& config, std::string_view layerType) {
    JsonValue rope = config["rope_scaling"].isTruthy() ? config["rope_scaling"] : config.optional("rope_parameters");
    if (!rope["sliding_attention"].exists() && !rope["full_attention"].exists()) return rope;
    if (!rope[layerType].isObject()) rope[layerType].expected("an object");
    return rope[layerType];
}

double readTheta(const JsonValue& theta, double fallback) {
    return positive(theta, fallback);
}

Rotary readRotary(const JsonValue& config, const JsonValue& rope, double theta, std::int64_t contextLimit) {
    return RotaryReader{theta, contextLimit}.read(config, rope);
}

Rotary readRotary(const JsonValue& config, std::int64_t contextLimit, std::string_view layerType) {
    return readRotary(config, findRope(config, layerType), readTheta(config.optional("rope_theta"), 10000),
                      contextLimit);
}

}  // namespace keel
