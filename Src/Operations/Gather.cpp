module;

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Kernels/Gather/Gather.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;

namespace keel {
namespace {

Value gather(const Value& table, const Value& ids, std::string_view name, const std::optional<Value>& addend,
             float scale = 1) {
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
                                                              .scale = scale});
        };
    });
}

}  // namespace

Value embedding(const Value& ids, std::string_view name, const EmbeddingOptions& options) {
    const detail::GraphRollback rollback{ids.graph()};
    const Value table =
        ids.graph().weight(std::string{name} + ".weight", options.type, {options.entries, options.width});
    return gather(table, ids, name, options.addend, options.scale);
}

Value pickRows(const Value& x, const Value& indices, std::string_view name) {
    return gather(x, indices, name, std::nullopt);
}

Value patches(const Value& images, int patchHeight, int patchWidth, std::string_view name) {
    return addNode(images, name, [&](NodeSetup& node) -> Launch {
        const TensorShape& shape = images.shape();
        requireRows(node, "the images", images);
        if (shape.rank() != 4 || patchHeight <= 0 || patchHeight > shape[2] || patchWidth <= 0 ||
            patchWidth > shape[3]) {
            node.refuse(
                formatted("expected [count, channels, height, width] with room for a patch of {} by {}, found {}",
                          patchHeight, patchWidth, toString(shape)));
        }
        const kernels::PatchProblem sizes{images.type(), shape[0],    shape[1],  shape[2],
                                          shape[3],      patchHeight, patchWidth};
        return [sizes, in = node.read(images),
                y = node.output(sizes.type, {sizes.patches(), shape[1] * patchHeight * patchWidth})](
                   const LaunchContext& at) {
            kernels::PatchProblem problem = sizes;
            problem.x = at[in];
            problem.y = at[y];
            kernels::run(at.context(), problem);
        };
    });
}

}  // namespace keel
