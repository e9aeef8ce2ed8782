#pragma once

#include <cstdint>

#include "Pipeline/Codecs/Image.h"

// The formats behind Image.h.
namespace keel::image {

bool isJpeg(Bytes file);
Header readJpegHeader(Bytes file);
void decodeJpeg(Bytes file, const DecodeOptions& options, std::uint8_t* pixels);

Header readPngHeader(Bytes file);
void decodePng(Bytes file, PixelFormat format, std::uint8_t* pixels);

/// `leastBytes` is what the format needs for such an image at its very best.
void checkSize(const Header& header, Bytes file, std::int64_t leastBytes);

}  // namespace keel::image
