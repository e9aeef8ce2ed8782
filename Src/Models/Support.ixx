/// What the runners of a model share, fine-tuning included.
module;

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

export module Keel.Models:Support;

import Keel.Graph;
import :ModelConfig;
import :ModelFamily;

export namespace keel::detail {

/// Sets one of the two from "fp32", "bf16", "fp16", "fp8", "int4", "int4-g64", "int4-g32", "fp8-block", "mxfp4" or
/// "nvfp4". Any other name throws std::invalid_argument.
void readWeightsName(std::string_view format, std::optional<DType>& type, Quantization& quantization);
/// Stored, for a quantized folder of which nothing else is asked. Call it before the type is resolved.
Quantization resolveQuantization(const ModelConfig& model, std::optional<DType> type, Quantization quantization);
/// The type that the model computes in. Throws std::invalid_argument if the one asked for will not do.
DType resolveType(const ModelConfig& model, std::optional<DType> type, Quantization quantization);

/// Quantizes the linear layers in the blocks, and no others. Stored gives each matrix the form that it has on disk.
PolicyByName quantizeBlocks(const ModelConfig& model, const CheckpointNames& names, Quantization quantization);

// A family may be an application's own, so what its functions give is checked. These throw std::invalid_argument.

void requireHidden(const ModelConfig& model, const Value& hidden, std::int64_t rows);
void requireLogits(const ModelConfig& model, const Value& logits, const TensorShape& shape);
/// Otherwise nothing would be quantized, and no stray tensor noticed.
void requireBlocks(const ModelConfig& model, const CheckpointNames& names, const Plan& plan);

/// The position of each of a text's tokens. `afterId` is TextEncoderSpec::positionsAfterId.
void countPositions(std::span<const std::int32_t> ids, std::optional<std::int32_t> afterId,
                    std::span<std::int32_t> positions);

/// Stored weights under a graph's names.
class RenamedWeights : public WeightSource {
public:
    /// For a tensor that is missing, the name that it would have.
    virtual std::string storedName(std::string_view name) const = 0;
};

/// What a plan of one part of a model loads. The stored weights and the model must outlive it. Throws
/// std::runtime_error if a block holds a tensor that the plan would leave unused, or if tied embeddings differ.
std::unique_ptr<const RenamedWeights> openCheckpoint(const ModelConfig& model, const CheckpointNames& names,
                                                     const Plan& plan, const WeightSource& stored);

}  // namespace keel::detail

namespace keel {

/// Throws std::runtime_error about the model's results, which `what` names.
[[noreturn]] void failNotFinite(std::string_view what);
void requireFinite(std::string_view what, std::span<const float> results);

}  // namespace keel
