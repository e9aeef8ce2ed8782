// From the settings of a rotary embedding to the frequencies that kernels read.
module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <numbers>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Kernels/Attention/Heads.h"

module Keel.Operations;

import :Heads;

namespace keel {
namespace {

/// How much of a pair's frequency YaRN scales. The blend is linear in the pair's index.
double yarnScaledShare(const Rotary& rotary, int pair, int width) {
    const auto pairThatTurns = [&](double times) {
        const double radians = times * 2 * std::numbers::pi;
        return width * std::log(static_cast<double>(rotary.originalContext) / radians) / (2 * std::log(rotary.theta));
    };
    const double fast = pairThatTurns(rotary.fastTurns);
    const double slow = pairThatTurns(rotary.slowTurns);
    // These bounds, and the width of an empty range, are those that models were trained with.
    const double first = std::max(rotary.blendsWholePairs ? std::floor(fast) : fast, 0.0);
    const double last = std::min(rotary.blendsWholePairs ? std::ceil(slow) : slow, width - 1.0);
    return std::clamp((pair - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

double turnsPerPosition(const Rotary& rotary, int pair, int width, bool isLong) {
    if (pair >= std::floor(rotary.turningShare * width / 2)) return 0;
    const double turns = std::pow(rotary.theta, -2.0 * pair / width) / (2 * std::numbers::pi);
    switch (rotary.scaling) {
        case RotaryScaling::None: return turns;
        case RotaryScaling::Linear: return turns / rotary.factor;
        case RotaryScaling::Yarn: return std::lerp(turns, turns / rotary.factor, yarnScaledShare(rotary, pair, width));
        case RotaryScaling::LongRope: return turns / (isLong ? rotary.longFactors : rotary.shortFactors)[pair];
        case RotaryScaling::Llama3: break;
    }
    const double kept = (static_cast<double>(rotary.originalContext) * turns - rotary.lowFrequencyFactor) /
                        (rotary.highFrequencyFactor - rotary.lowFrequencyFactor);
    return std::lerp(turns / rotary.factor, turns, std::clamp(kept, 0.0, 1.0));
}

/// How many of a head's elements rotate.
int checkedWidth(const NodeSetup& node, const Rotary& rotary, int headSize) {
    if (headSize % 2 != 0) node.refuse(formatted("rotation needs an even head size, found {}", headSize));
    if (rotary.width < 0 || rotary.width > headSize || rotary.width % 2 != 0) {
        node.refuse(
            formatted("expected an even rotary width up to the head size of {}, found {}", headSize, rotary.width));
    }
    return rotary.width > 0 ? rotary.width : headSize;
}

void requireSettings(const NodeSetup& node, const Rotary& rotary, std::size_t pairs) {
    if (!std::isfinite(rotary.magnitude) || rotary.magnitude <= 0) {
        node.refuse(formatted("expected a finite rotary magnitude above zero, found {}", rotary.magnitude));
    }
    if (std::isnan(rotary.turningShare) || rotary.turningShare < 0 || rotary.turningShare > 1) {
        node.refuse(formatted("expected a share of turning pairs from 0 to 1, found {}", rotary.turningShare));
    }
    if (!std::isfinite(rotary.queryGrowth) || (rotary.queryGrowth != 0 && rotary.originalContext <= 0)) {
        node.refuse(formatted("expected a finite query growth and an original context above zero, found {} and {}",
                              rotary.queryGrowth, rotary.originalContext));
    }
    if (rotary.scaling == RotaryScaling::Yarn &&
        !(rotary.theta > 1 && rotary.originalContext > 0 && rotary.fastTurns > 0 && rotary.slowTurns > 0)) {
        node.refuse(formatted(
            "YaRN needs a theta above one, and an original context and turns above zero; found {}, {}, {} and {}",
            rotary.theta, rotary.originalContext, rotary.fastTurns, rotary.slowTurns));
    }
    if (rotary.scaling != RotaryScaling::LongRope) {
        if (!rotary.shortFactors.empty() || !rotary.longFactors.empty())
            node.refuse("only LongRoPE takes short and long factors");
    } else if (rotary.shortFactors.size() != pairs || rotary.longFactors.size() != pairs ||
               rotary.originalContext <= 0) {
        node.refuse(
            formatted("LongRoPE needs {} short factors, as many long ones, and an original context above zero; found "
                      "{}, {} and {}",
                      pairs, rotary.shortFactors.size(), rotary.longFactors.size(), rotary.originalContext));
    }
}

}  // namespace

RotaryTable::RotaryTable(NodeSetup& node, Graph graph, const std::optional<Rotary>& rotary, int headSize) {
    if (!rotary) return;
    const int width = checkedWidth(node, *rotary, headSize);
    const int pairs = width / 2;
    requireSettings(node, *rotary, pairs);
    std::vector<std::uint64_t> table(rotary->scaling == RotaryScaling::LongRope ? 2 * pairs : pairs);
    for (int i = 0; std::uint64_t& frequency : table) {
        const double turns = turnsPerPosition(*rotary, i % pairs, width, i >= pairs);
        if (!std::isfinite(turns) || turns < 0) node.refuse("the rotary settings give no usable frequencies");
        frequency = static_cast<std::uint64_t>(std::ldexp(turns - std::floor(turns), 64));
        ++i;
    }
    // The table is named after what it holds, so that layers share it.
    const std::span<const std::byte> bytes = std::as_bytes(std::span{table});
    const std::size_t hash = std::hash<std::string_view>{}({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    frequencies_ = node.read(graph.constant(formatted("rotary({}, {}, {:x})", width, rotary->theta, hash), DType::I64,
                                            {std::ssize(table)}, bytes));
    sizes_ = {.pairs = pairs,
              .magnitude = static_cast<float>(rotary->magnitude),
              .queryGrowth = static_cast<float>(rotary->queryGrowth),
              .originalContext = static_cast<std::int32_t>(
                  std::clamp<std::int64_t>(rotary->originalContext, 1, std::numeric_limits<std::int32_t>::max()))};
}

kernels::HeadRotation RotaryTable::at(const LaunchContext& launch) const {
    kernels::HeadRotation rotation = sizes_;
    rotation.frequencies = launch.as<std::uint64_t>(frequencies_);
    return rotation;
}

}  // namespace keel
