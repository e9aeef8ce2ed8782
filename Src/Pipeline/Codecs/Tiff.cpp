// libtiff can give any page as RGBA, but it rounds samples and multiplies them by alpha. So it only decompresses those
// that are grey, RGB, indexed or CMYK, and converts YCbCr.

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "Common/Format.h"
#include "Compute/Arithmetic.h"
#include "Pipeline/Codecs/Codecs.h"
#include "Pipeline/Codecs/Pixels.h"
#include "Pipeline/Codecs/TiffFile.h"

namespace keel::image {
namespace {

/// Four inks and alpha.
constexpr int mostSamplesUsed = 5;
/// Of a strip or a tile: the largest image, as RGBA of 16 bits.
constexpr std::int64_t mostBlockBytes = 8 * mostPixels;

enum class Alpha : std::uint8_t { None, Straight, Premultiplied };

class TiffReader {
public:
    explicit TiffReader(Bytes file)
        : tiff_(file),
          bits_(tiff_.tag<std::uint16_t>(TIFFTAG_BITSPERSAMPLE)),
          samples_(tiff_.tag<std::uint16_t>(TIFFTAG_SAMPLESPERPIXEL)),
          hasPlanes_(tiff_.tag<std::uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE),
          model_(readColourModel()),
          alpha_(readAlpha()) {
        const int type = tiff_.tag<std::uint16_t>(TIFFTAG_SAMPLEFORMAT);
        const bool isUnsigned = type == SAMPLEFORMAT_UINT || type == SAMPLEFORMAT_VOID;
        if (!isUnsigned || bits_ < 1 || bits_ > (model_ == PHOTOMETRIC_PALETTE ? 8 : 16)) {
            const char* const kind = isUnsigned ? "unsigned" : type == SAMPLEFORMAT_INT ? "signed" : "floating-point";
            failToDecode("TIFF", formatted("{} samples of {} bits are not supported", kind, bits_));
        }
        if (samples_ < colours()) {
            failToDecode("TIFF", formatted("its colours need {} samples, and it has {}", colours(), samples_));
        }
        const bool isGrey = model_ == PHOTOMETRIC_MINISBLACK || model_ == PHOTOMETRIC_MINISWHITE;
        header_ = {tiff_.tag<std::uint32_t>(TIFFTAG_IMAGELENGTH), tiff_.tag<std::uint32_t>(TIFFTAG_IMAGEWIDTH),
                   isGrey                  ? PixelFormat::Grey
                   : alpha_ != Alpha::None ? PixelFormat::Rgba
                                           : PixelFormat::Rgb,
                   bits_ > 8};
        checkSize(header_, file, 0);
        if (colours() > 0 && tiff_.tag<std::uint16_t>(TIFFTAG_COMPRESSION) == COMPRESSION_NONE) {
            checkSize(header_, file, header_.height * header_.width * samples_ * bits_ / 8);
        }
    }

    const Header& header() const { return header_; }

    void readPixels(const DecodeOptions& options, std::uint8_t* pixels) {
        if (colours() == 0) return readConverted(options, pixels);
        if (model_ == PHOTOMETRIC_PALETTE) readPalette();
        readBlocks(options, pixels);
    }

private:
    using Samples = std::array<std::uint8_t, mostSamplesUsed>;

    int readColourModel() const {
        const int model = tiff_.tag<std::uint16_t>(TIFFTAG_PHOTOMETRIC);
        if (model != PHOTOMETRIC_YCBCR) return model;
        if (samples_ == 1) return PHOTOMETRIC_MINISBLACK;
        if (hasPlanes_ || tiff_.tag<std::uint16_t>(TIFFTAG_COMPRESSION) != COMPRESSION_JPEG) return model;
        tiff_.check(TIFFSetField(tiff_.get(), TIFFTAG_JPEGCOLORMODE, JPEGCOLORMODE_RGB) != 0);
        return PHOTOMETRIC_RGB;
    }

