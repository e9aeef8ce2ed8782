module;

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "Common/Format.h"
#include "Compute/PackedWeights.h"
#include "Compute/QuantizedMatrix.h"
#include "Formats/Quantized/Nibbles.h"
#include "Formats/Quantized/Scheme.h"
#include "Formats/Support/File.h"
#include "Formats/Support/SharedReads.h"

module Keel.Quantized;

import Keel.Compute;
import :StoredMatrix;

namespace keel::formats {
namespace {

using Kind = PackedSection::Kind;

/// What calibration found for activations and for the KV cache.
constexpr std::array unusedEndings{
    ".input_scale",       ".input_scale_ub",   ".input_global_scale", ".input_zero_point", ".output_scale",
    ".output_zero_point", ".activation_scale", "_activation_scale",   ".q_scale",          ".k_scale",
    ".v_scale",           ".kv_scale",         ".prob_scale",         ".q_zero_point",     ".k_zero_point",
    ".v_zero_point"};

/// The matrix that a tensor shows to be quantized.
std::optional<std::string> matrixShownBy(const std::string& tensor, const WeightSource& stored) {
    const auto without = [&](std::string_view ending) { return tensor.substr(0, tensor.size() - ending.size()); };
    if (tensor.ends_with(".qweight")) return without("qweight") + "weight";
    if (tensor.ends_with(".weight_packed")) return without("_packed");
    if (tensor.ends_with("_proj_blocks")) return without("_blocks");
    for (const std::string_view ending : {"_scale", "_scale_inv"}) {
        if (tensor.ends_with(ending) && stored.contains(without(ending))) return without(ending);
    }
    return std::nullopt;
}

template <class Element>
void copyTo(std::span<std::byte> bytes, const std::vector<Element>& elements) {
    std::memcpy(bytes.data(), elements.data(), bytes.size());
}

/// As the formats' own libraries compute it in fp32.
void expand(const StoredMatrix& matrix, std::int64_t first, std::span<std::byte> bytes) {
    const QuantizedMatrix layout = matrix.layout();
    const std::int64_t rows = std::ssize(bytes) / 4 / layout.columns;
    std::vector<std::byte> codes(rows * layout.rowBytes());
    matrix.readCodes(first, codes);
    const std::vector<float> scales = matrix.scales(first, rows);
    const std::vector<std::uint8_t> zeros = layout.isInt4() ? matrix.zeros(first, rows) : std::vector<std::uint8_t>{};
    const std::vector<std::int32_t> order = matrix.order();
    const float globalScale = matrix.globalScale();

    std::array<float, 256> values{};
    for (unsigned code = 0; code < values.size(); ++code)
        values[code] = layout.isInt4() ? static_cast<float>(code) : layout.isFp4() ? decodeFp4(code) : decodeFp8(code);
    const std::int64_t size = matrix.groupSize();
    const bool hasFourBits = layout.hasFourBits();
    for (std::int64_t row = 0, group = 0; row < rows; ++row) {
        const std::byte* const from = &codes[row * layout.rowBytes()];
        std::byte* const to = &bytes[row * layout.columns * 4];
        for (std::int64_t start = 0; start < layout.columns; start += size, ++group) {
            const float scale = scales[group] / globalScale;
            const float zero = zeros.empty() ? 0.0F : static_cast<float>(zeros[group]);
            for (std::int64_t place = start; place < std::min(start + size, layout.columns); ++place) {
                const std::int64_t column = order.empty() ? place : order[place];
                const unsigned code = hasFourBits ? nibbleAt(from, column) : std::to_integer<unsigned>(from[column]);
                const float weight = (values[code] - zero) * scale;
                std::memcpy(to + column * 4, &weight, sizeof weight);
            }
        }
    }
}

void repackCodes(const StoredMatrix& matrix, std::int64_t first, std::span<std::byte> bytes) {
    const QuantizedMatrix layout = matrix.layout();
    matrix.readCodes(first, bytes);
    if (!layout.hasFourBits()) return;
    if (const std::vector<std::int32_t> order = matrix.order(); !order.empty())
        reorderCodes(bytes, layout.rowBytes(), order);
    // Padding must weigh nothing, so within the last group its code is the zero point.
    if (const std::int64_t end = roundUp(layout.columns, layout.groupSize()); end > layout.columns) {
        const std::int64_t rows = std::ssize(bytes) / layout.rowBytes();
        const std::vector<std::uint8_t> zeros = matrix.zeros(first, rows);
        for (std::int64_t row = 0; row < rows; ++row) {
            for (std::int64_t column = layout.columns; column < end; ++column)
                setNibble(&bytes[row * layout.rowBytes()], column, zeros[(row + 1) * matrix.groups() - 1]);
        }
    }
    toKernelOrder(bytes);
}

void repackScales(const StoredMatrix& matrix, std::int64_t first, std::span<std::byte> bytes) {
    const QuantizedMatrix layout = matrix.layout();
    const std::int64_t words = layout.scalesPerRow();
    const std::int64_t rows = std::ssize(bytes) / 4 / words;
    const std::int64_t groups = matrix.groups();
    if (layout.isFp4()) {
        const std::vector<std::uint8_t> codes = matrix.scaleCodes(first, rows);
        std::ranges::fill(bytes, std::byte{0});
        for (std::int64_t row = 0; row < rows; ++row)
            std::memcpy(&bytes[row * words * 4], &codes[row * groups], groups);
        return;
    }

    std::vector<std::uint32_t> stored(rows * groups);
    copyTo(std::as_writable_bytes(std::span{stored}), matrix.scales(first, rows));
    if (layout.isInt4()) {
        // The zero point takes four bits that only a scale of fp32 has a use for.
        std::ranges::transform(stored, matrix.zeros(first, rows), stored.begin(),
                               [](std::uint32_t scale, std::uint8_t zero) { return (scale & ~15U) | zero; });
    }
    // A stored group may cover several of the layout's, or several may repeat one.
    const std::int64_t size = layout.hasGroups() ? layout.groupSize() : layout.columns;
    std::vector<std::uint32_t> repacked(rows * words);
    for (std::int64_t word = 0; word * size < layout.columns; ++word) {
        const std::int64_t group = word * size / matrix.groupSize();
        const std::int64_t end = std::min(groups, ceilDiv((word + 1) * size, matrix.groupSize()));
        for (std::int64_t row = 0; row < rows; ++row) {
            const std::uint32_t shared = repacked[row * words + word] = stored[row * groups + group];
            for (std::int64_t other = group + 1; other < end; ++other) {
                if (stored[row * groups + other] == shared) continue;
                matrix.fail(matrix.tensors.scales,
                            "has changed since keel quantize wrote it; remove the key 'keel' from quantization_config");
            }
        }
    }
    copyTo(bytes, repacked);
}

void repackFactors(const StoredMatrix& matrix, std::int64_t /*first*/, std::span<std::byte> bytes) {
    copyTo(bytes, std::vector<float>(bytes.size() / 4, 1 / matrix.globalScale()));
}

void readOrder(const StoredMatrix& matrix, std::int64_t /*first*/, std::span<std::byte> bytes) {
    copyTo(bytes, matrix.order());
}

/// One of the tensors that a matrix is offered as.
struct Offer {
    StoredTensor tensor;
    void (*readRows)(const StoredMatrix& matrix, std::int64_t first, std::span<std::byte> bytes) = nullptr;
};

/// A tensor's name, taken apart.
struct OfferName {
    explicit OfferName(std::string_view name) {
        std::tie(matrix, suffix) = splitSuffix(name);
        window = PackedWindow::takeFrom(suffix);
    }

