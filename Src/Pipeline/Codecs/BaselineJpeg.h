#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "Pipeline/Codecs/Image.h"

namespace keel::image {

/// A JPEG of the plainest kind: grey or YCbCr, in one Huffman-coded scan.
struct BaselineJpeg {
    /// Four tables, DC 0, DC 1, AC 0 and AC 1. Each has the counts of 16 code lengths, and then 256 symbols.
    static constexpr std::size_t tableBytes = std::size_t{4} * (16 + 256);

    /// A restart interval: the codes from one restart marker to the next. A unit is an MCU (minimum coded unit).
    struct Interval {
        std::uint32_t end = 0;  ///< In bytes from the first interval's start.
        std::uint32_t units = 0;
    };

    Bytes bytes;  ///< Without whatever follows the image.
    bool hasChroma = false;
    // Chroma subsampling: how many pixels share a sample of chroma.
    int chromaAcross = 1;
    int chromaDown = 1;

    int blocksInUnit = 0;
    // A bit for each block of a unit, which chooses its table.
    std::uint32_t dcChoices = 0;
    std::uint32_t acChoices = 0;
    std::vector<Interval> intervals;
};

/// Nothing unless the file is such a JPEG, of less than 256 MiB, with all its markers in place. Throws if the header
/// is damaged. Writes the tables and then the bare codes, for which tableBytes more than the file's size is enough.
std::optional<BaselineJpeg> unpackBaselineJpeg(Bytes file, std::uint8_t* unpacked);

}  // namespace keel::image