    /// How many of a pixel's samples are its colour. Zero for YCbCr, which is left to libtiff.
    int colours() const {
        switch (model_) {
            case PHOTOMETRIC_MINISWHITE:
            case PHOTOMETRIC_MINISBLACK:
            case PHOTOMETRIC_PALETTE: return 1;
            case PHOTOMETRIC_RGB: return 3;
            case PHOTOMETRIC_SEPARATED: return 4;
            case PHOTOMETRIC_YCBCR: return 0;
            default:
                failToDecode(
                    "TIFF", formatted("its colour space, number {}, is not grey, RGB, indexed, CMYK or YCbCr", model_));
        }
    }

    Alpha readAlpha() const {
        std::uint16_t count = 0;
        const std::uint16_t* kinds = nullptr;
        TIFFGetField(tiff_.get(), TIFFTAG_EXTRASAMPLES, &count, &kinds);
        if (colours() == 0 || samples_ <= colours()) return Alpha::None;
        // Some writers store RGBA without saying so.
        if (count == 0) return model_ == PHOTOMETRIC_RGB && samples_ == 4 ? Alpha::Straight : Alpha::None;
        if (kinds[0] == EXTRASAMPLE_ASSOCALPHA) return Alpha::Premultiplied;
        return kinds[0] == EXTRASAMPLE_UNASSALPHA ? Alpha::Straight : Alpha::None;
    }

    void readPalette() {
        const std::uint16_t* red = nullptr;
        const std::uint16_t* green = nullptr;
        const std::uint16_t* blue = nullptr;
        tiff_.check(TIFFGetField(tiff_.get(), TIFFTAG_COLORMAP, &red, &green, &blue) != 0);
        const auto high = [](std::uint16_t level) { return static_cast<std::uint8_t>(level >> 8); };
        for (int i = 0; i < 1 << bits_; ++i) palette_[i] = {high(red[i]), high(green[i]), high(blue[i]), 255};
    }

    /// As a level from 0 to 255, unless it is an index.
    std::uint8_t sampleAt(const std::uint8_t* row, std::size_t index) const {
        if (bits_ == 8) return row[index];
        if (bits_ == 16) {
            std::uint16_t wide = 0;  // libtiff has put it in the host's order.
            std::memcpy(&wide, row + index * sizeof wide, sizeof wide);
            return wide >> 8;
        }
        const int value = packedAt(row, index, bits_);
        if (model_ == PHOTOMETRIC_PALETTE) return value;
        return bits_ > 8 ? value >> (bits_ - 8) : value * 255 / ((1 << bits_) - 1);
    }

    Rgba colourOf(const Samples& samples) const {
        Rgba colour = model_ == PHOTOMETRIC_PALETTE ? palette_[samples[0]] : black;
        for (int i = 0; i < 3; ++i) {
            if (model_ == PHOTOMETRIC_RGB) colour[i] = samples[i];
            if (model_ == PHOTOMETRIC_MINISBLACK) colour[i] = samples[0];
            if (model_ == PHOTOMETRIC_MINISWHITE) colour[i] = 255 - samples[0];
            if (model_ == PHOTOMETRIC_SEPARATED) colour[i] = multiply(255 - samples[i], 255 - samples[3]);
        }
        if (alpha_ != Alpha::None) colour[3] = samples[colours()];
        if (alpha_ == Alpha::Premultiplied) {
            for (int i = 0; i < 3; ++i) colour[i] = colour[3] > 0 ? std::min(colour[i] * 255 / colour[3], 255) : 0;
        }
        return colour;
    }

