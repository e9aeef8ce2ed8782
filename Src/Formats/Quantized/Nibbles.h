/// Moving codes of four bits about. In the plain order, code i is the low half of byte i / 2 if i is even.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace keel::formats {

inline unsigned nibbleAt(const std::byte* codes, std::int64_t index) {
    return std::to_integer<unsigned>(codes[index / 2]) >> index % 2 * 4 & 15;
}

inline void setNibble(std::byte* codes, std::int64_t index, unsigned code) {
    const auto shift = static_cast<unsigned>(index % 2 * 4);
    codes[index / 2] = (codes[index / 2] & ~(std::byte{15} << shift)) | static_cast<std::byte>(code << shift);
}

/// AWQ puts the even ones of eight outputs in the low half of a word.
constexpr int awqPlaceOf(std::int64_t output) {
    return static_cast<int>(output % 2 * 4 + output % 8 / 2);
}

/// The codes of a matrix that is stored input by input.
struct TransposedCodes {
    const std::byte* words = nullptr;
    std::int64_t outputs = 0;
    std::int64_t inputs = 0;
    bool isAwq = false;  ///< Whether a word holds eight outputs of an input. GPTQ's holds eight inputs of an output.
};

/// Writes rows from `first` on in the plain order, `rowBytes` apart. That must cover whole blocks of 128 codes, and
/// the rest of the last block is set to zero.
void transposeCodes(const TransposedCodes& from, std::int64_t first, std::span<std::byte> rows, std::int64_t rowBytes);

/// Code j of a row becomes the one that was at order[j].
void reorderCodes(std::span<std::byte> rows, std::int64_t rowBytes, std::span<const std::int32_t> order);

/// Whole blocks of 128 codes, from the plain order to that of Int4Group, and back.
void toKernelOrder(std::span<std::byte> blocks);
void toPlainOrder(std::span<std::byte> blocks);

}  // namespace keel::formats
