module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Support/SharedReads.h"

module Keel.Models:StackedExperts;

import Keel.Compute;
import :ModelFamily;
import :Support;

namespace keel {

/// For one expert's tensor, such as "mlp.experts.3.up_proj.weight", the stack that it is part of.
std::optional<std::string> stackOf(std::string_view name);

/// The tensors of one expert that make up its share of a stack, in order. For any other name there are none.
std::vector<std::string> piecesOf(std::string_view stack, std::int64_t expert);

/// Weights with their experts as the stacks that mixtureOfExperts reads, however those are stored.
class StackedExperts final : public detail::RenamedWeights {
public:
    /// It makes only the stacks that are `wanted`. Throws std::runtime_error if one lacks an expert, or if they differ.
    StackedExperts(std::unique_ptr<const RenamedWeights> stored, const CheckpointNames& naming,
                   const std::vector<std::string>& wanted);

    /// The names in the graph's spelling of the stored tensors that make this one.
    std::vector<std::string> sourcesOf(const std::string& name) const;
    std::string storedName(std::string_view name) const override { return stored_->storedName(name); }

    std::string origin() const override { return stored_->origin(); }
    std::vector<std::string> names() const override;
    bool contains(std::string_view name) const override;
    StoredTensor describe(std::string_view name) const override;
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override;
    bool allowsParallelReads() const noexcept override { return stored_->allowsParallelReads(); }

private:
    struct Stack {
        std::int64_t experts = 0;
        std::vector<std::string> pieces;  ///< None if it is stored whole, in gpt-oss's way.
        bool isTransposed = false;
        bool alternates = false;  ///< Whether the rows of the gate and of up take turns.
    };

    void addPieces(const std::string& name, std::int64_t experts);
    void addInterleaved(const std::string& name);
    void readInterleaved(const Stack& stack, const std::string& name, std::size_t offset,
                         std::span<std::byte> bytes) const;

    std::unique_ptr<const RenamedWeights> stored_;
    std::map<std::string, Stack, std::less<>> stacks_;
    mutable formats::SharedReads experts_;
};

}  // namespace keel
