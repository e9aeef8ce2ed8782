#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "Compute/Arithmetic.h"
#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"

namespace keel {

template <class To, class From>
KEEL_HOST_DEVICE To bitsAs(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

/// E4M3: a sign, four bits of exponent and three of fraction. Keel never writes its NaN.
KEEL_HOST_DEVICE inline float decodeFp8(std::uint8_t code) {
    const int magnitude = code & 0x7f;
    const float value =
        magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F : bitsAs<float>((magnitude + (120 << 3)) << 20);
    return code < 0x80 ? value : -value;
}

/// A 4-bit group's weights are (code - zero) * scale. The zero point takes the last four bits of the fp32 scale.
struct Int4Group {
    /// Codes lie in blocks of this many columns, which hold one, two or four groups.
    static constexpr int size = 128;
    static constexpr int words = size / 8;

    std::uint32_t bits;

    KEEL_HOST_DEVICE int zero() const { return static_cast<int>(bits & 15); }
    KEEL_HOST_DEVICE float scale() const { return bitsAs<float>(bits & ~15U); }

    // The order of the codes suits tensor cores: 16 adjacent bytes hold the four pairs that one lane needs from each
    // run of 32, and one shift and one mask make such a pair of 16-bit neighbours.
    KEEL_HOST_DEVICE static constexpr int wordOf(int element) { return element % 8 / 2 * 4 + element / 32; }
    KEEL_HOST_DEVICE static constexpr int shiftOf(int element) { return element % 2 * 16 + element % 32 / 8 * 4; }
};

/// The layout of a quantized weight: the codes of every row, padded with zero weights, and then the scales of every
/// row. FP8 and Int8 have one fp32 scale for a row, and Int4 an Int4Group for every groupSize() columns, padding
/// included.
struct QuantizedMatrix {
    Quantization format = Quantization::None;
    std::int64_t rows = 0;
    std::int64_t columns = 0;

    KEEL_HOST_DEVICE constexpr bool isInt4() const {
        return format == Quantization::Int4 || format == Quantization::Int4Group64 ||
               format == Quantization::Int4Group32;
    }
    /// The columns that share an Int4Group.
    KEEL_HOST_DEVICE constexpr int groupSize() const { return Int4Group::size / groupsPerBlock(); }
    KEEL_HOST_DEVICE constexpr int groupsPerBlock() const {
        return format == Quantization::Int4Group32 ? 4 : format == Quantization::Int4Group64 ? 2 : 1;
    }
    KEEL_HOST_DEVICE std::int64_t scalesPerRow() const {
        return isInt4() ? ceilDiv(columns, Int4Group::size) * groupsPerBlock() : 1;
    }
    KEEL_HOST_DEVICE std::int64_t rowBytes() const {
        return isInt4() ? roundUp(columns, Int4Group::size) / 2 : roundUp(columns, 16);
    }
    KEEL_HOST_DEVICE std::int64_t scalesOffset() const { return rows * rowBytes(); }
    KEEL_HOST_DEVICE std::int64_t bytes() const { return scalesOffset() + rows * scalesPerRow() * 4; }

    template <class Scale>
    KEEL_HOST_DEVICE const Scale* scales(const void* data) const {
        return reinterpret_cast<const Scale*>(static_cast<const std::uint8_t*>(data) + scalesOffset());
    }

    KEEL_HOST_DEVICE float at(const void* data, std::int64_t row, std::int64_t column) const {
        const std::uint8_t* const codes = static_cast<const std::uint8_t*>(data) + row * rowBytes();
        if (format == Quantization::Fp8) return decodeFp8(codes[column]) * scales<float>(data)[row];
        if (format == Quantization::Int8)
            return static_cast<float>(bitsAs<std::int8_t>(codes[column])) * scales<float>(data)[row];

        const std::int64_t block = column / Int4Group::size;
        const auto element = static_cast<int>(column % Int4Group::size);
        const Int4Group group = scales<Int4Group>(data)[row * scalesPerRow() + column / groupSize()];
        const std::uint32_t word =
            reinterpret_cast<const std::uint32_t*>(codes)[block * Int4Group::words + Int4Group::wordOf(element)];
        return static_cast<float>(static_cast<int>(word >> Int4Group::shiftOf(element) & 15) - group.zero()) *
               group.scale();
    }
};

/// Some whole rows of a floating-point matrix, to be quantized into their place.
struct RowsToQuantize {
    const void* from = nullptr;
    DType fromType = DType::F32;
    std::int64_t rowStride = 0;  ///< In elements.
    std::int64_t columnStride = 1;
    std::int64_t firstRow = 0;  ///< In the quantized matrix.
    std::int64_t rows = 0;
    QuantizedMatrix layout;
    void* to = nullptr;
    /// Device memory that receives `failureTag` if a value is not finite.
    std::int32_t* failure = nullptr;
    std::int32_t failureTag = 0;
};

}  // namespace keel
