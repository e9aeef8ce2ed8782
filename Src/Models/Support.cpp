module;

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <format>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "Models/Require.h"

module Keel.Models;

import :Support;

namespace keel {

void readWeightsName(std::string_view format, std::optional<DType>& type, Quantization& quantization) {
    for (const DType floating : {DType::F32, DType::BF16, DType::F16}) {
        if (format != toString(floating)) continue;
        type = floating;
        quantization = Quantization::None;
        return;
    }
    require(format == "fp8" || format == "int4", "unknown weights '{}': expected fp32, bf16, fp16, fp8 or int4",
            format);
    quantization = format == "fp8" ? Quantization::Fp8 : Quantization::Int4;
}

DType resolveType(const ModelConfig& model, std::optional<DType> type, Quantization quantization) {
    const bool quantizes = quantization != Quantization::None;
    const DType resolved = type.value_or(quantizes && model.type == DType::F32 ? DType::BF16 : model.type);
    require(isFloating(resolved), "expected weights of fp32, bf16 or fp16, found {}", toString(resolved));
    require(!quantizes || resolved != DType::F32, "quantized weights compute in bf16 or fp16, not in {}",
            toString(resolved));
    return resolved;
}

void refuseNotFinite(std::string_view what) {
    throw std::runtime_error(
        std::format("the model's {} are not finite: its weights are damaged, or it overflows fp16", what));
}

void requireFinite(std::string_view what, std::span<const float> results) {
    // Counting has no early exit, and so is vectorised.
    if (std::ranges::count_if(results, [](float result) { return !std::isfinite(result); }) > 0) refuseNotFinite(what);
}

Rung Ladder::holding(std::int64_t rows) const {
    return *std::min(std::ranges::lower_bound(rungs_, rows, {}, &Rung::rows), rungs_.end() - 1);
}

Rung Ladder::nextPass(std::int64_t rows, const DeviceSpec& target) const {
    const std::int64_t cheapPadding = target.type == DeviceType::Cpu ? 16 : 256;
    const Rung rung = holding(rows);
    const std::size_t step = rung.graph - rungs_.front().graph;
    return rung.rows - rows > cheapPadding && step > 0 ? rungs_[step - 1] : rung;
}

}  // namespace keel
