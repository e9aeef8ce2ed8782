#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "Pipeline/Kernels/Batch/Region.h"

// JPEG, PNG, WebP, BMP, GIF and TIFF files in memory, of which the first frame or page is read. Any other file, and any
// damage that the format lets a reader notice, throws std::runtime_error. Orientation tags and colour profiles are not
// applied.
namespace keel::image {

using Bytes = std::span<const std::uint8_t>;

/// 16,384 squared.
inline constexpr std::int64_t mostPixels = std::int64_t{1} << 28;

/// Interleaved bytes. Wider samples keep their high byte.
enum class PixelFormat : std::uint8_t { Grey, Rgb, Bgr, Rgba };

constexpr int channelsOf(PixelFormat format) {
    return format == PixelFormat::Grey ? 1 : format == PixelFormat::Rgba ? 4 : 3;
}

struct Header {
    std::int64_t height = 0;
    std::int64_t width = 0;
    PixelFormat format = PixelFormat::Rgb;  ///< The nearest to what is stored.
    bool hasWideSamples = false;            ///< Of more than 8 bits.
};

/// Called before a decoder allocates in proportion to the image, and may throw. The result is held meanwhile.
using Reserve = std::function<std::shared_ptr<void>(std::size_t bytes)>;

struct DecodeOptions {
    PixelFormat format = PixelFormat::Rgb;  ///< Rgba only if the header says so.
    bool fastIdct = false;
    Reserve reserve;
    /// Blends transparency with white, and makes grey and mixes inks as Pillow does. Otherwise colours are DALI's, and
    /// alpha is dropped without blending.
    bool asPillow = false;
    /// The only pixels that are wanted. It must have some, and lie in the image. Damage anywhere is still noticed.
    std::optional<kernels::Region> region;
};

/// How much of a file isImage() needs.
inline constexpr std::size_t signatureBytes = 32;

/// Whether a file that starts this way is an image, even of a format that cannot be decoded.
bool isImage(Bytes start);

/// Refuses an image of more than mostPixels, or of more than its file could hold.
Header readHeader(Bytes file);

/// Writes as many pixels as the header describes, or as the region has.
void decode(Bytes file, const DecodeOptions& options, std::uint8_t* pixels);

}  // namespace keel::image
