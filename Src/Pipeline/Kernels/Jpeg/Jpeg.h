#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "Compute/Arithmetic.h"
#include "Compute/KernelContext.h"
#include "Pipeline/Kernels/Batch/Region.h"

// Decodes baseline JPEGs on the GPU, to the same bits as libjpeg. One kernel finds where each block's codes start, and
// checks them. A second then gives each block a thread.
namespace keel::kernels {

inline constexpr int jpegBlockSide = 8;
inline constexpr int jpegBlockSamples = 64;
/// Codes are read ahead in words, so they start at a multiple of this, and this much after them must be readable.
inline constexpr std::size_t jpegCodePadding = 16;

/// A canonical Huffman code. Entry n of the first two is for the codes of n + 1 bits.
struct HuffmanCode {
    static constexpr int longest = 16;

    std::uint16_t ends[longest];     ///< Where they end, as the top bits of 16.
    std::uint16_t shorter[longest];  ///< How many symbols come before theirs.
    std::uint8_t symbols[256];
};

struct alignas(jpegCodePadding) JpegTables {
    static constexpr int firstAc = 2;
    static constexpr int count = 4;

    HuffmanCode codes[count];                      ///< Two for DC, and then two for AC.
    std::uint8_t quantizers[3][jpegBlockSamples];  ///< Of each component, row by row.
};

/// A unit is an MCU (minimum coded unit): some blocks of luma, and then one of each chroma plane.
struct JpegLayout {
    int height = 0;
    int width = 0;
    int unitsAcross = 0;
    int unitsDown = 0;
    // A unit's blocks of luma, which is also how many pixels share a sample of chroma.
    int lumaAcross = 1;
    int lumaDown = 1;
    int components = 1;
    std::uint32_t unitsInInterval = 0;  ///< From one restart marker to the next.
    // A bit for each block of a unit, which chooses its code.
    std::uint32_t dcChoices = 0;
    std::uint32_t acChoices = 0;

    KEEL_HOST_DEVICE std::uint32_t units() const { return unitsAcross * unitsDown; }
    KEEL_HOST_DEVICE int blocksInUnit() const { return lumaAcross * lumaDown + components - 1; }
    KEEL_HOST_DEVICE std::uint32_t blocks() const { return units() * blocksInUnit(); }
    /// In a unit.
    KEEL_HOST_DEVICE int firstBlockOf(int component) const {
        return component == 0 ? 0 : lumaAcross * lumaDown + component - 1;
    }
    /// A component's blocks in the units that a region of pixels touches.
    Region blocksUnder(const Region& pixels, int component) const {
        const int unitHeight = lumaDown * jpegBlockSide;
        const int unitWidth = lumaAcross * jpegBlockSide;
        const int top = pixels.top / unitHeight;
        const int left = pixels.left / unitWidth;
        const int down = component == 0 ? lumaDown : 1;
        const int across = component == 0 ? lumaAcross : 1;
        return {top * down, left * across, (ceilDiv(pixels.bottom(), unitHeight) - top) * down,
                (ceilDiv(pixels.right(), unitWidth) - left) * across};
    }
};

struct alignas(8) JpegBlock {
    std::uint32_t firstAcBit;
    std::int32_t dc;
};

/// What the next bits amount to, for all but some rare long codes. Steps.cuh says how.
struct alignas(16) HuffmanSteps {
    static constexpr int count = 2048;

    std::uint16_t at[count];
};

/// One image's codes, on the GPU.
struct JpegScan {
    JpegLayout layout;
    const JpegTables* tables = nullptr;
    const std::uint8_t* codes = nullptr;  ///< With no markers, and no stuffed bytes.
    /// For each restart interval, in bytes of `codes`. They rise, and stay below 2^28.
    const std::uint32_t* intervalEnds = nullptr;

    // locateJpegBlocks writes these.

    JpegBlock* blocks = nullptr;      ///< In the order of their codes.
    HuffmanSteps* acSteps = nullptr;  ///< For both AC codes.
    /// Set unless the codes are all defined, and make up exactly the blocks that they should. Otherwise left alone.
    int* isDamaged = nullptr;
};

void locateJpegBlocks(const KernelContext& context, std::span<const JpegScan> scans);

/// Some blocks of one component of a scan that is located, and not damaged.
struct JpegPlane {
    JpegScan scan;
    int component = 0;
    Region blocks;
    std::uint8_t* samples = nullptr;  ///< Of those blocks alone, and aligned to 8 bytes.
    std::int64_t firstTask = 0;       ///< reconstructJpegPlanes sets it.
};

void reconstructJpegPlanes(const KernelContext& context, std::span<JpegPlane> planes);

}  // namespace keel::kernels
