module;

#include <algorithm>
#include <array>
#include <format>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

module Keel.Models;

import :Engine;

namespace keel {
namespace {

struct Naming {
    std::string_view prefix;  ///< Present when the model was saved with its head.
    std::string_view blocks;
    std::string_view embedding;
};

Naming namingOf(ModelFamily family) {
    return family == ModelFamily::Gpt2 ? Naming{"transformer.", "h.", "wte.weight"}
                                       : Naming{"model.", "layers.", "embed_tokens.weight"};
}

constexpr std::string_view head = "lm_head.weight";

/// Masks and tables that older releases of transformers saved beside the weights.
constexpr std::array savedBuffers{".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"};

class PrefixedSource final : public WeightSource {
public:
    PrefixedSource(const WeightSource& source, std::string_view prefix) : source_(source) {
        const auto hasPrefix = [&](const std::string& name) { return name.starts_with(prefix); };
        if (std::ranges::any_of(source.names(), hasPrefix)) prefix_ = prefix;
    }

    /// Of two tied tensors, some writers keep only the head.
    void readHeadAs(std::string_view embedding) { embedding_ = embedding; }

    std::string storedName(std::string_view name) const {
        return name == head || name == embedding_ ? std::string{head} : prefix_ + std::string{name};
    }

    std::string origin() const override { return source_.origin(); }
    std::vector<std::string> names() const override {
        std::vector<std::string> names = source_.names();
        for (std::string& name : names) name.erase(0, name.starts_with(prefix_) ? prefix_.size() : 0);
        return names;
    }
    bool contains(std::string_view name) const override { return source_.contains(storedName(name)); }
    StoredTensor describe(std::string_view name) const override { return source_.describe(storedName(name)); }
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        source_.read(storedName(name), offset, bytes);
    }

private:
    const WeightSource& source_;
    std::string prefix_;
    std::string_view embedding_;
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

}  // namespace

Network bindCheckpoint(IExecutionContext& context, const ModelConfig& model, const Plan& plan, const Weights& weights,
                       const NetworkOptions& options) {
    if (weights.source() == nullptr) return {context, plan, weights, options};

    const Naming naming = namingOf(model.family);
    PrefixedSource source{*weights.source(), naming.prefix};
    if (model.tiedEmbeddings && source.contains(head)) {
        if (!source.contains(naming.embedding)) {
            source.readHeadAs(naming.embedding);
        } else if (!areEqual(source, head, naming.embedding)) {
            throw std::runtime_error(std::format(
                "{}: '{}' differs from '{}', but config.json ties them. Set tie_word_embeddings to false to use both",
                source.origin(), head, source.storedName(naming.embedding)));
        }
    }
    const std::vector<std::string> storedNames = plan.storedNames();
    const std::set<std::string_view> used(storedNames.begin(), storedNames.end());
    for (const std::string& name : source.names()) {
        const auto endsName = [&](std::string_view ending) { return name.ends_with(ending); };
        if (name.starts_with(naming.blocks) && !used.contains(name) && std::ranges::none_of(savedBuffers, endsName)) {
            throw std::runtime_error(std::format("{}: tensor '{}' has no place in the model that config.json describes",
                                                 source.origin(), source.storedName(name)));
        }
    }
    return {context, plan, source, options};
}

}  // namespace keel
