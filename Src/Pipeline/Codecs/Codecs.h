#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "Pipeline/Codecs/Image.h"

// The formats behind Image.h. Only decodeJpeg heeds a region.
namespace keel::image {

enum class Format : std::uint8_t { Jpeg, Png, Webp, Bmp, Gif, Tiff };

/// Throws, saying what it found, for a file of any other format.
Format formatOf(Bytes file);
bool isJpeg(Bytes file);

Header readJpegHeader(Bytes file);
void decodeJpeg(Bytes file, const DecodeOptions& options, std::uint8_t* pixels);

Header readPngHeader(Bytes file);
void decodePng(Bytes file, const DecodeOptions& options, std::uint8_t* pixels);

Header readWebpHeader(Bytes file);
void decodeWebp(Bytes file, const DecodeOptions& options, std::uint8_t* pixels);

Header readBmpHeader(Bytes file);
void decodeBmp(Bytes file, const DecodeOptions& options, std::uint8_t* pixels);

Header readGifHeader(Bytes file);
void decodeGif(Bytes file, const DecodeOptions& options, std::uint8_t* pixels);

Header readTiffHeader(Bytes file);
void decodeTiff(Bytes file, const DecodeOptions& options, std::uint8_t* pixels);

/// `leastBytes` is what the format needs for such an image at its very best.
void checkSize(const Header& header, Bytes file, std::int64_t leastBytes);

/// Throws std::runtime_error: "cannot decode the FORMAT: PROBLEM".
[[noreturn]] void failToDecode(std::string_view format, std::string_view problem);

/// Tells the caller of working memory, which must be freed before the result is.
[[nodiscard]] std::shared_ptr<void> reserve(const DecodeOptions& options, std::size_t bytes);

}  // namespace keel::image
