module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Compute/Shapes.h"
#include "Kernels/Copy/Copy.h"

module Keel.Operations;

import Keel.Kernels;
import Keel.Ranks;
import :Products;
import :Splitting;
import :Support;

namespace keel {
namespace {

/// Checks the shares, and adds up their wholes. It is nothing if they are not split.
std::optional<std::int64_t> wholeOf(const Graph& graph, const std::string& matrix, const std::vector<Share>& shares) {
    if (std::ranges::none_of(shares, &Share::isSplit)) return std::nullopt;
    std::int64_t whole = 0;
    for (const Share& share : shares) {
        requireSplittable(graph, matrix, share);
        whole += share.whole;
    }
    return whole;
}

/// Where a projection's features lie among its stored layer's outputs: in evenly spaced runs.
struct StoredOutputs {
    explicit StoredOutputs(const Projection& projection)
        : total(projection.features), length(projection.features), stride(projection.features) {
        if (!projection.slice) return;
        const auto& [shape, axis, first] = *projection.slice;
        total = shape.elements();
        require(axis >= 0 && axis < shape.rank() && total > 0, "node '{}': {} has no axis {} to slice", projection.name,
                toString(shape), axis);
        const std::int64_t runs = TensorShape{shape.extents().first(axis)}.elements();
        stride = total / runs;
        length = projection.features / runs;
        const std::int64_t step = stride / shape[axis];
        require(projection.features % (runs * step) == 0 && first >= 0 && first <= shape[axis] - length / step,
                "node '{}': no slice of {} from {} on axis {} gives {} features", projection.name, toString(shape),
                first, axis, projection.features);
        start = first * step;
    }

    std::int64_t placeOf(std::int64_t feature) const { return start + feature / length * stride + feature % length; }

    std::int64_t total;
    std::int64_t length;
    std::int64_t stride;
    std::int64_t start = 0;
};

}  // namespace

void requireSplittable(const Graph& graph, const std::string& matrix, const Share& share) {
    const Rank rank = graph.target().rank;
    require(share.rank == rank, "'{}' is on rank {} of {}, but has a share for rank {} of {}", matrix, rank.index,
            rank.count, share.rank.index, share.rank.count);
    requireMatrixSide(matrix, share.whole);
    require(
        share.count > 0 && share.count <= share.whole && share.first >= 0 && share.first <= share.whole - share.count,
        "'{}' cannot have a share of {} from {} on, out of {}", matrix, share.count, share.first, share.whole);
    require(!graph.policyFor(matrix).lora, "'{}' is split across ranks, so merge its adapter as it loads", matrix);
}

std::vector<Projection> keptOutputs(const Graph& graph, const Projection& projection) {
    const auto& [name, features, slice, shares] = projection;
    const std::optional<std::int64_t> period = wholeOf(graph, name + ".weight", shares);
    if (!period) return {projection};
    requireMatrixSide(name, features);
    require(features > 0 && features % *period == 0, "node '{}': shares of {} features in all do not cover its {}",
            name, *period, features);

    const StoredOutputs stored{projection};
    std::vector<Projection> kept;
    for (std::int64_t start = 0; start < features;) {
        for (const Share& share : shares) {
            const std::int64_t end = start + share.first + share.count;
            for (std::int64_t first = start + share.first; first < end; first += kept.back().features) {
                kept.push_back({name, std::min(end - first, stored.length - first % stored.length),
                                Slice{{stored.total}, 0, stored.placeOf(first)}});
            }
            start += share.whole;
        }
    }
    return kept;
}

Value declareShares(Graph graph, const std::string& name, DType type, const TensorShape& kept,
                    const std::vector<Share>& shares, WeightOptions options) {
    if (const std::optional<std::int64_t> whole = wholeOf(graph, name, shares)) {
        std::int64_t start = 0;
        for (const Share& share : shares) {
            options.parts.push_back({name, share.count, Slice{withExtent(kept, 0, *whole), 0, start + share.first}});
            start += share.whole;
        }
    }
    return graph.weight(name, type, kept, std::move(options));
}

Value padColumns(const Value& x, std::int64_t first, std::int64_t width, const std::string& name) {
    const std::int64_t own = x.shape().width();
    if (own == width) return x;
    const auto walk = kernels::Walk<2>::over({x.shape().rows(), own}, {{{own, 1}, {width, 1}}});
    return addNode(x, name + ".padded", [&](NodeSetup& node) -> Launch {
        return [=, type = x.type(), from = node.read(x),
                to = node.output(x.type(), x.shape().withWidth(width))](const LaunchContext& at) {
            if (walk.steps() == 0) return;
            at.context().fillBytes(at[to], 0, at.memory(to).size());
            kernels::run(at.context(), kernels::CopyProblem{type, walk, at[from], elementAt(at[to], type, first)});
        };
    });
}

Value spareTerm(Graph graph, const std::optional<Value>& residual, DType type, const TensorShape& shape,
                const std::string& layer) {
    if (residual) return *residual;
    const auto setUp = [&](NodeSetup& node) -> Launch {
        return [zeros = node.output(type, shape)](const LaunchContext& at) {
            at.context().fillBytes(at[zeros], 0, at.memory(zeros).size());
        };
    };
    return graph.add(layer + ".spare", setUp).front();
}

std::optional<Value> addedOnce(const std::optional<Value>& addend, const Share& share) {
    return share.rank.isFirst() ? addend : std::nullopt;
}

Value sumOverRanks(const Value& term, const Share& share, const std::string& layer) {
    return share.isSplit() ? allReduce(term, layer + ".allReduce") : term;
}

// For one row of a vocabulary that divides evenly, the nodes around the all-gather are views.
Value gatherVocabulary(const Value& own, const Share& share, const std::string& layer) {
    const TensorShape shape = own.shape();
    const std::int64_t ranks = share.rank.count;
    const std::int64_t each = entriesOfEachRank(share.whole, share.rank.count);
    const std::string name = layer + ".joined";
    const Value byRank = allGather(padColumns(own, 0, each, layer), layer + ".allGather");
    const Value byRow = transpose(reshape(byRank, {ranks, shape.rows(), each}, name), {1, 0, 2}, name);
    const Value padded = reshape(byRow, shape.withWidth(ranks * each), name);
    return ranks * each == share.whole ? padded : slice(padded, -1, 0, share.whole, name);
}

}  // namespace keel
