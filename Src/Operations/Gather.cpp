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
             Quantization quantization = Quantization::None) {
    return addNode(table, name, [&](NodeSetup& node) -> Launch {
        requireRows(node, "the table", table);
        node.require("the ids", ids, DType::I32, ids.shape());
        std::vector extents(ids.shape().extents().begin(), ids.shape().extents().end());
        extents.push_back(table.shape().width());
        const TensorShape shape{extents};
        if (addend) node.require("the addend", *addend, table.type(), shape);
        node.setTraffic((addend ? 3 : 2) * shape.elements() * sizeOf(table.type()));
        return [=, rows = node.read(table), indices = node.read(ids), added = node.read(addend),
                y = node.output(table.type(), shape)](const LaunchContext& at) {
            kernels::run(at.context(), kernels::GatherProblem{.type = table.type(),
                                                              .rows = shape.rows(),
                                                              .width = shape.width(),
                                                              .tableRows = table.shape().rows(),
                                                              .table = at[rows],
                                                              .ids = at.as<std::int32_t>(indices),
                                                              .addend = at[added],
                                                              .y = at[y],
                                                              .quantization = quantization});
        };
    });
}

}  // namespace

Value embedding(const Value& ids, std::string_view name, const EmbeddingOptions& options) {
    const Value table = ids.graph().weight(std::string{name} + ".weight", options.type,
                                           {options.entries, options.width}, {.quantization = options.quantization});
    return gather(table, ids, name, options.addend, options.quantization);
}

Value pickRows(const Value& x, const Value& indices, std::string_view name) {
    return gather(x, indices, name, std::nullopt);
}

}  // namespace keel
