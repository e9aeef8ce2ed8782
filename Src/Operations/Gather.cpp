module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Kernels/Gather/Gather.h"
#include "Kernels/Gather/Scatter.h"

module Keel.Operations;

import Keel.Kernels;
import :Rules;
import :Splitting;
import :Support;

namespace keel {
namespace {

/// The table's gradient, added to what it has so far, such as a tied head's.
Value scatter(const Value& table, const Value& ids, const Value& dy, float scale, const std::optional<Value>& sum) {
    return addNode(table, "scatter", [&](NodeSetup& node) -> Launch {
        const kernels::ScatterProblem sizes{.type = dy.type(),
                                            .outputType = sum ? sum->type() : gradientTypeOf(table),
                                            .rows = ids.shape().elements(),
                                            .width = table.shape().width(),
                                            .tableRows = table.shape().rows(),
                                            .scale = scale};
        if (std::max(sizes.rows, sizes.tableRows) > std::numeric_limits<std::int32_t>::max()) {
            node.refuse("int32 cannot count the rows");
        }
        const auto cudaScratch = [&](DType type, const TensorShape& shape) {
            return targetsCuda(node) ? node.scratch(type, shape) : Slot{};
        };
        return [sizes, given = node.read(dy), indices = node.read(ids), addend = node.read(sum),
                keys = node.scratch(DType::U64, {sizes.rows}), spareKeys = cudaScratch(DType::U64, {sizes.rows}),
                starts = cudaScratch(DType::I32, {sizes.tableRows + 1}),
                runSums = cudaScratch(DType::F32, {sizes.runs(), sizes.width}),
                y = node.output(sizes.outputType, table.shape())](const LaunchContext& at) {
            kernels::ScatterProblem problem = sizes;
            problem.x = at[given];
            problem.ids = at.as<std::int32_t>(indices);
            problem.addend = at[addend];
            problem.y = at[y];
            problem.keys = at.as<kernels::RowKey>(keys);
            problem.spareKeys = at.as<kernels::RowKey>(spareKeys);
            problem.starts = at.as<std::int32_t>(starts);
            problem.runSums = at.as<float>(runSums);
            kernels::run(at.context(), problem);
        };
    });
}

Value gather(const Value& table, const Value& ids, std::string_view name, const std::optional<Value>& addend,
             float scale = 1, std::int64_t firstId = 0) {
    const Value gathered = addNode(table, name, [&](NodeSetup& node) -> Launch {
        const WeightLayout layout = table.weightLayout().value_or(WeightLayout{table.type(), table.shape()});
        const bool isInt8 = layout.quantization == Quantization::Int8;
        if (!isInt8) requireRows(node, "the table", table);
        node.require("the ids", ids, DType::I32, ids.shape());
        std::vector extents(ids.shape().extents().begin(), ids.shape().extents().end());
        extents.push_back(layout.shape.width());
        const TensorShape shape{extents};
        if (addend) node.require("the addend", *addend, layout.type, shape);
        node.setTraffic((addend ? 3 : 2) * shape.elements() * sizeOf(layout.type));
        return [=, rows = node.read(table), indices = node.read(ids), added = node.read(addend),
                y = node.output(layout.type, shape)](const LaunchContext& at) {
            kernels::run(at.context(), kernels::GatherProblem{.type = layout.type,
                                                              .rows = shape.rows(),
                                                              .width = shape.width(),
                                                              .tableRows = layout.shape.rows(),
                                                              .table = at[rows],
                                                              .ids = at.as<std::int32_t>(indices),
                                                              .addend = at[added],
                                                              .y = at[y],
                                                              .scale = scale,
                                                              .isInt8 = isInt8,
                                                              .firstId = firstId});
        };
    });
    return withGradient(gathered, [=](Backward& pass, const Value& dy) {
        if (addend) pass.add(*addend, dy);
        if (pass.wants(table)) pass.add(table, scatter(table, ids, dy, scale, pass.takeSum(table)));
    });
}

}  // namespace

Value embedding(const Value& ids, std::string_view name, const EmbeddingOptions& options) {
    const detail::GraphRollback rollback{ids.graph()};
    const std::string stored = std::string{name} + ".weight";
    const bool isInt8 = options.mayQuantize && ids.graph().policyFor(stored).quantization == Quantization::Int8;
    const Share share = options.splitsVocabulary ? shareOfVocabulary(ids.graph(), stored, options.entries)
                                                 : Share{0, options.entries, options.entries};
    const Value table = declareShares(ids.graph(), stored, options.type, {share.count, options.width}, {share},
                                      {.quantization = isInt8 ? Quantization::Int8 : Quantization::None});
    // The ranks that lack an id's row give zeros.
    const Value rows = gather(table, ids, name, addedOnce(options.addend, share), options.scale, share.first);
    return sumOverRanks(rows, share, std::string{name});
}

Value pickRows(const Value& x, const Value& indices, std::string_view name) {
    return gather(x, indices, name, std::nullopt);
}

}  // namespace keel
