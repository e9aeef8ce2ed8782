#include "Formats/Quantized/CompressedTensors.h"

#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "Common/Format.h"
#include "Formats/Quantized/Nibbles.h"
#include "Formats/Quantized/Scheme.h"
#include "Formats/Support/File.h"
#include "Formats/Support/Text.h"

namespace keel::formats {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::int64_t weightsAtOnce = 1 << 22;

/// The order of a matrix's entries.
enum Entry : std::uint8_t { Codes, Scales, Zeros, Shape };

TensorEntry entryOf(std::string name, DType type, const TensorShape& shape, std::string_view typeName = {}) {
    return {.name = std::move(name),
            .typeName = typeName,
            .type = type,
            .extents = {shape.extents().begin(), shape.extents().end()},
            .bytes = shape.elements() * sizeOf(type)};
}

std::uint16_t narrowed(float scale, DType type) {
    return type == DType::F16 ? hwy::BitCastScalar<std::uint16_t>(hwy::F16FromF32(scale))
                              : hwy::BitCastScalar<std::uint16_t>(hwy::BF16FromF32(scale));
}

/// The rows start at a multiple of eight. Their codes are spoilt.
void appendRows(const QuantizedMatrix& layout, std::span<std::byte> quantized, DType scaleType,
                const CompressedForm& form, const TensorGroup::Append& append) {
    const std::int64_t groups = layout.isInt4() ? layout.columns / form.groupSize : 1;
    std::vector<std::uint16_t> scales(layout.rows * groups);
    std::vector<std::uint32_t> zeros(ceilDiv(layout.rows, 8) * groups);
    for (std::int64_t row = 0; row < layout.rows; ++row) {
        for (std::int64_t group = 0; group < groups; ++group) {
            const std::int64_t own = row * layout.scalesPerRow() + group * form.groupSize / layout.groupSize();
            const Int4Group shared = layout.scales<Int4Group>(quantized.data())[own];
            scales[row * groups + group] = narrowed(shared.scale(), scaleType);
            zeros[row / 8 * groups + group] |= static_cast<std::uint32_t>(shared.zero()) << row % 8 * 4;
        }
    }
    append(Scales, std::as_bytes(std::span{scales}));
    if (layout.isInt4()) {
        append(Zeros, std::as_bytes(std::span{zeros}));
        toPlainOrder(quantized.first(layout.scalesOffset()));
    }
    const std::int64_t rowBytes = layout.columns / (layout.isInt4() ? 2 : 1);
    for (std::int64_t row = 1; row < layout.rows; ++row)
        std::memmove(&quantized[row * rowBytes], &quantized[row * layout.rowBytes()], rowBytes);
    append(Codes, quantized.first(layout.rows * rowBytes));
}

}  // namespace

TensorGroup compressedTensorsOf(const std::string& name, std::int64_t rows, std::int64_t columns, DType scaleType,
                                const CompressedForm& form, QuantizeRows quantize) {
    const bool isFp8 = form.format == Quantization::Fp8;
    const std::int64_t groups = isFp8 ? 1 : columns / form.groupSize;
    TensorGroup tensors{{isFp8 ? entryOf(name, DType::U8, {rows, columns}, e4m3TypeName)
                               : entryOf(name + "_packed", DType::I32, {rows, columns / 8}),
                         entryOf(name + "_scale", scaleType, {rows, groups})}};
    if (!isFp8) {
        tensors.entries.push_back(entryOf(name + "_zero_point", DType::I32, {ceilDiv(rows, 8), groups}));
        tensors.entries.push_back(entryOf(name + "_shape", DType::I64, {2}));
    }
    tensors.make = [=, quantize = std::move(quantize)](const TensorGroup::Append& append) {
        const std::int64_t band = roundUp(ceilDiv(weightsAtOnce, columns), 8);
        std::vector<std::byte> quantized;
        for (std::int64_t first = 0; first < rows; first += band) {
            const QuantizedMatrix layout{form.format, std::min(band, rows - first), columns};
            quantized.resize(layout.bytes());
            quantize(first, layout, quantized);
            appendRows(layout, quantized, scaleType, form, append);
        }
        const std::array shape{rows, columns};
        if (!isFp8) append(Shape, std::as_bytes(std::span{shape}));
    };
    return tensors;
}

std::string withQuantizationConfig(const std::filesystem::path& config, const CompressedForm& form,
                                   const std::vector<std::string>& ignored) try {
    const bool isFp8 = form.format == Quantization::Fp8;
    const char* const packing = isFp8 ? "float-quantized" : "pack-quantized";
    Json group{{"targets", {"Linear"}}, {"format", packing}};
    if (isFp8) {
        // Dynamic scales for activations need no calibration, and let a reader multiply in FP8.
        const Json fp8{{"num_bits", 8}, {"type", "float"}, {"symmetric", true}};
        (group["weights"] = fp8).update({{"strategy", "channel"}, {"dynamic", false}});
        (group["input_activations"] = fp8).update({{"strategy", "token"}, {"dynamic", true}});
    } else {
        group["weights"] = {{"num_bits", 4},       {"type", "int"},    {"symmetric", false},
                            {"strategy", "group"}, {"dynamic", false}, {"group_size", form.groupSize}};
    }
    Json whole = Json::parse(readText(config, maxDescriptionBytes));
    whole["quantization_config"] = {
        {"quant_method", "compressed-tensors"},
        {"format", packing},
        {"quantization_status", "compressed"},
        {"config_groups", {{"group_0", group}}},
        {"ignore", ignored},
        {"keel", {{"version", QuantizationScheme::recordVersion}, {"weights", toString(form.format)}}}};
    return whole.dump(2) + "\n";
} catch (const Json::exception& error) {
    fail(config, formatted("cannot be rewritten: {}", error.what()));
}

}  // namespace keel::formats
