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

/// E2M1: a sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
KEEL_HOST_DEVICE inline float decodeFp4(std::uint32_t code) {
    const std::uint32_t magnitude = code & 7;
    const float value =
        magnitude < 2 ? static_cast<float>(magnitude) / 2 : bitsAs<float>((magnitude + (126 << 1)) << 22);
    return (code & 8) == 0 ? value : -value;
}

/// E8M0: two to the power of the code less 127. Keel never writes its NaN.
KEEL_HOST_DEVICE inline float decodePowerOfTwo(std::uint8_t code) {
    return code == 0 ? 0x1p-127F : bitsAs<float>(std::uint32_t{code} << 23);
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
/// row, in words of four bytes. Codes of four bits all lie as Int4's do.
///
///     Fp8, Int8   An fp32 for the row
///     Fp8Block    An fp32 for each block of 128 columns
///     Int4        An Int4Group for each group, padding included
///     Mxfp4       An E8M0 byte for each group, likewise
///     Nvfp4       An E4M3 byte for each group, likewise. After those of all rows comes an fp32 factor for each row
struct QuantizedMatrix {
    Quantization format = Quantization::None;
    std::int64_t rows = 0;
    std::int64_t columns = 0;

    KEEL_HOST_DEVICE constexpr bool isInt4() const {
        return format == Quantization::Int4 || format == Quantization::Int4Group64 ||
               format == Quantization::Int4Group32;
    }
    KEEL_HOST_DEVICE constexpr bool isFp4() const {
        return format == Quantization::Mxfp4 || format == Quantization::Nvfp4;
    }
    KEEL_HOST_DEVICE constexpr bool hasFourBits() const { return isInt4() || isFp4(); }
    KEEL_HOST_DEVICE constexpr bool hasGroups() const { return hasFourBits() || format == Quantization::Fp8Block; }
    /// The columns that share a scale, if the format has groups.
    KEEL_HOST_DEVICE constexpr int groupSize() const { return Int4Group::size / groupsPerBlock(); }
    KEEL_HOST_DEVICE constexpr int groupsPerBlock() const {
        switch (format) {
            case Quantization::Nvfp4: return 8;
            case Quantization::Mxfp4:
            case Quantization::Int4Group32: return 4;
            case Quantization::Int4Group64: return 2;
            default: return 1;
        }
    }
    /// In words.
    KEEL_HOST_DEVICE std::int64_t scalesPerRow() const {
        return hasGroups() ? ceilDiv(columns, Int4Group::size) * (groupsPerBlock() / (isFp4() ? 4 : 1)) : 1;
    }
    KEEL_HOST_DEVICE std::int64_t rowBytes() const {
        if (!hasGroups()) return roundUp(columns, 16);
        return roundUp(columns, Int4Group::size) / (hasFourBits() ? 2 : 1);
    }
    KEEL_HOST_DEVICE std::int64_t scalesOffset() const { return rows * rowBytes(); }
    KEEL_HOST_DEVICE std::int64_t rowFactorsOffset() const { return scalesOffset() + rows * scalesPerRow() * 4; }
    KEEL_HOST_DEVICE std::int64_t bytes() const {
        return rowFactorsOffset() + (format == Quantization::Nvfp4 ? rows * 4 : 0);
    }

    template <class Scale>
    KEEL_HOST_DEVICE const Scale* scales(const void* data) const {
        return reinterpret_cast<const Scale*>(static_cast<const std::uint8_t*>(data) + scalesOffset());
    }
    KEEL_HOST_DEVICE const float* rowFactors(const void* data) const {
        return reinterpret_cast<const float*>(static_cast<const std::uint8_t*>(data) + rowFactorsOffset());
    }

    KEEL_HOST_DEVICE float at(const void* data, std::int64_t row, std::int64_t column) const {
        const std::uint8_t* const codes = static_cast<const std::uint8_t*>(data) + row * rowBytes();
        const std::int64_t first = row * scalesPerRow();
        const std::int64_t group = hasGroups() ? column / groupSize() : 0;
        if (format == Quantization::Int8)
            return static_cast<float>(bitsAs<std::int8_t>(codes[column])) * scales<float>(data)[row];
        if (!hasFourBits()) return decodeFp8(codes[column]) * scales<float>(data)[first + group];

        const auto* const block =
            reinterpret_cast<const std::uint32_t*>(codes) + column / Int4Group::size * Int4Group::words;
        const auto element = static_cast<int>(column % Int4Group::size);
        const std::uint32_t code = block[Int4Group::wordOf(element)] >> Int4Group::shiftOf(element) & 15;
        if (isInt4()) {
            const Int4Group shared = scales<Int4Group>(data)[first + group];
            return static_cast<float>(static_cast<int>(code) - shared.zero()) * shared.scale();
        }
        const std::uint8_t scale = scales<std::uint8_t>(data)[first * 4 + group];
        if (format == Quantization::Mxfp4) return decodeFp4(code) * decodePowerOfTwo(scale);
        return decodeFp4(code) * decodeFp8(scale) * rowFactors(data)[row];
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
    /// If the matrix is a slice of a wider one, the rest of each row lies around `from`. It counts for the row's scale.
    std::int64_t columnsBefore = 0;
    std::int64_t columnsAfter = 0;
};

}  // namespace keel
