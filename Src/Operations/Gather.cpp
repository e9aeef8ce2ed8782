module;

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Kernels/Gather/Gather.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;

namespace keel {
namespace {

Value gather(const Value& table, const Value& ids, std::string_view name, const std::optional<Value>& addend,
             float scale = 1) {
    return addNode(table, name, [&](NodeSetup& node) -> Launch {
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
                                                              .isInt8 = isInt8});
        };
    });
}

}  // namespace

Value embedding(const Value& ids, std::string_view name, const EmbeddingOptions& options) {
    const detail::GraphRollback rollback{ids.graph()};
    const std::string stored = std::string{name} + ".weight";
    const bool isInt8 = options.mayQuantize && ids.graph().policyFor(stored).quantization == Quantization::Int8;
    const Value table = ids.graph().weight(stored, options.type, {options.entries, options.width},
                                           {.quantization = isInt8 ? Quantization::Int8 : Quantization::None});
    return gather(table, ids, name, options.addend, options.scale);
}

Value pickRows(const Value& x, const Value& indices, std::string_view name) {
    return gather(x, indices, name, std::nullopt);
}

}  // namespace keel
