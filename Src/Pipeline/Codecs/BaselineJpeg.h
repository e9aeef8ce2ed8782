#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "Pipeline/Codecs/Image.h"
#include "Pipeline/Kernels/Jpeg/Jpeg.h"

namespace keel::image {

/// A JPEG of the plainest kind: grey or YCbCr, in one Huffman-coded scan.
struct BaselineJpeg {
    kernels::JpegLayout layout;
    std::vector<std::uint32_t> intervalEnds;  ///< In bytes of the bare codes.
};

/// Nothing unless the file is such a JPEG, of less than 256 MiB, with all its markers in place. Throws if the header
/// is damaged. Writes the tables and the bare codes, for which the file's size is enough.
std::optional<BaselineJpeg> unpackBaselineJpeg(Bytes file, kernels::JpegTables& tables, std::uint8_t* codes);

}  // namespace keel::image
