#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "Compute/KernelContext.h"

// Checks on the GPU that a baseline JPEG's codes are all defined, and make up exactly the blocks that they should.
namespace keel::kernels {

/// Codes are read in words, so they start at a multiple of this, and this much after them must be readable.
inline constexpr std::size_t huffmanPadding = 8;

/// A restart interval: the codes from one restart marker to the next. A unit is an MCU (minimum coded unit).
struct HuffmanInterval {
    /// DC 0, DC 1, AC 0 and AC 1. Each has the counts of 16 code lengths, and then 256 symbols.
    const std::uint8_t* tables = nullptr;
    const std::uint8_t* codes = nullptr;
    // Bytes of `codes`, below 2^28.
    std::uint32_t begin = 0;
    std::uint32_t end = 0;
    std::uint32_t units = 0;
    int blocksInUnit = 0;
    // A bit for each block of a unit, which chooses its table.
    std::uint32_t dcChoices = 0;
    std::uint32_t acChoices = 0;
    int* isDamaged = nullptr;  ///< Set, or else left alone.
};

void checkHuffmanCodes(const KernelContext& context, std::span<const HuffmanInterval> intervals);

}  // namespace keel::kernels
