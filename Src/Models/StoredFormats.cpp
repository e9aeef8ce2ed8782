module;

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Names.h"
#include "Common/Require.h"
#include "Compute/PackedWeights.h"
#include "Formats/Quantized/Scheme.h"

module Keel.Models;

import Keel.Graph;
import :Adapter;
import :Checkpoint;
import :StackedExperts;
import :StoredFormats;

namespace keel {
namespace {

using formats::LayerKind;

/// What the configuration says of a weight, under any name that its layer may be stored by.
ParameterPolicy statedPolicy(const LoadRules& rules, const CheckpointNames& names, std::string_view name) {
    const std::vector<std::string> pieces = piecesOf(name, 0);
    if (pieces.empty() && !name.ends_with(".weight")) return {};
    std::vector layers{std::string{layerOf(name)}};
    if (!pieces.empty()) layers.emplace_back(layerOf(pieces.front()));
    std::vector<std::string> spelled = layers;
    for (const std::string& prefix : names.prefixes) {
        for (const std::string& layer : layers) spelled.push_back(prefix + layer);
    }
    const auto isAdapted = [&](const std::string& layer) {
        return rules.adapter->updates.contains(layer + ".weight") ||
               rules.adapter->replacements.contains(layer + ".weight");
    };
    if (rules.adapter && std::ranges::any_of(spelled, isAdapted)) return {};

    const LayerKind kind = !pieces.empty()                  ? LayerKind::Experts
                           : name.starts_with(names.blocks) ? LayerKind::InBlock
                           : layers.front() == names.head   ? LayerKind::Head
                                                            : LayerKind::Other;
    const std::optional<formats::MatrixEncoding> encoding = rules.quantization.value().encodingOf(spelled, kind);
    if (!encoding) return {};
    return {.quantization = encoding->format, .reordersInputs = encoding->isReordered};
}

class StoredPolicy {
public:
    StoredPolicy(ModelConfig model, CheckpointNames names) : model_(std::move(model)), names_(std::move(names)) {}

    ParameterPolicy operator()(std::string_view name) {
        // A table of embeddings is read by rows, which no stored format allows.
        if (layerOf(name) == names_.tiedTo) return {};
        ParameterPolicy policy = lookUp(name);
        require(!policy.reordersInputs || piecesOf(name, 0).empty(),
                "the experts in '{}' have an activation order, which only dense layers can keep; choose other weights, "
                "such as bf16 or int4",
                name);
        return policy;
    }

private:
    ParameterPolicy lookUp(std::string_view name) {
        const LoadRules& rules = LoadRules::of(model_);
        if (!rules.quantization) return {};
        if (rules.storedFormats) {
            const auto found = rules.storedFormats->find(name);
            return found == rules.storedFormats->end() ? ParameterPolicy{} : found->second;
        }
        // Every graph of a plan asks again, and a configuration may have thousands of patterns.
        const std::scoped_lock lock{mutex_};
        auto known = stated_.find(name);
        if (known == stated_.end()) known = stated_.emplace(name, statedPolicy(rules, names_, name)).first;
        return known->second;
    }

    ModelConfig model_;
    CheckpointNames names_;
    std::mutex mutex_;
    PoliciesByName stated_;
};

}  // namespace

PoliciesByName formatsIn(const Checkpoint& checkpoint) {
    PoliciesByName formats;
    for (const std::string& name : checkpoint.names()) {
        const ParameterPolicy policy{.quantization = packedFormatOf(checkpoint, name),
                                     .reordersInputs = checkpoint.contains(name + orderSuffix)};
        if (policy.quantization != Quantization::None) formats.emplace(name, policy);
        // A stack has one format, so experts that differ are expanded.
        if (const std::optional<std::string> stack = stackOf(name)) {
            ParameterPolicy& shared = formats.try_emplace(*stack, policy).first->second;
            if (shared != policy) shared = {};
        }
    }
    return formats;
}

PolicyByName storedPolicy(const ModelConfig& model, const CheckpointNames& names) {
    return [policy = std::make_shared<StoredPolicy>(model, names)](std::string_view name) { return (*policy)(name); };
}

}  // namespace keel