    /// A block is a tile, or a strip of whole rows. With planes, each sample has blocks of its own.
    void readBlocks(const DecodeOptions& options, std::uint8_t* pixels) const {
        TIFF* const tiff = tiff_.get();
        const bool isTiled = TIFFIsTiled(tiff) != 0;
        const std::int64_t blockWidth = isTiled ? tiff_.tag<std::uint32_t>(TIFFTAG_TILEWIDTH) : header_.width;
        const std::int64_t blockHeight = tiff_.tag<std::uint32_t>(isTiled ? TIFFTAG_TILELENGTH : TIFFTAG_ROWSPERSTRIP);
        const std::int64_t rowBytes = isTiled ? TIFFTileRowSize(tiff) : TIFFScanlineSize(tiff);
        const std::int64_t blockBytes = isTiled ? TIFFTileSize(tiff) : TIFFStripSize(tiff);
        const int used = colours() + (alpha_ != Alpha::None ? 1 : 0);
        const int planes = hasPlanes_ ? used : 1;
        const int pixelSamples = hasPlanes_ ? 1 : samples_;
        tiff_.check(blockWidth > 0 && blockHeight > 0 && blockBytes > 0 &&
                    rowBytes >= ceilDiv(blockWidth * pixelSamples * bits_, 8));
        if (blockBytes > mostBlockBytes / planes) {
            failToDecode("TIFF", formatted("the limit is {} bytes in a strip or a tile", mostBlockBytes));
        }

        const std::size_t rowPixels = std::min(blockWidth, header_.width);
        const auto reservation = reserve(options, planes * blockBytes + rowPixels * sizeof(Rgba));
        const auto block = std::make_unique_for_overwrite<std::uint8_t[]>(planes * blockBytes);
        std::vector<Rgba> line(rowPixels);
        for (std::int64_t top = 0; top < header_.height; top += blockHeight) {
            const std::int64_t rows = std::min(blockHeight, header_.height - top);
            for (std::int64_t left = 0; left < header_.width; left += blockWidth) {
                for (int plane = 0; plane < planes; ++plane) {
                    std::uint8_t* const to = &block[plane * blockBytes];
                    const tmsize_t read = isTiled
                                              ? TIFFReadTile(tiff, to, left, top, 0, plane)
                                              : TIFFReadEncodedStrip(tiff, TIFFComputeStrip(tiff, top, plane), to, -1);
                    tiff_.check(read / rowBytes >= rows);
                }
                const std::span row = std::span{line}.first(std::min(blockWidth, header_.width - left));
                for (std::int64_t y = 0; y < rows; ++y) {
                    readRow(&block[y * rowBytes], used, blockBytes, row);
                    convert(row, options, pixels + ((top + y) * header_.width + left) * channelsOf(options.format));
                }
            }
        }
    }

    void readRow(const std::uint8_t* stored, int used, std::int64_t planeBytes, std::span<Rgba> row) const {
        for (std::size_t x = 0; x < row.size(); ++x) {
            Samples samples{};
            for (int i = 0; i < used; ++i) {
                samples[i] = hasPlanes_ ? sampleAt(stored + i * planeBytes, x) : sampleAt(stored, x * samples_ + i);
            }
            row[x] = colourOf(samples);
        }
    }

    void readConverted(const DecodeOptions& options, std::uint8_t* pixels) const {
        const std::size_t count = header_.height * header_.width;
        // libtiff's own strip may be as large again.
        const auto reservation = reserve(options, 2 * count * sizeof(std::uint32_t));
        const auto packed = std::make_unique_for_overwrite<std::uint32_t[]>(count);
        // Asking for the orientation that the file has leaves its rows as they are stored.
        tiff_.check(TIFFReadRGBAImageOriented(tiff_.get(), header_.width, header_.height, packed.get(),
                                              tiff_.tag<std::uint16_t>(TIFFTAG_ORIENTATION), 1) != 0);
        for (std::size_t i = 0; i < count; ++i) {
            const auto byte = [&](int shift) { return static_cast<std::uint8_t>(packed[i] >> shift); };
            const Rgba colour{byte(0), byte(8), byte(16), 255};
            convert({&colour, 1}, options, pixels + i * channelsOf(options.format));
        }
    }

    TiffFile tiff_;
    int bits_;
    int samples_;
    bool hasPlanes_;
    int model_;  ///< The photometric interpretation of what libtiff decompresses.
    Alpha alpha_;
    Header header_;
    Palette palette_{};
};

}  // namespace

Header readTiffHeader(Bytes file) {
    return TiffReader{file}.header();
}

void decodeTiff(Bytes file, const DecodeOptions& options, std::uint8_t* pixels) {
    TiffReader{file}.readPixels(options, pixels);
}

}  // namespace keel::image
