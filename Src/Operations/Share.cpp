module;

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "Common/Require.h"
#include "Compute/Arithmetic.h"
#include "Compute/PackedWeights.h"

module Keel.Operations;

import :Splitting;

namespace keel {
namespace {

/// The faster kernels need rows of 16 bytes, and work in tiles of 128.
constexpr std::int64_t finestGrain = 8;
constexpr std::int64_t coarsestGrain = 128;

/// It is alone if the matrix stays whole.
Rank rankThatSplits(const Graph& graph, std::string_view matrix) {
    const Rank rank = graph.target().rank;
    if (rank.isAlone() || !graph.policyFor(matrix).splits) return {};
    require(graph.purpose() == Purpose::Inference, "'{}' cannot be split across ranks in training", matrix);
    return rank;
}

/// The first ranks take the units that are left over.
Share divide(std::int64_t units, Rank rank) {
    if (rank.index >= units) return {rank.index % units, 1, units, rank, true};
    const std::int64_t each = units / rank.count;
    const std::int64_t extra = units % rank.count;
    const std::int64_t first = rank.index * each + std::min<std::int64_t>(rank.index, extra);
    return {first, rank.index < extra ? each + 1 : each, units, rank};
}

}  // namespace

Share divideFeatures(std::int64_t features, Rank rank, Quantization format) {
    // The largest share sets the pace, so the grain is the coarsest that keeps it within a thirty-second of even.
    const std::int64_t even = ceilDiv(features, rank.count);
    std::int64_t grain = coarsestGrain;
    while (grain > std::max(finestGrain, columnGrainOf(format)) && roundUp(even, grain) > even + even / 32) grain /= 2;
    Share share = divide(ceilDiv(features, grain), rank).times(grain);
    share.whole = features;
    share.count = std::min(share.count, features - share.first);
    return share;
}

Share shareOfFeatures(const Graph& graph, std::string_view matrix, std::int64_t features) {
    const Rank rank = rankThatSplits(graph, matrix);
    if (rank.isAlone()) return {0, features, features};
    require(features > 0 && features <= 1 << 28, "'{}': expected from 1 to 2^28 features to split, found {}", matrix,
            features);
    return divideFeatures(features, rank, graph.policyFor(matrix).quantization);
}

HeadShares shareOfHeads(const Graph& graph, std::string_view matrix, int heads, int keyHeads) {
    const Rank rank = rankThatSplits(graph, matrix);
    if (rank.isAlone()) return {{0, heads, heads}, {0, keyHeads, keyHeads}};
    require(heads > 0 && keyHeads > 0 && heads % keyHeads == 0,
            "'{}': expected a whole number of heads to each key head, found {} and {}", matrix, heads, keyHeads);
    const std::int64_t group = heads / keyHeads;
    if (keyHeads >= rank.count) {
        const Share keys = divide(keyHeads, rank);
        return {keys.times(group), keys};
    }
    // The ranks are divided among the key heads, and each key head's group among its ranks.
    for (int key = 0;; ++key) {
        const Share ranks = divide(rank.count, {key, keyHeads});
        if (rank.index >= ranks.first + ranks.count) continue;
        const Share own = divide(group, {static_cast<int>(rank.index - ranks.first), static_cast<int>(ranks.count)});
        return {{key * group + own.first, own.count, heads, rank, own.isSpare}, {key, 1, keyHeads, rank, own.isSpare}};
    }
}

std::int64_t entriesOfEachRank(std::int64_t entries, int ranks) {
    const std::int64_t even = ceilDiv(entries, ranks);
    return roundUp(even, finestGrain) * (ranks - 1) < entries ? roundUp(even, finestGrain) : even;
}

Share shareOfVocabulary(const Graph& graph, std::string_view matrix, std::int64_t entries) {
    const Rank rank = rankThatSplits(graph, matrix);
    if (rank.isAlone() || entries <= 0 || entries > 1 << 28) return {0, entries, entries};
    const std::int64_t each = entriesOfEachRank(entries, rank.count);
    if (each * (rank.count - 1) >= entries) return {0, entries, entries};  // The last rank would have none.
    return {rank.index * each, std::min(each, entries - rank.index * each), entries, rank};
}

Share columnsFor(const Share& inputs, Quantization format) {
    const std::int64_t grain = columnGrainOf(format);
    Share columns = inputs;
    columns.first = inputs.first / grain * grain;
    columns.count = std::min(inputs.whole, roundUp(inputs.first + inputs.count, grain)) - columns.first;
    return columns;
}

AttentionOptions splitHeads(const Graph& graph, std::string_view matrix, AttentionOptions whole) {
    require(!whole.shares.heads.isSplit(), "the heads of '{}' are already split", matrix);
    whole.shares = shareOfHeads(graph, matrix, whole.heads, whole.kvHeads);
    whole.heads = static_cast<int>(whole.shares.heads.count);
    whole.kvHeads = static_cast<int>(whole.shares.keyHeads.count);
    return whole;
}

DeltaNetOptions splitHeads(const Graph& graph, std::string_view matrix, DeltaNetOptions whole) {
    require(!whole.shares.heads.isSplit(), "the heads of '{}' are already split", matrix);
    whole.shares = shareOfHeads(graph, matrix, whole.valueHeads, whole.keyHeads);
    whole.valueHeads = static_cast<int>(whole.shares.heads.count);
    whole.keyHeads = static_cast<int>(whole.shares.keyHeads.count);
    return whole;
}

}  // namespace keel
