module;

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "Compute/Require.h"
#include "Formats/Config/Limits.h"
#include "Substitutes/Formatted.h"

module Keel.Models;

import :Support;

namespace keel {

void checkCounts(const ModelConfig& model) {
    using namespace formats;
    const auto check = [](std::string_view member, std::int64_t count, std::int64_t most) {
        require(count >= 1 && count <= most, "the model's {} is {}; expected 1 to {}", member, count, most);
    };
    check("width", model.width, maxWidth);
    check("hiddenWidth", model.hiddenWidth, maxWidth);
    check("contextLimit", model.contextLimit, maxContext);
    check("layers", model.layers, maxCount);
    check("heads", model.heads, maxCount);
    check("headSize", model.headSize, maxCount);
    if (model.family != ModelFamily::Vit) check("vocabulary", model.vocabulary, maxVocabulary);
    if (model.family == ModelFamily::Bert) check("segments", model.segments, maxCount);
    if (model.isDecoder()) check("kvHeads", model.kvHeads, maxCount);
    if (model.window) {
        check("window.tokens", model.window->tokens, maxContext);
        require(std::ssize(model.window->layers) == model.layers, "the model has {} window.layers for {} layers",
                model.window->layers.size(), model.layers);
    }
    if (model.family != ModelFamily::Vit) return;

    const auto [channels, height, width, patchHeight, patchWidth] = model.image;
    check("image.channels", channels, maxCount);
    check("image.height", height, maxImageSide);
    check("image.width", width, maxImageSide);
    check("image.patchHeight", patchHeight, height);
    check("image.patchWidth", patchWidth, width);
    const std::int64_t tokens = 1 + std::int64_t{height / patchHeight} * (width / patchWidth);
    require(model.contextLimit == tokens, "the model's contextLimit is {}; expected {}, one more than its patches",
            model.contextLimit, tokens);
}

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
        formatted("the model's {} are not finite: its weights are damaged, or it overflows fp16", what));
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
