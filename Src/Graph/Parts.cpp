module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Compute/Shapes.h"

module Keel.Graph;

import :Internals;
import :Parts;

namespace keel {
namespace {

std::int64_t productOf(std::span<const std::int64_t> extents) {
    return std::reduce(extents.begin(), extents.end(), std::int64_t{1}, std::multiplies{});
}

/// Whether merging neighbouring axes turns one shape into the other. Axes of one do not count. Equal sizes would not be
/// enough: a transposed matrix has those.
bool mergesInto(const TensorShape& fine, const TensorShape& coarse) {
    if (fine.elements() != coarse.elements()) return false;
    int merged = 0;
    for (const std::int64_t wanted : coarse.extents()) {
        std::int64_t extent = 1;
        while (extent < wanted && merged < fine.rank()) extent *= fine[merged++];
        if (extent != wanted) return false;
    }
    return true;
}

bool reshapesInto(const TensorShape& from, const TensorShape& to) {
    return mergesInto(from, to) || mergesInto(to, from);
}

void requireFit(const WeightSource& source, const std::string& name, const TensorShape& wanted,
                bool (*fits)(const TensorShape& stored, const TensorShape& wanted)) {
    const StoredTensor stored = source.describe(name);
    if (isFloating(stored.type) && fits(stored.shape, wanted)) return;
    throw std::runtime_error(formatted("{}: expected tensor '{}' to be floating-point {}, found {} {}", source.origin(),
                                       name, toString(wanted), toString(stored.type), toString(stored.shape)));
}

}  // namespace

TensorShape shapeOf(const TensorInfo& weight, const WeightOptions::Part& part) {
    return weight.stored.transposed ? TensorShape{weight.shape[1], part.rows} : withExtent(weight.shape, 0, part.rows);
}

Runs runsOf(const TensorInfo& weight, const WeightOptions::Part& part, DType storedType) {
    const std::size_t bytes = shapeOf(weight, part).elements() * sizeOf(storedType);
    if (!part.slice) return {0, bytes};
    const auto& [shape, axis, first] = *part.slice;
    const std::int64_t count = productOf(shape.extents().first(axis));
    const std::size_t step = productOf(shape.extents().subspan(axis + 1)) * sizeOf(storedType);
    return {first * step, bytes / count, shape[axis] * step, count};
}

std::optional<ColumnSlice> columnSliceOf(const TensorInfo& weight, const WeightOptions::Part& part) {
    if (!part.slice) return std::nullopt;
    const auto& [shape, axis, first] = *part.slice;
    const bool countsColumns = shape.rank() == 2 && axis == (weight.stored.transposed ? 0 : 1);
    if (!countsColumns || shape.elements() != part.rows * shape[axis]) return std::nullopt;
    return ColumnSlice{first, shape[axis]};
}

void checkSlice(const TensorInfo& weight, const WeightOptions::Part& part) {
    if (!part.slice) return;
    const auto& [shape, axis, first] = *part.slice;
    require(axis >= 0 && axis < shape.rank() && shape.elements() > 0, "weight '{}': {} has no axis {} to slice",
            weight.name, toString(shape), axis);
    const TensorShape wanted = shapeOf(weight, part);
    const std::int64_t count = wanted.elements() / (shape.elements() / shape[axis]);
    require(first >= 0 && first <= shape[axis] - count && reshapesInto(withExtent(shape, axis, count), wanted),
            "weight '{}': no slice of {} from {} on axis {} gives {}", weight.name, toString(shape), first, axis,
            toString(wanted));
}

void checkStored(const TensorInfo& weight, const WeightOptions::Part& part, const WeightSource& source) {
    if (part.slice) return requireFit(source, part.name, part.slice->shape, reshapesInto);
    requireFit(source, part.name, shapeOf(weight, part), mergesInto);
}

void checkStored(const Derivation::Source& wanted, const WeightSource& source) {
    // Filters of 1 x 7 are not those of 7 x 1, so where both shapes have such axes they must be the same.
    requireFit(source, wanted.name, wanted.shape, [](const TensorShape& stored, const TensorShape& shape) {
        return std::min(stored.rank(), shape.rank()) > 2 ? stored == shape : reshapesInto(stored, shape);
    });
}

}  // namespace keel
