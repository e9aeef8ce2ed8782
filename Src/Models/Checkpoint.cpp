module;

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Substitutes/Formatted.h"

module Keel.Models;

import :Support;

namespace keel {
namespace {

/// How the names in a family's checkpoints differ from those in its graphs.
struct Naming {
    /// Put ahead of the names by the classes that have a head. A checkpoint's is the first that any of its names has.
    std::vector<std::string_view> prefixes;
    std::string_view blocks;
    std::string_view embedding;
    /// Parts of a stored name, each with what the graph has in its place. They apply in turn.
    std::vector<std::pair<std::string_view, std::string_view>> spellings;
};

Naming namingOf(ModelFamily family) {
    switch (family) {
        case ModelFamily::Gpt2: return {{"transformer."}, "h.", "wte.weight"};
        case ModelFamily::Bert:
            return {{"bert."},
                    "encoder.",
                    {},
                    {{"LayerNorm.gamma", "LayerNorm.weight"}, {"LayerNorm.beta", "LayerNorm.bias"}}};
        case ModelFamily::Vit:
            return {{"vit."},
                    "encoder.",
                    {},
                    {{"cls_token", "cls_token.weight"},
                     {"position_embeddings", "position_embeddings.weight"},
                     {"layers.", "encoder.layer."},
                     {"q_proj", "attention.query"},
                     {"k_proj", "attention.key"},
                     {"v_proj", "attention.value"},
                     {"o_proj", "output.dense"},
                     {"mlp.fc1", "intermediate.dense"},
                     {"mlp.fc2", "output.dense"}}};
        default:
            return {{"language_model.model.", "model.language_model.", "language_model.", "model."},
                    "layers.",
                    "embed_tokens.weight",
                    {{"language_model.lm_head", "lm_head"}}};
    }
}

constexpr std::string_view head = "lm_head.weight";

/// Masks and tables that older releases of transformers saved beside the weights.
constexpr std::array savedBuffers{".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"};

/// ViT's tables have a leading axis of one, and its patches go through a convolution. To the graph all are matrices.
TensorShape asMatrix(const TensorShape& shape) {
    if (shape.rank() == 3 && shape[0] == 1) return {shape[1], shape[2]};
    return shape.rank() == 4 ? TensorShape{shape[0], shape[1] * shape[2] * shape[3]} : shape;
}

/// A checkpoint under the graph's names.
class RenamedSource final : public WeightSource {
public:
    RenamedSource(const WeightSource& source, const Naming& naming) : source_(source) {
        const std::vector<std::string> names = source.names();
        const auto isUsed = [&](std::string_view prefix) {
            return std::ranges::any_of(names, [&](const std::string& name) { return name.starts_with(prefix); });
        };
        if (const auto used = std::ranges::find_if(naming.prefixes, isUsed); used != naming.prefixes.end())
            prefix_ = *used;
        for (const std::string& stored : names) {
            const auto [entry, isNew] = storedNames_.emplace(graphName(stored, naming), stored);
            if (isNew) continue;
            throw std::runtime_error(
                formatted("{}: tensors '{}' and '{}' are two names for one weight", origin(), entry->second, stored));
        }
    }

    /// Of two tied tensors, some writers keep only the head.
    void readHeadAs(std::string_view embedding) { storedNames_.emplace(embedding, storedName(head)); }

    /// For a tensor that is missing, the name that it would have.
    std::string storedName(std::string_view name) const {
        if (const auto found = storedNames_.find(name); found != storedNames_.end()) return found->second;
        const bool isInHead = name == head || name.starts_with("classifier.");
        return formatted("{}{}", isInHead ? "" : prefix_, name);
    }

    std::string origin() const override { return source_.origin(); }
    std::vector<std::string> names() const override {
        std::vector<std::string> names;
        names.reserve(storedNames_.size());
        for (const auto& entry : storedNames_) names.push_back(entry.first);
        return names;
    }
    bool contains(std::string_view name) const override { return storedNames_.contains(name); }
    StoredTensor describe(std::string_view name) const override {
        const StoredTensor stored = source_.describe(storedName(name));
        return {stored.type, asMatrix(stored.shape)};
    }
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        source_.read(storedName(name), offset, bytes);
    }
    bool allowsParallelReads() const noexcept override { return source_.allowsParallelReads(); }

private:
    std::string graphName(std::string name, const Naming& naming) const {
        if (name.starts_with(prefix_)) name.erase(0, prefix_.size());
        for (const auto& [stored, wanted] : naming.spellings) {
            const std::size_t place = name.find(stored);
            if (place != std::string::npos && !name.ends_with(wanted)) name.replace(place, stored.size(), wanted);
        }
        return name;
    }

    const WeightSource& source_;
    std::string_view prefix_;
    std::map<std::string, std::string, std::less<>> storedNames_;
};

bool areEqual(const WeightSource& source, std::string_view first, std::string_view second) {
    const StoredTensor tensor = source.describe(first);
    const StoredTensor other = source.describe(second);
    if (tensor.type != other.type || tensor.shape != other.shape) return false;
    const std::size_t bytes = tensor.shape.elements() * sizeOf(tensor.type);
    std::vector<std::byte> piece;
    std::vector<std::byte> otherPiece;
    for (std::size_t offset = 0; offset < bytes && piece == otherPiece; offset += piece.size()) {
        piece.resize(std::min(bytes - offset, std::size_t{1} << 20));
        otherPiece.resize(piece.size());
        source.read(first, offset, piece);
        source.read(second, offset, otherPiece);
    }
    return piece == otherPiece;
}

void requireUnquantized(const RenamedSource& source, std::string_view name) {
    const DType type = source.describe(name).type;
    if (type != DType::I8 && type != DType::U8 && type != DType::I32) return;
    throw std::runtime_error(
        formatted("{}: tensor '{}' is {}, so the weights are already quantized; use the model's original ones",
                  source.origin(), source.storedName(name), toString(type)));
}

}  // namespace

Network bindCheckpoint(IExecutionContext& context, const ModelConfig& model, const Plan& plan, const Weights& weights,
                       const NetworkOptions& options) {
    if (weights.source() == nullptr) return {context, plan, weights, options};

    const Naming naming = namingOf(model.family);
    RenamedSource source{*weights.source(), naming};
    if (model.isDecoder() && model.tiedEmbeddings && source.contains(head)) {
        if (!source.contains(naming.embedding)) {
            source.readHeadAs(naming.embedding);
        } else if (!areEqual(source, head, naming.embedding)) {
            throw std::runtime_error(formatted(
                "{}: '{}' differs from '{}', but config.json ties them. Set tie_word_embeddings to false to use both",
                source.origin(), source.storedName(head), source.storedName(naming.embedding)));
        }
    }
    const std::vector<std::string> storedNames = plan.storedNames();
    const std::set<std::string_view> used(storedNames.begin(), storedNames.end());
    for (const std::string& name : source.names()) {
        if (used.contains(name)) {
            requireUnquantized(source, name);
            continue;
        }
        const auto endsName = [&](std::string_view ending) { return name.ends_with(ending); };
        if (name.starts_with(naming.blocks) && std::ranges::none_of(savedBuffers, endsName)) {
            throw std::runtime_error(formatted("{}: tensor '{}' has no place in the model that config.json describes",
                                               source.origin(), source.storedName(name)));
        }
    }
    return {context, plan, source, options};
}

}  // namespace keel
