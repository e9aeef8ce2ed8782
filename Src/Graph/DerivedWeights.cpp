module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Require.h"
#include "Compute/Widen.h"

module Keel.Graph;

import Keel.Compute;
import :DerivedWeights;
import :Internals;
import :Parts;

namespace keel {
namespace {

std::vector<float> readFloats(const WeightSource& source, const Derivation::Source& tensor) {
    const std::string& name = tensor.name;
    const TensorShape shape = tensor.shape;  // Clang 20 must meet this type ahead of StoredTensor.
    const DType type = source.describe(name).type;
    std::vector<float> values(shape.elements());
    readWidened(type, values, [&](std::span<std::byte> bytes) { source.read(name, 0, bytes); });
    return values;
}

std::vector<float> derive(const Derivation& derivation, const WeightSource& stored) {
    std::vector<std::vector<float>> sources;
    sources.reserve(derivation.sources.size());
    for (const Derivation::Source& source : derivation.sources) sources.push_back(readFloats(stored, source));
    return derivation.compute(sources);
}

}  // namespace

DerivedWeights::DerivedWeights(const WeightSource& stored, const PlanData& plan) : stored_(stored) {
    for (const PlacedTensor& weight : plan.named) {
        for (const WeightOptions::Part& part : weight.info.stored.parts) {
            if (!part.derivation) continue;
            const auto isStored = [&](const Derivation::Source& source) { return stored.contains(source.name); };
            if (stored.contains(part.name) && !std::ranges::all_of(part.derivation->sources, isStored)) continue;
            for (const Derivation::Source& source : part.derivation->sources) checkStored(source, stored);
            Tensor& tensor = derived_[part.name];
            tensor.derivation = &*part.derivation;
            tensor.shape = part.slice ? part.slice->shape : shapeOf(weight.info, part);
        }
    }
}

std::vector<std::string> DerivedWeights::names() const {
    std::vector<std::string> names = stored_.names();
    for (const auto& [name, tensor] : derived_) {
        if (!stored_.contains(name)) names.push_back(name);
    }
    return names;
}

StoredTensor DerivedWeights::describe(std::string_view name) const {
    const auto found = derived_.find(name);
    return found == derived_.end() ? stored_.describe(name) : StoredTensor{DType::F32, found->second.shape};
}

void DerivedWeights::read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const {
    const auto found = derived_.find(name);
    if (found == derived_.end()) return stored_.read(name, offset, bytes);

    Tensor& tensor = found->second;
    const std::scoped_lock lock{tensor.mutex};
    if (tensor.values.empty()) tensor.values = derive(*tensor.derivation, stored_);
    require(std::ssize(tensor.values) == tensor.shape.elements(), "weight '{}': expected {} values derived, found {}",
            name, tensor.shape.elements(), tensor.values.size());
    const std::span all = std::as_bytes(std::span{tensor.values});
    std::ranges::copy(all.subspan(offset, bytes.size()), bytes.begin());
    tensor.bytesRead += bytes.size();
    if (tensor.bytesRead % all.size() == 0) tensor.values = std::vector<float>{};
}

}  // namespace keel
