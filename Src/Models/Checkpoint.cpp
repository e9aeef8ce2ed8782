module;

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"

module Keel.Models;

import :Checkpoint;

namespace keel {
namespace {

/// A checkpoint under the graph's names.
class RenamedSource final : public WeightSource {
public:
    RenamedSource(const WeightSource& source, const CheckpointNames& naming)
        : source_(source), inHead_(naming.head + ".") {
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

    void addAlias(std::string_view alias, std::string_view name) { storedNames_.emplace(alias, storedName(name)); }

    /// For a tensor that is missing, the name that it would have.
    std::string storedName(std::string_view name) const {
        if (const auto found = storedNames_.find(name); found != storedNames_.end()) return found->second;
        return formatted("{}{}", name.starts_with(inHead_) ? "" : prefix_, name);
    }

    std::string origin() const override { return source_.origin(); }
    std::vector<std::string> names() const override {
        std::vector<std::string> names;
        names.reserve(storedNames_.size());
        for (const auto& entry : storedNames_) names.push_back(entry.first);
        return names;
    }
    bool contains(std::string_view name) const override { return storedNames_.contains(name); }
    StoredTensor describe(std::string_view name) const override { return source_.describe(storedName(name)); }
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        source_.read(storedName(name), offset, bytes);
    }
    bool allowsParallelReads() const noexcept override { return source_.allowsParallelReads(); }

private:
    std::string graphName(std::string name, const CheckpointNames& naming) const {
        if (name.starts_with(prefix_)) name.erase(0, prefix_.size());
        for (const auto& [stored, wanted] : naming.spellings) {
            const std::size_t place = name.find(stored);
            if (place != std::string::npos && !name.ends_with(wanted)) name.replace(place, stored.size(), wanted);
        }
        return name;
    }

    const WeightSource& source_;
    std::string inHead_;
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

/// Of two tied tensors, some writers keep only the head, and some keep both.
void resolveTie(RenamedSource& source, const std::string& head, const std::string& embedding) {
    if (!source.contains(head)) return;
    if (!source.contains(embedding)) return source.addAlias(embedding, head);
    if (areEqual(source, head, embedding)) return;
    throw std::runtime_error(
        formatted("{}: '{}' differs from '{}', but config.json ties them. Set tie_word_embeddings to false to use both",
                  source.origin(), source.storedName(head), source.storedName(embedding)));
}

void requireUnquantized(const RenamedSource& source, std::string_view name) {
    const DType type = source.describe(name).type;
    if (type != DType::I8 && type != DType::U8 && type != DType::I32) return;
    throw std::runtime_error(
        formatted("{}: tensor '{}' is {}, so the weights are already quantized; use the model's original ones",
                  source.origin(), source.storedName(name), toString(type)));
}

}  // namespace

Network bindCheckpoint(IExecutionContext& context, const CheckpointNames& names, const Plan& plan,
                       const WeightsView& weights, const NetworkOptions& options) {
    if (weights.source() == nullptr) return {context, plan, weights, options};

    RenamedSource source{*weights.source(), names};
    if (names.tiedTo) resolveTie(source, names.head + ".weight", *names.tiedTo + ".weight");
    const std::vector<std::string> storedNames = plan.storedNames();
    const std::set<std::string_view> used(storedNames.begin(), storedNames.end());
    for (const std::string& name : source.names()) {
        if (used.contains(name)) {
            requireUnquantized(source, name);
            continue;
        }
        const auto endsName = [&](std::string_view ending) { return name.ends_with(ending); };
        if (name.starts_with(names.blocks) && std::ranges::none_of(names.ignored, endsName)) {
            throw std::runtime_error(formatted("{}: tensor '{}' has no place in the model that config.json describes",
                                               source.origin(), source.storedName(name)));
        }
    }
    return {context, plan, source, options};
}

}  // namespace keel
