module;

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Kernels/Attention/AttentionPlan.h"

module Keel.Operations;

import Keel.Kernels;
import :Heads;
import :Splitting;
import :Support;

namespace keel {
namespace {

static_assert(cachePageTokens == kernels::pageTokens);

constexpr std::int64_t largestIndex = std::numeric_limits<std::int32_t>::max();

/// All but the addresses.
kernels::AttentionProblem checkedProblem(const NodeSetup& node, const Value& qkv, const Sequences& sequences,
                                         const AttentionOptions& options) {
    requireOptions(node, qkv, options);
    if (sequences.quantization != Quantization::None && sequences.quantization != Quantization::Fp8) {
        node.refuse(formatted("expected the cache's quantization to be None or Fp8, found {}",
                              toString(sequences.quantization)));
    }
    const std::int64_t rows = qkv.shape().rows();
    requireIndices(node, "the positions", sequences.positions, rows);
    if (sequences.areLong) requireIndices(node, "areLong", *sequences.areLong, rows);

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
    const auto [scale, tanhScale] = scoreScalesOf(options);
    return {.type = qkv.type(),
            .rows = rows,
            .sequences = static_cast<int>(count),
            .heads = options.heads,
            .kvHeads = options.kvHeads,
            .headSize = options.headSize,
            .pagesPerSequence = static_cast<int>(table[1]),
            .pages = static_cast<std::int32_t>(sequences.pages),
            .window = static_cast<std::int32_t>(std::min(options.window.value_or(largestIndex), largestIndex)),
            .scale = scale,
            .tanhScale = tanhScale,
            .quantization = sequences.quantization,
            .isStored = options.cacheOf.has_value()};
}

Value cacheState(const NodeSetup& node, Graph graph, const std::string& layer, const kernels::AttentionProblem& p) {
    const std::string name = layer + ".cache";
    if (p.isStored && std::ranges::count(graph.keptTensors(), name, &KeptTensor::name) == 0) {
        node.refuse(
            formatted("expected cacheOf to name an earlier attention with a cache of its own, found '{}'", layer));
    }
    return p.cachesFp8() ? graph.state(name, DType::U8, {p.pages, p.elementsPerPage()})
                         : graph.state(name, p.type, {p.pages, 2, p.kvHeads, cachePageTokens, p.headSize});
}

}  // namespace

void requireHeads(const NodeSetup& node, const Value& qkv, int heads, int kvHeads, int headSize) {
    if (kvHeads <= 0 || heads <= 0 || heads % kvHeads != 0 || headSize <= 0 || headSize > kernels::maxHeadSize) {
        node.refuse(
            formatted("expected heads of size 1 to {}, a whole number to each key head; found {} and {} of size {}",
                      kernels::maxHeadSize, heads, kvHeads, headSize));
    }
    requireRows(node, "qkv", qkv);
    node.require("qkv", qkv, qkv.type(), qkv.shape().withWidth((heads + std::int64_t{2} * kvHeads) * headSize));
}

void requireOptions(const NodeSetup& node, const Value& qkv, const AttentionOptions& options) {
    const auto& [heads, kvHeads, headSize, scale, rotary, window, queryNorm, keyNorm, valueNormEpsilon, softCap, sinks,
                 cacheOf, shares] = options;
    requireHeads(node, qkv, heads, kvHeads, headSize);
    if (scale && !(*scale > 0)) node.refuse(formatted("expected a scale above zero, found {}", *scale));
    if (window && *window < 1) node.refuse(formatted("expected a window of one key or more, found {}", *window));
    if (softCap && !(*softCap > 0 && std::isnormal(scoreScalesOf(options).tanhScale))) {
        node.refuse(formatted("expected a finite soft cap above zero, found {}", *softCap));
    }
    if (queryNorm.has_value() != keyNorm.has_value()) {
        node.refuse(formatted("expected norms of both queries and keys or of neither, found only one of {}",
                              queryNorm ? "queries" : "keys"));
    }
}

ScoreScales scoreScalesOf(const AttentionOptions& options) {
    const float scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(options.headSize)));
    return options.softCap ? ScoreScales{*options.softCap, scale / *options.softCap} : ScoreScales{scale, 0};
}

std::optional<Value> declareSinks(const Value& qkv, const AttentionOptions& options) {
    if (!options.sinks) return std::nullopt;
    return declareShares(qkv.graph(), *options.sinks, qkv.type(), {options.heads}, {options.shares.heads});
}

Value attention(const Value& qkv, std::string_view name, const Sequences& sequences, const AttentionOptions& options) {
    return addNode(qkv, name, [&](NodeSetup& node) -> Launch {
        kernels::AttentionProblem sizes = checkedProblem(node, qkv, sequences, options);
        const TensorShape shape = qkv.shape().withWidth(std::int64_t{sizes.heads} * sizes.headSize);
        Graph graph = qkv.graph();
        const RotaryTable rotary{node, graph, options.rotary, sizes.headSize};
        const Slot areLong = usesLongRope(options.rotary) ? node.read(sequences.areLong) : Slot{};
        const HeadNorms norms{node, qkv, options};
        const Slot sinks = node.read(declareSinks(qkv, options));
        const Slot cache = node.update(cacheState(node, graph, options.cacheOf.value_or(std::string{name}), sizes));
        if (targetsCuda(node)) kernels::planForCuda(sizes, node.target().multiprocessors);
        const Slot queries = sizes.splits == 0 ? node.scratch(sizes.type, shape) : Slot{};
        const std::int64_t partialFloats = kernels::partialFloats(sizes);
        const Slot partials = partialFloats > 0 ? node.scratch(DType::F32, {partialFloats}) : Slot{};
        Slot arrivals;
        if (const std::int64_t counters = kernels::arrivalCounters(sizes); counters > 0) {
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
                problem.rotation = rotary.at(at);
                problem.areLong = at.as<std::int32_t>(areLong);
                problem.queryNorm = norms.ofQueries(at);
                problem.keyNorm = norms.ofKeys(at);
                problem.valueNorm = norms.ofValues();
                problem.sinks = at[sinks];
                problem.cache = at[cache];
                problem.y = at[y];
                problem.queries = at[queries];
                problem.partials = at.as<float>(partials);
                problem.arrivals = at.as<std::uint32_t>(arrivals);
                kernels::run(at.context(), problem);
            };
    });
}

}  // namespace keel
