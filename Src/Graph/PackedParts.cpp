module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Common/Names.h"
#include "Compute/Arithmetic.h"
#include "Compute/PackedWeights.h"

module Keel.Graph;

import Keel.Compute;
import :Internals;
import :PackedParts;
import :Parts;

namespace keel {
namespace {

bool reordersInputs(const PlanData& plan, const TensorInfo& weight) {
    return plan.namedIndex.contains(formatted("{}{}", layerOf(weight.name), inputOrderEnding));
}

/// A network's saved weights have the order under its own name.
std::string storedOrderOf(const TensorInfo& order, const WeightSource& source) {
    const std::string& name = order.stored.parts.front().name;
    const std::string ofMatrix = formatted("{}.weight{}", layerOf(name), orderSuffix);
    return source.contains(ofMatrix) ? ofMatrix : name;
}

std::vector<std::int32_t> readIntegers(const WeightSource& source, const std::string& name, std::int64_t count) {
    std::vector<std::int32_t> integers(count);
    source.read(name, 0, std::as_writable_bytes(std::span{integers}));
    return integers;
}

/// Whether the part is whole rows of the matrix's sections, or whole blocks of every row.
bool isCutAsPacked(const TensorInfo& weight, const WeightOptions::Part& part, const TensorShape& matrix) {
    const std::int64_t columns = weight.shape[1];
    if (const std::optional<ColumnSlice> slice = columnSliceOf(weight, part)) {
        const std::int64_t grain = columnGrainOf(weight.stored.quantization);
        const bool endsWithRow = slice->first + columns == slice->storedColumns;
        return matrix.width() == slice->storedColumns && slice->first % grain == 0 &&
               (columns % grain == 0 || endsWithRow);
    }
    const Runs runs = runsOf(weight, part, DType::U8);
    return matrix.width() == columns && runs.start % columns == 0 && runs.length % columns == 0 &&
           runs.stride % columns == 0;
}

/// Where the part lies in the tensor that holds a section.
Runs sectionRunsOf(const TensorInfo& weight, const WeightOptions::Part& part, const PackedSection& section) {
    const std::size_t own = section.rowBytes;
    if (const std::optional<ColumnSlice> slice = columnSliceOf(weight, part)) {
        const auto rowBytesOf = [&](std::int64_t columns) -> std::size_t {
            return sectionsOf({weight.stored.quantization, 1, columns})[static_cast<int>(section.kind)].rowBytes;
        };
        // A row's one scale goes with any of its columns.
        return {rowBytesOf(slice->first) - rowBytesOf(0), own, rowBytesOf(slice->storedColumns), part.rows};
    }
    const Runs elements = runsOf(weight, part, DType::U8);
    const auto bytesOf = [&](std::size_t count) { return count / weight.shape[1] * own; };
    return {bytesOf(elements.start), bytesOf(elements.length), bytesOf(elements.stride), elements.count};
}

PackedWindow windowOf(const TensorInfo& weight, const WeightOptions::Part& part, const PackedSection& section,
                      const WeightSource& source) {
    if (const std::optional<ColumnSlice> slice = columnSliceOf(weight, part)) {
        const bool narrows = section.kind == PackedSection::Kind::Codes && !source.contains(part.name + orderSuffix);
        return narrows ? PackedWindow{.firstColumn = slice->first, .columns = weight.shape[1]} : PackedWindow{};
    }
    if (!part.slice || part.slice->axis != part.slice->shape.rank() - 2) return {};
    return {part.slice->first, part.rows / runsOf(weight, part, DType::U8).count};
}

}  // namespace

bool isPacked(const PlanData& plan, const TensorInfo& weight, const WeightOptions::Part& part,
              const WeightSource& source) {
    if (!weight.isQuantized()) return false;
    const bool isOffered = source.contains(part.name + suffixOf(weight.stored.quantization));
    if (!source.contains(part.name + orderSuffix)) return isOffered;
    if (!reordersInputs(plan, weight)) return false;
    if (isOffered) return true;
    throw std::runtime_error(formatted("{}: tensor '{}' has an activation order, but not in {}", source.origin(),
                                       part.name, toString(weight.stored.quantization)));
}

void checkPacked(const TensorInfo& weight, const WeightOptions::Part& part, const WeightSource& source) {
    const TensorShape matrix = source.describe(part.name).shape;
    if (weight.stored.transposed || part.derivation || !isCutAsPacked(weight, part, matrix)) {
        throw std::runtime_error(formatted("{}: tensor '{}' is quantized by rows, and the model does not use it so",
                                           source.origin(), part.name));
    }
    for (const PackedSection& section : sectionsOf({weight.stored.quantization, 1, matrix.width()})) {
        const std::string name = part.name + suffixOf(weight.stored.quantization, section.kind);
        const StoredTensor stored = source.describe(name);
        if (stored.type == DType::U8 && stored.shape == matrix.withWidth(section.rowBytes)) continue;
        throw std::runtime_error(formatted("{}: expected tensor '{}' to be uint8 {}, found {} {}", source.origin(),
                                           name, toString(matrix.withWidth(section.rowBytes)), toString(stored.type),
                                           toString(stored.shape)));
    }
}

void readPacked(const TensorInfo& weight, const WeightOptions::Part& part, const PackedSection& section,
                const WeightSource& source, std::size_t offset, std::span<std::byte> piece) {
    const PackedWindow window = windowOf(weight, part, section, source);
    const std::string name = part.name + suffixOf(weight.stored.quantization, section.kind) + window.suffix();
    if (window.columns > 0) return source.read(name, offset, piece);
    const Runs runs = sectionRunsOf(weight, part, section);
    if (!columnSliceOf(weight, part) || runs.length == runs.stride) {
        return runs.forEachIn(offset, piece, [&](std::size_t at, auto run) { source.read(name, at, run); });
    }
    // Scales, and codes that have an order, come only in whole rows. A source is far quicker with many at once.
    const std::size_t batchBytes = roundUp(std::size_t{256} << 10, runs.stride);
    const std::size_t end = ceilDiv(offset + piece.size(), runs.length) * runs.stride;
    std::vector<std::byte> rows;
    std::size_t start = 0;
    runs.forEachIn(offset, piece, [&](std::size_t at, std::span<std::byte> run) {
        if (at >= start + rows.size()) {
            start = at - at % runs.stride;
            rows.resize(std::min(batchBytes, end - start));
            source.read(name, start, rows);
        }
        std::ranges::copy(std::span{rows}.subspan(at - start, run.size()), run.begin());
    });
}

void checkOrder(const TensorInfo& order, const WeightSource& source) {
    const std::string name = storedOrderOf(order, source);
    const StoredTensor stored = source.describe(name);
    if (stored.type == DType::I32 && stored.shape == order.shape) return;
    throw std::runtime_error(formatted("{}: expected tensor '{}' to be int32 {}, found {} {}", source.origin(), name,
                                       toString(order.shape), toString(stored.type), toString(stored.shape)));
}

std::vector<std::int32_t> readOrder(const TensorInfo& order, const WeightSource* source) {
    std::vector<std::int32_t> ascending(order.shape[0]);
    std::iota(ascending.begin(), ascending.end(), 0);
    if (source == nullptr) return ascending;
    const std::string name = storedOrderOf(order, *source);
    std::vector<std::int32_t> inputs = readIntegers(*source, name, order.shape[0]);
    std::vector<std::int32_t> sorted = inputs;
    std::ranges::sort(sorted);
    if (sorted == ascending) return inputs;
    throw std::runtime_error(formatted("{}: tensor '{}' does not name each input once", source->origin(), name));
}

void requireOneOrder(const PlanData& plan, const TensorInfo& weight, const WeightSource& source) {
    const std::vector<WeightOptions::Part>& parts = weight.stored.parts;
    if (parts.size() == 1 || !reordersInputs(plan, weight)) return;
    const auto orderOf = [&](const WeightOptions::Part& part) {
        const std::string name = part.name + orderSuffix;
        return source.contains(name) ? readIntegers(source, name, weight.shape[1]) : std::vector<std::int32_t>{};
    };
    const std::vector<std::int32_t> first = orderOf(parts.front());
    for (const WeightOptions::Part& part : parts) {
        if (part.name == parts.front().name || orderOf(part) == first) continue;
        throw std::runtime_error(formatted(
            "{}: '{}' and '{}' have the same input but different activation orders, so they can be loaded only "
            "in another format, such as bf16",
            source.origin(), parts.front().name, part.name));
    }
}

}  // namespace keel