    std::string_view matrix;
    std::string suffix;
    PackedWindow window;
};

Offer offerOf(const StoredMatrix& matrix, const std::string& suffix) {
    const TensorShape shape = matrix.shape();
    if (suffix == orderSuffix) return {{DType::I32, {shape.width()}}, readOrder};
    for (const PackedSection& section : sectionsOf(matrix.layout())) {
        if (suffix != suffixOf(matrix.layout().format, section.kind)) continue;
        return {{DType::U8, shape.withWidth(section.rowBytes)},
                section.kind == Kind::Codes    ? repackCodes
                : section.kind == Kind::Scales ? repackScales
                                               : repackFactors};
    }
    return {{DType::F32, shape}, expand};
}

MatrixEncoding required(const std::optional<MatrixEncoding>& encoding, const WeightSource& stored,
                        std::string_view matrix) {
    if (encoding) return *encoding;
    throw std::runtime_error(
        formatted("{}: {} is quantized, but quantization_config does not say how", stored.origin(), quote(matrix)));
}

}  // namespace

QuantizedWeights::QuantizedWeights(const WeightSource& stored, const QuantizationScheme& scheme) : stored_(stored) {
    const std::vector<std::string> storedNames = stored.names();
    for (const std::string& name : storedNames) {
        if (std::ranges::none_of(unusedEndings, [&](const char* ending) { return name.ends_with(ending); }))
            names_.insert(names_.end(), name);
    }
    for (const std::string& name : storedNames) {
        const std::optional<std::string> matrix = matrixShownBy(name, stored);
        if (!matrix || matrices_.contains(*matrix)) continue;
        const std::optional<MatrixEncoding> encoding =
            scheme.encodingOfQuantized(matrix->substr(0, matrix->rfind('.')));
        // Where a plain copy lies beside the codes, they are left as strays for the load to report.
        if (stored.contains(*matrix) && encoding && encoding->packing != Packing::Fp8) continue;
        matrices_.emplace(*matrix, encoding);
        if (encoding) {
            const auto [codes, scales, zeros, groups, shape, globalScale] =
                MatrixTensors::of(stored, *matrix, encoding->packing);
            for (const std::string& tensor : {codes, scales, zeros, groups, shape, globalScale}) names_.erase(tensor);
        }
        names_.insert(*matrix);
    }
}

bool QuantizedWeights::contains(std::string_view name) const {
    if (names_.contains(name)) return true;
    const auto [matrix, suffix, window] = OfferName{name};
    const auto found = matrices_.find(matrix);
    if (found == matrices_.end() || !found->second) return false;
    const MatrixEncoding& encoding = *found->second;
    if (suffix == orderSuffix) return encoding.isReordered;
    return std::ranges::any_of(sectionsOf({encoding.format}), [&, &suffix = suffix](const PackedSection& section) {
        return suffix == suffixOf(encoding.format, section.kind);
    });
}

StoredTensor QuantizedWeights::describe(std::string_view name) const {
    const auto [matrix, suffix, window] = OfferName{name};
    const auto found = matrices_.find(matrix);
    if (found == matrices_.end() || !contains(name)) return stored_.describe(name);
    return offerOf({stored_, found->first, required(found->second, stored_, matrix), transposed_, window}, suffix)
        .tensor;
}

void QuantizedWeights::read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const {
    const auto [matrix, suffix, window] = OfferName{name};
    const auto found = matrices_.find(matrix);
    if (found == matrices_.end() || !contains(name)) return stored_.read(name, offset, bytes);
    const StoredMatrix stored{stored_, found->first, required(found->second, stored_, matrix), transposed_, window};
    const Offer offer = offerOf(stored, suffix);
    const std::size_t rowBytes = offer.tensor.shape.width() * sizeOf(offer.tensor.type);
    if (const std::size_t size = offer.tensor.shape.rows() * rowBytes; offset > size || bytes.size() > size - offset)
        throw std::out_of_range(formatted("a read runs past the end of {}", quote(name)));
    readByRows(offset, bytes, rowBytes, std::bind_front(offer.readRows, std::cref(stored)));
}

}  // namespace keel::formats
