module;

#include <algorithm>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Compute/PackedWeights.h"
#include "Formats/Quantized/Scheme.h"
#include "Formats/Support/SharedReads.h"

module Keel.Models;

import Keel.Quantized;
import :Checkpoint;
import :StackedExperts;

namespace keel {
namespace {

/// The first of the family's prefixes that any of the names has.
std::string prefixOf(const std::vector<std::string>& names, const CheckpointNames& naming) {
    for (const std::string& prefix : naming.prefixes) {
        const auto hasIt = [&](const std::string& name) { return withoutWrappers(name).starts_with(prefix); };
        if (std::ranges::any_of(names, hasIt)) return prefix;
    }
    return {};
}

std::string graphName(const std::string& storedName, std::string_view prefix, const CheckpointNames& naming) {
    std::string name = withoutWrappers(storedName);
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
    for (const auto& [stored, wanted] : naming.spellings) {
        const std::size_t place = name.find(stored);
        if (place != std::string::npos && !name.ends_with(wanted)) name.replace(place, stored.size(), wanted);
    }
    return name;
}

std::string mentionOf(const Adapter& adapter) {
    return " with " + adapter.tensors.origin();
}

void requireTied(const Checkpoint& checkpoint, const std::string& head, const std::string& embedding) {
    if (!checkpoint.contains(embedding) || checkpoint.areEqual(head, embedding)) return;
    throw std::runtime_error(
        formatted("{}: '{}' differs from '{}', but config.json ties them. Set tie_word_embeddings to false to use both",
                  checkpoint.origin(), checkpoint.storedName(head), checkpoint.storedName(embedding)));
}

void requireUnquantized(const StackedExperts& weights, const std::string& name) {
    const StoredTensor tensor = weights.describe(name);
    const DType type = tensor.type;
    if ((type != DType::I8 && type != DType::U8 && type != DType::I32) || name.ends_with(inputOrderEnding)) return;
    throw std::runtime_error(formatted(
        "{}: tensor '{}' is {}, so the weights are already quantized, but it has no scales or config.json has no "
        "quantization_config for them",
        weights.origin(), weights.storedName(weights.sourcesOf(name).front()),
        tensor.byteFormat == ByteFormat::E4M3 ? "F8_E4M3" : toString(type)));
}

/// MLX adds one to the gains of such a model's norms, and only the order of this tensor's axes shows it.
void requireNotConvertedByMlx(const StackedExperts& weights, const std::string& name) {
    if (!name.ends_with("linear_attn.conv1d.weight")) return;
    const TensorShape shape = weights.describe(name).shape;
    if (shape.rank() != 3 || shape[1] == 1 || shape[2] != 1) return;
    throw std::runtime_error(
        formatted("{}: tensor '{}' is {}, as MLX stores it, and MLX changes the norms too; use the original weights",
                  weights.origin(), weights.storedName(name), toString(shape)));
}

/// AutoGPTQ saved a bias of zeros with each layer that has none.
bool isSpareBias(const WeightSource& weights, std::string_view name) {
    constexpr std::string_view ending = ".bias";
    if (!name.ends_with(ending)) return false;
    const std::string matrix = formatted("{}.weight", name.substr(0, name.size() - ending.size()));
    const StoredTensor bias = weights.describe(name);
    if (!weights.contains(matrix) || bias.shape != TensorShape{weights.describe(matrix).shape.rows()}) return false;
    std::vector<std::byte> bytes(bias.shape.elements() * sizeOf(bias.type));
    weights.read(name, 0, bytes);
    return std::ranges::count(bytes, std::byte{0}) == std::ssize(bytes);
}

void requireSuited(const StackedExperts& weights, const CheckpointNames& names, const LoadRules& rules,
                   const std::vector<std::string>& wanted) {
    const std::set<std::string_view> used(wanted.begin(), wanted.end());
    const bool isGptq = rules.quantization && rules.quantization->method == "gptq";
    for (const std::string& name : weights.names()) {
        if (used.contains(name)) {
            requireUnquantized(weights, name);
            requireNotConvertedByMlx(weights, name);
            continue;
        }
        const auto endsName = [&](std::string_view ending) { return name.ends_with(ending); };
        if (name.starts_with(names.blocks) && std::ranges::none_of(names.ignored, endsName) &&
            !(isGptq && isSpareBias(weights, name))) {
            throw std::runtime_error(formatted("{}: tensor '{}' has no place in the model that config.json describes",
                                               weights.origin(), weights.storedName(name)));
        }
    }
}

/// The checkpoint as the plan reads it.
std::unique_ptr<const StackedExperts> suitedTo(const Plan& plan, std::unique_ptr<const Checkpoint> checkpoint,
                                               const CheckpointNames& names, const LoadRules& rules) {
    if (names.tiedTo && rules.tieHoldsIn != checkpoint->version())
        requireTied(*checkpoint, names.head + ".weight", *names.tiedTo + ".weight");
    const std::vector<std::string> wanted = plan.storedNames();
    auto weights = std::make_unique<const StackedExperts>(std::move(checkpoint), names, wanted);
    requireSuited(*weights, names, rules, wanted);
    return weights;
}

/// sentence-transformers keeps the weights of each Dense module in a file of its own.
void addDenseModules(const SentenceConfig& sentence, const std::vector<std::string>& wanted,
                     std::deque<SafeTensors>& files, Checkpoint& checkpoint) {
    for (std::size_t index = 0; index < sentence.dense.size(); ++index) {
        const std::string prefix = densePrefix(index);
        const auto isLacking = [&](const std::string& name) {
            return name.starts_with(prefix) && !checkpoint.contains(name);
        };
        if (std::ranges::none_of(wanted, isLacking)) continue;
        const SafeTensors& file = files.emplace_back(sentence.dense[index].folder);
        for (const std::string& name : file.names()) {
            if (std::ranges::count(wanted, prefix + name) > 0) continue;
            throw std::runtime_error(formatted(
                "{}: tensor '{}' has no place in the module that its config.json describes", file.origin(), name));
        }
        for (const std::string& name : wanted) {
            if (isLacking(name)) checkpoint.add(name, file, name.substr(prefix.size()));
        }
    }
}

}  // namespace

std::string densePrefix(std::size_t index) {
    return formatted("dense_modules.{}.", index);
}

Checkpoint::Checkpoint(const WeightSource& stored, const CheckpointNames& naming, const LoadRules& rules,
                       const std::vector<std::string>& transposed)
    : expanded_(rules.quantization ? std::make_unique<formats::QuantizedWeights>(stored, *rules.quantization)
                                   : nullptr),
      stored_(expanded_ ? *expanded_ : stored),
      origin_(stored.origin()),
      inHead_(naming.head + "."),
      headLayers_(naming.headLayers),
      prefix_(prefixOf(stored_.names(), naming)) {
    for (const std::string& name : stored_.names()) {
        const auto [entry, isNew] = tensors_.emplace(graphName(name, prefix_, naming), AdaptedTensor{&stored_, name});
        if (isNew) continue;
        throw std::runtime_error(
            formatted("{}: tensors '{}' and '{}' are two names for one weight", origin_, entry->second.name, name));
    }
    for (const std::string& name : transposed) {
        if (packedFormatOf(*this, name) == Quantization::None) continue;
        throw std::runtime_error(formatted("{}: '{}' is quantized, which Keel does not support in a transposed layer",
                                           origin_, storedName(name)));
    }
    if (rules.tiedTo) {
        // Of two tied tensors, writers keep either or both.
        const std::string head = inHead_ + "weight";
        const std::string embedding = *rules.tiedTo + ".weight";
        if (contains(embedding)) tensors_.emplace(head, find(embedding));
        if (contains(head)) tensors_.emplace(embedding, find(head));
    }
    if (rules.adapter) apply(*rules.adapter, naming, rules.tiedTo, transposed);
}

void Checkpoint::apply(const Adapter& adapter, const CheckpointNames& naming, const std::optional<std::string>& tiedTo,
                       const std::vector<std::string>& transposed) {
    origin_ += mentionOf(adapter);
    merger_.emplace(adapter.tensors);
    std::vector<std::string> names;
    for (const auto& [name, update] : adapter.updates) names.push_back(name);
    for (const auto& [name, replacement] : adapter.replacements) names.push_back(name);
    const std::string prefix = prefixOf(names, naming);

    // A part that is not loaded, such as a vision tower, lies outside the prefix and may have other names in the base.
    const auto isLoaded = [&](const std::string& name) {
        return name.starts_with(prefix) || isInHead(graphName(name, prefix, naming));
    };
    std::map<std::string, const Replacement*> replaced;
    for (const auto& [name, replacement] : adapter.replacements) {
        if (isLoaded(name)) replaced[graphName(name, prefix, naming)] = &replacement;
    }
    if (tiedTo) {
        const std::string head = inHead_ + "weight";
        const std::string embedding = *tiedTo + ".weight";
        for (const auto& [name, twin] : {std::pair{head, embedding}, std::pair{embedding, head}}) {
            const auto found = replaced.find(name);
            if (found == replaced.end() || found->second->isCopy || replaced.contains(twin)) continue;
            if (contains(name) && areEqual(name, twin)) replaced[twin] = found->second;
        }
    }
    for (const auto& [name, replacement] : replaced) tensors_[name] = {&adapter.tensors, replacement->stored};

    for (const auto& [name, update] : adapter.updates) {
        if (!isLoaded(name)) continue;
        const auto found = tensors_.find(graphName(name, prefix, naming));
        if (found == tensors_.end()) {
            throw std::runtime_error(formatted("{}: it adapts '{}', which {} lacks, so it is for another model",
                                               adapter.tensors.origin(), name, stored_.origin()));
        }
        found->second.update = &update;
    }
    // As in PEFT, the layer decides this, whatever fan_in_fan_out says.
    for (const std::string& name : transposed) {
        if (contains(name)) tensors_[name].isTransposed = true;
    }
}

AdaptedTensor Checkpoint::find(std::string_view name) const {
    if (const auto found = tensors_.find(name); found != tensors_.end()) return found->second;
    // A matrix's sections are of no use once an adapter has changed it.
    const auto [matrix, suffix] = splitSuffix(name);
    if (const auto found = tensors_.find(matrix); found != tensors_.end() && found->second.update == nullptr)
        return {found->second.source, found->second.name + suffix};
    return {&stored_, formatted("{}{}", isInHead(name) ? "" : prefix_, name)};
}

bool Checkpoint::isInHead(std::string_view name) const {
    const auto holdsIt = [&](const std::string& layer) { return name.starts_with(layer + "."); };
    return name.starts_with(inHead_) || std::ranges::any_of(headLayers_, holdsIt);
}

void Checkpoint::add(const std::string& name, const WeightSource& source, const std::string& storedName) {
    tensors_.emplace(name, AdaptedTensor{&source, storedName});
}

std::string Checkpoint::version() const {
    std::error_code ignored;
    const auto written = std::filesystem::last_write_time(stored_.origin(), ignored);
    return formatted("{} at {}", origin_, written.time_since_epoch().count());
}

std::string Checkpoint::storedName(std::string_view name) const {
    return find(name).name;
}

bool Checkpoint::isReplaced(std::string_view name) const {
    return find(name).source != &stored_;
}

bool Checkpoint::areEqual(std::string_view first, std::string_view second) const {
    const auto identityOf = [this](std::string_view name) {
        const AdaptedTensor tensor = find(name);
        return std::tuple{tensor.source, tensor.name, tensor.update};
    };
    if (identityOf(first) == identityOf(second)) return true;
    const StoredTensor tensor = describe(first);
    const StoredTensor other = describe(second);
    if (tensor.type != other.type || tensor.shape != other.shape) return false;
    const std::size_t bytes = tensor.shape.elements() * sizeOf(tensor.type);
    std::vector<std::byte> piece;
    std::vector<std::byte> otherPiece;
    for (std::size_t offset = 0; offset < bytes; offset += piece.size()) {
        piece.resize(std::min(bytes - offset, std::size_t{1} << 20));
        otherPiece.resize(piece.size());
        read(first, offset, piece);
        read(second, offset, otherPiece);
        if (piece != otherPiece) return false;
    }
    return true;
}

std::vector<std::string> Checkpoint::names() const {
    const auto keys = std::views::keys(tensors_);
    return {keys.begin(), keys.end()};
}

bool Checkpoint::contains(std::string_view name) const {
    if (tensors_.contains(name)) return true;
    const auto [matrix, suffix] = splitSuffix(name);
    const auto found = tensors_.find(matrix);
    if (found == tensors_.end() || found->second.update != nullptr) return false;
    return found->second.source->contains(found->second.name + suffix);
}

StoredTensor Checkpoint::describe(std::string_view name) const {
    const AdaptedTensor tensor = find(name);
    return tensor.update != nullptr ? merger_.value().describe(tensor) : tensor.source->describe(tensor.name);
}

void Checkpoint::read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const {
    const AdaptedTensor tensor = find(name);
    if (tensor.update != nullptr) return merger_.value().read(tensor, offset, bytes);
    tensor.source->read(tensor.name, offset, bytes);
}

std::unique_ptr<const detail::RenamedWeights> openWithModules(const ModelConfig& model, const CheckpointNames& names,
                                                              const Plan& plan, const WeightSource& stored,
                                                              std::deque<SafeTensors>& moduleFiles) {
    const LoadRules& rules = LoadRules::of(model);
    auto checkpoint = std::make_unique<Checkpoint>(stored, names, rules, plan.transposedNames());
    if (const auto& encoder = model.spec().textEncoder)
        addDenseModules(encoder->sentence, plan.storedNames(), moduleFiles, *checkpoint);
    return suitedTo(plan, std::move(checkpoint), names, rules);
}

Network bindCheckpoint(IExecutionContext& context, const ModelConfig& model, const CheckpointNames& names,
                       const Plan& plan, const WeightsView& weights, const NetworkOptions& options) {
    const LoadRules& rules = LoadRules::of(model);
    if (weights.source() == nullptr) {
        require(!rules.adapter || weights.isRandom() || weights.loadedFrom().ends_with(mentionOf(*rules.adapter)),
                "an adapter is merged as weights load, so it cannot be added to those already loaded from {}",
                weights.loadedFrom());
        return {context, plan, weights, options};
    }

    std::deque<SafeTensors> moduleFiles;
    return {context, plan, *openWithModules(model, names, plan, *weights.source(), moduleFiles), options};
}

std::unique_ptr<const detail::RenamedWeights> detail::openCheckpoint(const ModelConfig& model,
                                                                     const CheckpointNames& names, const Plan& plan,
                                                                     const WeightSource& stored) {
    const LoadRules& rules = LoadRules::of(model);
    return suitedTo(plan, std::make_unique<Checkpoint>(stored, names, rules, plan.transposedNames()), names, rules);
}

}  // namespace keel
