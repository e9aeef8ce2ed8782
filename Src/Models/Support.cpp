module;

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Formats/Quantized/Scheme.h"

module Keel.Models;

import :Checkpoint;
import :StoredFormats;

namespace keel::detail {

void readWeightsName(std::string_view format, std::optional<DType>& type, Quantization& quantization) {
    for (const DType floating : {DType::F32, DType::BF16, DType::F16}) {
        if (format != toString(floating)) continue;
        type = floating;
        quantization = Quantization::None;
        return;
    }
    using enum Quantization;
    for (const Quantization quantized : {Fp8, Int4, Int4Group64, Int4Group32, Fp8Block, Mxfp4, Nvfp4}) {
        if (format != toString(quantized)) continue;
        quantization = quantized;
        return;
    }
    refuse("unknown weights '{}': expected fp32, bf16, fp16, fp8, int4, int4-g64, int4-g32, fp8-block, mxfp4 or nvfp4",
           format);
}

Quantization resolveQuantization(const ModelConfig& model, std::optional<DType> type, Quantization quantization) {
    if (quantization != Quantization::Stored && (type || quantization != Quantization::None)) return quantization;
    const LoadRules& rules = LoadRules::of(model);
    if (!rules.quantization) return Quantization::None;
    // What keel quantize left alone, such as the head, is quantized as it loads, just as the original's would be.
    return rules.adapter ? Quantization::Stored : rules.quantization->writtenAs.value_or(Quantization::Stored);
}

DType resolveType(const ModelConfig& model, std::optional<DType> type, Quantization quantization) {
    const bool quantizes = quantization != Quantization::None;
    const DType resolved = type.value_or(quantizes && model.type == DType::F32 ? DType::BF16 : model.type);
    require(isFloating(resolved), "expected weights of fp32, bf16 or fp16, found {}", toString(resolved));
    require(!quantizes || resolved != DType::F32, "quantized weights and caches compute in bf16 or fp16, not in {}",
            toString(resolved));
    return resolved;
}

PolicyByName quantizeBlocks(const ModelConfig& model, const CheckpointNames& names, Quantization quantization) {
    if (quantization == Quantization::Stored) return storedPolicy(model, names);
    return [blocks = names.blocks, quantization](std::string_view name) {
        return ParameterPolicy{name.starts_with(blocks) ? quantization : Quantization::None};
    };
}

void requireHidden(const ModelConfig& model, const Value& hidden, std::int64_t rows) {
    require(hidden.shape().rank() == 2 && hidden.shape()[0] == rows,
            "expected the {} family to give a hidden row for each of {} tokens, found {}", model.modelType, rows,
            toString(hidden.shape()));
}

void requireLogits(const ModelConfig& model, const Value& logits, const TensorShape& shape) {
    require(logits.type() == DType::F32 && logits.shape() == shape,
            "expected the {} family to give logits of fp32 {}, as fp32Output does; found {} {}", model.modelType,
            toString(shape), toString(logits.type()), toString(logits.shape()));
}

void requireBlocks(const ModelConfig& model, const CheckpointNames& names, const Plan& plan) {
    const std::string& blocks = names.blocks;
    require(std::ranges::any_of(plan.storedNames(), [&](const std::string& name) { return name.starts_with(blocks); }),
            "the {} family's names.blocks is '{}', and none of its weights starts with that", model.modelType, blocks);
}

void countPositions(std::span<const std::int32_t> ids, std::optional<std::int32_t> afterId,
                    std::span<std::int32_t> positions) {
    std::int32_t next = afterId ? *afterId + 1 : 0;
    std::ranges::transform(ids, positions.begin(), [&](std::int32_t id) { return id == afterId ? id : next++; });
}

}  // namespace keel::detail

namespace keel {

void failNotFinite(std::string_view what) {
    throw std::runtime_error(
        formatted("the model's {} are not finite: its weights are damaged, or it overflows fp16", what));
}

void requireFinite(std::string_view what, std::span<const float> results) {
    // Counting has no early exit, and so is vectorised.
    if (std::ranges::count_if(results, [](float result) { return !std::isfinite(result); }) > 0) failNotFinite(what);
}

}  // namespace keel
