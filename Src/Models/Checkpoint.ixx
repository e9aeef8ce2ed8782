module;

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Quantized/Scheme.h"

module Keel.Models:Checkpoint;

import Keel.Formats;
import Keel.Graph;
import :Adapter;
import :Merger;
import :ModelConfig;
import :ModelFamily;
import :Support;

namespace keel {

using PoliciesByName = std::map<std::string, ParameterPolicy, std::less<>>;

/// What reading a folder found out about its weights, for the load to follow.
struct LoadRules {
    static const LoadRules& of(const ModelConfig& model) noexcept { return *model.rules_; }

    std::optional<Adapter> adapter;
    /// The embedding that config.json ties the head to, even if the two turned out to differ.
    std::optional<std::string> tiedTo;
    /// The version() of the weights in which they were found equal. They can be a quarter of a small model, so the load
    /// does not compare them again.
    std::optional<std::string> tieHoldsIn;
    std::optional<formats::QuantizationScheme> quantization;
    /// Of the matrices that are quantized, by the graph's names, if the weights were there to say.
    std::optional<PoliciesByName> storedFormats;
    std::string settings;  ///< The text of config.json, for ranks to compare.
};

/// Stored weights under a graph's names, with any quantized ones expanded and any adapter merged in.
class Checkpoint final : public detail::RenamedWeights {
public:
    /// `transposed` names the matrices that are stored as [inputs, outputs].
    Checkpoint(const WeightSource& stored, const CheckpointNames& naming, const LoadRules& rules,
               const std::vector<std::string>& transposed = {});

    /// Adds a tensor from another source, which must outlive this, unless there is one by that name.
    void add(const std::string& name, const WeightSource& source, const std::string& storedName);

    /// Its origin, and when that was written.
    std::string version() const;
    std::string storedName(std::string_view name) const override;
    /// Whether the adapter has its own version of the tensor.
    bool isReplaced(std::string_view name) const;
    bool areEqual(std::string_view first, std::string_view second) const;

    std::string origin() const override { return origin_; }
    std::vector<std::string> names() const override;
    bool contains(std::string_view name) const override;
    StoredTensor describe(std::string_view name) const override;
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override;
    bool allowsParallelReads() const noexcept override { return stored_.allowsParallelReads(); }

private:
    void apply(const Adapter& adapter, const CheckpointNames& naming, const std::optional<std::string>& tiedTo,
               const std::vector<std::string>& transposed);
    AdaptedTensor find(std::string_view name) const;
    bool isInHead(std::string_view name) const;

    std::unique_ptr<const WeightSource> expanded_;
    const WeightSource& stored_;
    std::string origin_;
    std::string inHead_;
    std::vector<std::string> headLayers_;
    std::string prefix_;
    std::map<std::string, AdaptedTensor, std::less<>> tensors_;
    std::optional<Merger> merger_;
};

/// What the names of a sentence-transformers Dense module's tensors start with in a graph.
std::string densePrefix(std::size_t index);

/// As openCheckpoint, with the weights of any sentence-transformers modules, whose files it leaves in `moduleFiles`.
std::unique_ptr<const detail::RenamedWeights> openWithModules(const ModelConfig& model, const CheckpointNames& names,
                                                              const Plan& plan, const WeightSource& stored,
                                                              std::deque<SafeTensors>& moduleFiles);

/// Binds a model's plan to a checkpoint, under any of the names that transformers has saved its tensors by. It throws
/// as openCheckpoint does.
Network bindCheckpoint(IExecutionContext& context, const ModelConfig& model, const CheckpointNames& names,
                       const Plan& plan, const WeightsView& weights, const NetworkOptions& options);

}  // namespace keel
