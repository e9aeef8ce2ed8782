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
#include "Compute/PackedWeights.h"

module Keel.Graph;

import Keel.Compute;
import :Internals;
import :PackedParts;
import :Parts;

namespace keel {
namespace {

std::string_view layerOf(std::string_view name) {
    return name.substr(0, name.rfind('.'));
}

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
    const std::int64_t columns = weight.shape[1];
    const Runs runs = runsOf(weight, part, DType::U8);
    if (weight.stored.transposed || part.derivation || matrix.width() != columns || runs.start % columns != 0 ||
        runs.length % columns != 0 || runs.stride % columns != 0) {
        throw std::runtime_error(formatted("{}: tensor '{}' is quantized by rows, and the model does not use it so",
                                           source.origin(), part.name));
    }
    for (const PackedSection& section : sectionsOf(weight.quantized())) {
        const std::string name = part.name + suffixOf(weight.stored.quantization, section.kind);
        const StoredTensor stored = source.describe(name);
        if (stored.type == DType::U8 && stored.shape == matrix.withWidth(section.rowBytes)) continue;
        throw std::runtime_error(formatted("{}: expected tensor '{}' to be uint8 {}, found {} {}", source.origin(),
                                           name, toString(matrix.withWidth(section.rowBytes)), toString(stored.type),
                                           toString(stored.shape)));
    }
}

Runs runsOf(const TensorInfo& weight, const WeightOptions::Part& part, const PackedSection& section) {
    const Runs elements = runsOf(weight, part, DType::U8);
    const auto bytesOf = [&](std::size_t count) { return count / weight.shape[1] * section.rowBytes; };
    return {bytesOf(elements.start), bytesOf(elements.length), bytesOf(elements.stride), elements.count};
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
