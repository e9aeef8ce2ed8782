module;

#include <algorithm>
#include <cmath>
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
#include "Kernels/Attention/AttentionPlan.h"
#include "Kernels/Bidirectional/QkvRotation.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;

namespace keel {
namespace {

static_assert(cachePageTokens == kernels::pageTokens);

constexpr std::int64_t largestIndex = std::numeric_limits<std::int32_t>::max();

/// How much of a pair's frequency YaRN scales. The blend is linear in the pair's index.
double yarnScaledShare(const Rotary& rotary, int pair, int headSize) {
    const auto pairThatTurns = [&](double times) {
        const double radians = times * 2 * std::numbers::pi;
        return headSize * std::log(static_cast<double>(rotary.originalContext) / radians) /
               (2 * std::log(rotary.theta));
    };
    const double fast = pairThatTurns(rotary.fastTurns);
    const double slow = pairThatTurns(rotary.slowTurns);
    // These bounds, and the width of an empty range, are those that models were trained with.
    const double first = std::max(rotary.blendsWholePairs ? std::floor(fast) : fast, 0.0);
    const double last = std::min(rotary.blendsWholePairs ? std::ceil(slow) : slow, headSize - 1.0);
    return std::clamp((pair - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

double turnsPerPosition(const Rotary& rotary, int pair, int headSize) {
    const double turns = std::pow(rotary.theta, -2.0 * pair / headSize) / (2 * std::numbers::pi);
    if (rotary.scaling == RotaryScaling::None) return turns;
    if (rotary.scaling == RotaryScaling::Linear) return turns / rotary.factor;
    if (rotary.scaling == RotaryScaling::Yarn) {
        return std::lerp(turns, turns / rotary.factor, yarnScaledShare(rotary, pair, headSize));
    }
    const double kept = (static_cast<double>(rotary.originalContext) * turns - rotary.lowFrequencyFactor) /
                        (rotary.highFrequencyFactor - rotary.lowFrequencyFactor);
    return std::lerp(turns / rotary.factor, turns, std::clamp(kept, 0.0, 1.0));
}

float checkedMagnitude(const NodeSetup& node, const Rotary& rotary) {
    if (!std::isfinite(rotary.magnitude) || rotary.magnitude <= 0) {
        node.refuse(formatted("expected a finite rotary magnitude above zero, found {}", rotary.magnitude));
    }
    return static_cast<float>(rotary.magnitude);
}

/// The table is named after what it is made from, so that layers share it.
Slot readFrequencies(NodeSetup& node, Graph graph, const Rotary& rotary, int headSize) {
    if (headSize % 2 != 0) node.refuse(formatted("rotation needs an even head size, found {}", headSize));
    if (rotary.scaling == RotaryScaling::Yarn &&
        !(rotary.theta > 1 && rotary.originalContext > 0 && rotary.fastTurns > 0 && rotary.slowTurns > 0)) {
        node.refuse(formatted(
            "YaRN needs a theta above one, and an original context and turns above zero; found {}, {}, {} and {}",
            rotary.theta, rotary.originalContext, rotary.fastTurns, rotary.slowTurns));
    }
    std::vector<std::uint64_t> frequencies;
    for (int pair = 0; pair < headSize / 2; ++pair) {
        const double turns = turnsPerPosition(rotary, pair, headSize);
        if (!std::isfinite(turns) || turns < 0) node.refuse("the rotary settings give no usable frequencies");
        frequencies.push_back(static_cast<std::uint64_t>(std::ldexp(turns - std::floor(turns), 64)));
    }
    const std::string name = formatted("rotary({}, {}, {}, {}, {}, {}, {}, {}, {}, {})", headSize, rotary.theta,
                                       static_cast<int>(rotary.scaling), rotary.factor, rotary.lowFrequencyFactor,
                                       rotary.highFrequencyFactor, rotary.originalContext, rotary.fastTurns,
                                       rotary.slowTurns, rotary.blendsWholePairs);
    return node.read(graph.constant(name, DType::I64, {headSize / 2}, std::as_bytes(std::span{frequencies})));
}

kernels::HeadNorm checkedHeadNorm(const NodeSetup& node, const std::optional<Norm>& norm) {
    if (!norm) return {};
    if (norm->kind != NormKind::Rms) {
        node.refuse(formatted("expected '{}' to be an RMS norm, found a layer norm", norm->name));
    }
    return {.gainOffset = norm->gainOffset, .epsilon = norm->epsilon};
}

Slot readHeadGain(NodeSetup& node, const Value& qkv, int headSize, const std::optional<Norm>& norm) {
    return norm ? readNorm(node, qkv, headSize, *norm).gain : Slot{};
}

void requireHeads(const NodeSetup& node, const Value& qkv, int heads, int kvHeads, int headSize) {
    if (kvHeads <= 0 || heads <= 0 || heads % kvHeads != 0 || headSize <= 0 || headSize > kernels::maxHeadSize) {
        node.refuse(
            formatted("expected heads of size 1 to {}, a whole number to each key head; found {} and {} of size {}",
                      kernels::maxHeadSize, heads, kvHeads, headSize));
    }
    requireRows(node, "qkv", qkv);
    node.require("qkv", qkv, qkv.type(), qkv.shape().withWidth((heads + std::int64_t{2} * kvHeads) * headSize));
}

/// All but the addresses.
kernels::AttentionProblem checkedProblem(const NodeSetup& node, const Value& qkv, const Sequences& sequences,
                                         const AttentionOptions& options) {
    const auto& [heads, kvHeads, headSize, scale, rotary, window, queryNorm, keyNorm] = options;
    requireHeads(node, qkv, heads, kvHeads, headSize);
    if (scale && !(*scale > 0)) node.refuse(formatted("expected a scale above zero, found {}", *scale));
    if (window && *window < 1) node.refuse(formatted("expected a window of one key or more, found {}", *window));
    if (queryNorm.has_value() != keyNorm.has_value()) {
        node.refuse(formatted("expected norms of both queries and keys or of neither, found only one of {}",
                              queryNorm ? "queries" : "keys"));
    }
    if (sequences.quantization != Quantization::None && sequences.quantization != Quantization::Fp8) {
        node.refuse(formatted("expected the cache's quantization to be None or Fp8, found {}",
                              toString(sequences.quantization)));
    }
    const std::int64_t rows = qkv.shape().rows();
    requireIndices(node, "the positions", sequences.positions, rows);

    const TensorShape& table = sequences.pageTable.shape();
    const std::int64_t count = sequences.offsets ? sequences.offsets->shape().elements() - 1 : rows;
    if (sequences.offsets)
        requireIndices(node, "the offsets", *sequences.offsets, std::max<std::int64_t>(count, 1) + 1);
    if (sequences.pageTable.type() != DType::I32 || table.rank() != 2 || table[0] < count || table[1] == 0) {
        node.refuse(formatted("expected an int32 page table with a row for each of {} sequences, found {} {}", count,
                              toString(sequences.pageTable.type()), toString(table)));
    }
    if (sequences.pages <= 0 || std::max({rows, count, table[1] * cachePageTokens, sequences.pages}) > largestIndex) {
        node.refuse("expected at least one page, and rows, pages and positions that fit int32");
    }
    // A query and a key would each be multiplied by it, so the scale takes both.
    const float magnitude = rotary ? checkedMagnitude(node, *rotary) : 1;
    return {.type = qkv.type(),
            .rows = rows,
            .sequences = static_cast<int>(count),
            .heads = heads,
            .kvHeads = kvHeads,
            .headSize = headSize,
            .pagesPerSequence = static_cast<int>(table[1]),
            .pages = static_cast<std::int32_t>(sequences.pages),
            .window = static_cast<std::int32_t>(std::min(window.value_or(largestIndex), largestIndex)),
            .scale = scale.value_or(1 / std::sqrt(static_cast<float>(headSize))) * magnitude * magnitude,
            .quantization = sequences.quantization,
            .queryNorm = checkedHeadNorm(node, queryNorm),
            .keyNorm = checkedHeadNorm(node, keyNorm)};
}

Value cacheState(Graph graph, const std::string& name, const kernels::AttentionProblem& p) {
    return p.cachesFp8() ? graph.state(name, DType::U8, {p.pages, p.elementsPerPage()})
                         : graph.state(name, p.type, {p.pages, 2, p.kvHeads, cachePageTokens, p.headSize});
}

}  // namespace

Value attention(const Value& qkv, std::string_view name, const Sequences& sequences, const AttentionOptions& options) {
    return addNode(qkv, name, [&](NodeSetup& node) -> Launch {
        kernels::AttentionProblem sizes = checkedProblem(node, qkv, sequences, options);
        const TensorShape shape = qkv.shape().withWidth(std::int64_t{sizes.heads} * sizes.headSize);
        Graph graph = qkv.graph();
        const Slot frequencies =
            options.rotary ? readFrequencies(node, graph, *options.rotary, sizes.headSize) : Slot{};
        const Slot queryGain = readHeadGain(node, qkv, sizes.headSize, options.queryNorm);
        const Slot keyGain = readHeadGain(node, qkv, sizes.headSize, options.keyNorm);
        const Slot cache = node.update(cacheState(graph, std::string{name} + ".cache", sizes));
        if (targetsCuda(node)) kernels::planForCuda(sizes, node.target().multiprocessors);
        const Slot queries = sizes.splits == 0 ? node.scratch(sizes.type, shape) : Slot{};
        Slot partials;
        Slot arrivals;
        if (const std::int64_t counters = kernels::arrivalCounters(sizes); counters > 0) {
            partials = node.scratch(DType::F32, {kernels::partialFloats(sizes)});
            // Each launch leaves these at zero, so all layers share them.
            arrivals = node.update(graph.state(formatted("attention.arrivals({})", counters), DType::I32, {counters}));
        }
        return
            [=, in = node.read(qkv), positions = node.read(sequences.positions), offsets = node.read(sequences.offsets),
             pageTable = node.read(sequences.pageTable), y = node.output(sizes.type, shape)](const LaunchContext& at) {
                kernels::AttentionProblem problem = sizes;
                problem.qkv = at[in];
                problem.positions = at.as<std::int32_t>(positions);
                problem.offsets = at.as<std::int32_t>(offsets);
                problem.pageTable = at.as<std::int32_t>(pageTable);
                problem.frequencies = at.as<std::uint64_t>(frequencies);
                problem.queryNorm.gain = at[queryGain];
                problem.keyNorm.gain = at[keyGain];
                problem.cache = at[cache];
                problem.y = at[y];
                problem.queries = at[queries];
                problem.partials = at.as<float>(partials);
                problem.arrivals = at.as<std::uint32_t>(arrivals);
                kernels::run(at.context(), problem);
            };
    });
}

Value rotate(const Value& x, const Value& positions, int headSize, const Rotary& rotary, std::string_view name) {
    return addNode(x, name, [&](NodeSetup& node) -> Launch {
        const TensorShape& shape = x.shape();
        requireRows(node, "the input", x);
        requireIndices(node, "the positions", positions, shape.rows());
        if (headSize <= 0 || headSize > kernels::maxHeadSize || shape.width() % headSize != 0) {
            node.refuse(formatted("expected whole heads of size up to {}, found size {} in {}", kernels::maxHeadSize,
                                  headSize, toString(shape)));
        }
        const Slot frequencies = readFrequencies(node, x.graph(), rotary, headSize);
        const float magnitude = checkedMagnitude(node, rotary);
        return [=, in = node.read(x), places = node.read(positions),
                y = node.output(x.type(), shape)](const LaunchContext& at) {
            kernels::run(at.context(), kernels::RotaryProblem{.type = x.type(),
                                                              .rows = shape.rows(),
                                                              .heads = static_cast<int>(shape.width() / headSize),
                                                              .headSize = headSize,
                                                              .magnitude = magnitude,
                                                              .x = at[in],
                                                              .positions = at.as<std::int32_t>(places),
                                                              .frequencies = at.as<std::uint64_t>(frequencies),
                                                              .y = at[y]});
        };
    });
}

Value rotateQkv(const Value& qkv, const Value& positions, const AttentionOptions& options, std::string_view name) {
    return addNode(qkv, name, [&](NodeSetup& node) -> Launch {
        requireHeads(node, qkv, options.heads, options.kvHeads, options.headSize);
        if (options.headSize % 2 != 0) node.refuse(formatted("expected an even head size, found {}", options.headSize));
        requireIndices(node, "the positions", positions, qkv.shape().rows());
        const kernels::QkvRotationProblem sizes{
            .type = qkv.type(),
            .rows = qkv.shape().rows(),
            .heads = options.heads,
            .kvHeads = options.kvHeads,
            .headSize = options.headSize,
            .magnitude = options.rotary ? checkedMagnitude(node, *options.rotary) : 1,
            .queryNorm = checkedHeadNorm(node, options.queryNorm),
            .keyNorm = checkedHeadNorm(node, options.keyNorm)};
        const Slot frequencies =
            options.rotary ? readFrequencies(node, qkv.graph(), *options.rotary, sizes.headSize) : Slot{};
        const Slot queryGain = readHeadGain(node, qkv, sizes.headSize, options.queryNorm);
        const Slot keyGain = readHeadGain(node, qkv, sizes.headSize, options.keyNorm);
        const TensorShape shape = qkv.shape().withWidth(std::int64_t{3} * sizes.heads * sizes.headSize);
        return [=, in = node.read(qkv), places = node.read(positions),
                y = node.output(sizes.type, shape)](const LaunchContext& at) {
            kernels::QkvRotationProblem problem = sizes;
            problem.qkv = at[in];
            problem.positions = at.as<std::int32_t>(places);
            problem.frequencies = at.as<std::uint64_t>(frequencies);
            problem.queryNorm.gain = at[queryGain];
            problem.keyNorm.gain = at[keyGain];
            problem.y = at[y];
            kernels::run(at.context(), problem);
        };
    });
}

}  // namespace keel
