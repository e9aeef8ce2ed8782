module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "Common/Require.h"
#include "Compute/SplitMix.h"
#include "Training/Checksum.h"
#include "Training/NormalDraws.h"

module Keel.Training;

import Keel.Graph;
import :StartingWeights;
import :TrainingPlan;

namespace keel {
namespace {

using Kind = StoredWeight::Kind;

// Clang 20 fails on an imported struct unless it has first met the type of its member.
static_assert(std::is_copy_constructible_v<TensorShape>);

bool isLora(std::string_view name) {
    return name.ends_with(".lora_A.weight") || name.ends_with(".lora_B.weight");
}

void addTensor(Checksum& checksum, const WeightSource& source, const std::string& name, std::size_t mostBytes) {
    constexpr std::size_t pieceBytes = std::size_t{1} << 20;
    const StoredTensor tensor = source.describe(name);
    const std::size_t bytes = std::min(mostBytes, TensorView{nullptr, tensor.type, tensor.shape}.bytes());
    checksum.add(name);
    std::vector<std::byte> piece;
    for (std::size_t offset = 0; offset < bytes; offset += pieceBytes) {
        piece.resize(std::min(pieceBytes, bytes - offset));
        source.read(name, offset, piece);
        checksum.add(piece);
    }
}

}  // namespace

std::uint64_t checksumOfAll(const WeightSource& source) {
    std::vector<std::string> names = source.names();
    std::ranges::sort(names);
    Checksum checksum;
    for (const std::string& name : names) addTensor(checksum, source, name, SIZE_MAX);
    return checksum.value();
}

StartingWeights::StartingWeights(const StoredWeightsByName& wanted, const WeightsView& given,
                                 const WeightSource* resumed, const TrainerOptions& options)
    : wanted_(wanted), given_(given.source()), seed_(options.seed) {
    require(
        given_ != nullptr || given.isRandom(),
        "a trainer needs a source of weights, or RandomWeights: it cannot share a network's, which it would change");
    for (const auto& [name, weight] : wanted) {
        const auto isSource = [&](const std::string& source) { return isGiven(source); };
        const bool isStored = isGiven(name) || std::ranges::any_of(weight.derivedFrom, isSource);
        const bool isNew = !isStored && (given.isRandom() || isLora(name) || (options.isNew && options.isNew(name)));
        if (resumed != nullptr && weight.kind != Kind::Frozen) {
            notGiven_.emplace(name, resumed);
        } else if (isNew || weight.kind == Kind::Moment) {
            notGiven_.emplace(name, nullptr);
        }
    }
}

std::uint64_t StartingWeights::checksumOfFrozen(std::size_t mostBytes) const {
    Checksum checksum;
    const auto add = [&](const std::string& name) {
        if (isGiven(name)) addTensor(checksum, *given_, name, mostBytes);
    };
    for (const auto& [name, weight] : wanted_) {
        if (weight.kind != Kind::Frozen) continue;
        add(name);
        std::ranges::for_each(weight.derivedFrom, add);
    }
    return checksum.value();
}

const WeightSource* StartingWeights::sourceOf(std::string_view name) const {
    const auto found = notGiven_.find(name);
    return found != notGiven_.end() ? found->second : given_;
}

std::string StartingWeights::origin() const {
    return given_ != nullptr ? given_->origin() : "random weights";
}

std::vector<std::string> StartingWeights::names() const {
    std::vector<std::string> names = given_ != nullptr ? given_->names() : std::vector<std::string>{};
    for (const auto& [name, source] : notGiven_) {
        if (!isGiven(name)) names.push_back(name);
    }
    return names;
}

bool StartingWeights::contains(std::string_view name) const {
    return notGiven_.contains(name) || isGiven(name);
}

StoredTensor StartingWeights::describe(std::string_view name) const {
    const WeightSource* const source = sourceOf(name);
    return source != nullptr ? source->describe(name) : StoredTensor{DType::F32, wanted_.at(std::string{name}).shape};
}

void StartingWeights::read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const {
    if (const WeightSource* const source = sourceOf(name)) return source->read(name, offset, bytes);
    const StoredWeight& weight = wanted_.at(std::string{name});
    NormalDraws{splitMix(seed_, Checksum{}.add(name).value()), weight.mean, weight.deviation}.read(offset, bytes);
}

bool StartingWeights::allowsParallelReads() const noexcept {
    return given_ == nullptr || given_->allowsParallelReads();
}

}  // namespace keel
