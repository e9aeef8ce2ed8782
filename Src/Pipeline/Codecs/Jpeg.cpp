#include <algorithm>
#include <array>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Codecs/Codecs.h"
#include "Pipeline/Codecs/JpegReader.h"
#include "Pipeline/Codecs/Pixels.h"
#include "Pipeline/Codecs/SurplusCodes.h"
#include "Pipeline/Kernels/Colour/Colour.h"

// After jpeglib.h, whose settings decide the numbers of the messages.
#include <jerror.h>

namespace keel::image {
namespace {

/// Each scan is a pass over the image and can be a few bytes long. Encoders write about ten.
constexpr int mostScans = 500;

JpegReader& readerOf(j_common_ptr info) {
    return *static_cast<JpegReader*>(info->client_data);
}

[[noreturn]] void onError(j_common_ptr info) {
    if (info->err->msg_code == JERR_OUT_OF_MEMORY) readerOf(info).guard.noteLackOfMemory();
    std::array<char, JMSG_LENGTH_MAX> message{};
    info->err->format_message(info, message.data());
    readerOf(info).guard.fail(message.data());
}

void onMessage(j_common_ptr info, int level) {
    if (level >= 0) return;
    const int code = info->err->msg_code;
    if (code == JWRN_EXTRANEOUS_DATA) {
        JpegReader& reader = readerOf(info);
        const Bytes fromScan = std::exchange(reader.fromScan, {});
        if (!fromScan.empty() && hasSurplusCodes(reader.info, fromScan)) {
            reader.guard.fail("Corrupt JPEG data: it has codes for more blocks than the image has");
        }
    } else if (code != JWRN_JFIF_MAJOR && code != JWRN_ADOBE_XFORM && code != JWRN_NOT_SEQUENTIAL) {
        onError(info);
    }
    ++info->err->num_warnings;
}

/// libjpeg calls it between reading a scan's header and its codes, and again and again after that.
void onProgress(j_common_ptr info) {
    JpegReader& reader = readerOf(info);
    if (std::exchange(reader.scan, reader.info.input_scan_number) != reader.info.input_scan_number) {
        reader.fromScan = {reader.info.src->next_input_byte, reader.info.src->bytes_in_buffer};
    }
    if (reader.info.input_scan_number > mostScans) reader.guard.fail("it has more than 500 scans");
}

J_COLOR_SPACE colourSpaceOf(PixelFormat format) {
    return std::array{JCS_GRAYSCALE, JCS_EXT_RGB, JCS_EXT_BGR, JCS_EXT_RGBA}[static_cast<int>(format)];
}

/// Converts CMYK as Pillow does, for which it is always inverted.
void convertLights(std::span<Rgba> lights, const DecodeOptions& options, std::uint8_t* pixels) {
    for (Rgba& light : lights) {
        light = {multiply(light[0], light[3]), multiply(light[1], light[3]), multiply(light[2], light[3]), 255};
    }
    convert(lights, options, pixels);
}

/// Converts CMYK as DALI does. Adobe's files store it inverted, as the light that each ink lets through.
void convertInks(std::span<const Rgba> row, bool isAdobe, PixelFormat format, std::uint8_t* pixels) {
    for (const Rgba& inks : row) {
        const auto light = [&](int ink) { return isAdobe ? inks[ink] : 255 - inks[ink]; };
        std::array colour{light(0) * light(3) / 255, light(1) * light(3) / 255, light(2) * light(3) / 255};
        if (format == PixelFormat::Grey) {
            *pixels++ = static_cast<std::uint8_t>(0.299F * colour[0] + 0.587F * colour[1] + 0.114F * colour[2]);
            continue;
        }
        if (format == PixelFormat::Bgr) std::ranges::reverse(colour);
        for (const int channel : colour) *pixels++ = static_cast<std::uint8_t>(channel);
    }
}

/// An image of several scans, such as a progressive one, is held whole, as coefficients, until the last.
std::size_t heldBytes(jpeg_decompress_struct& info) {
    if (jpeg_has_multiple_scans(&info) == FALSE) return 0;
    std::size_t blocks = 0;
    for (const jpeg_component_info& plane : std::span(info.comp_info, info.num_components)) {
        blocks += std::size_t{plane.width_in_blocks} * plane.height_in_blocks;
    }
    return blocks * sizeof(JBLOCK);
}

/// Leaves libjpeg at the region's first row, with as few columns as give the region the pixels of the whole image.
/// Returns how many of them come before the region.
int seek(jpeg_decompress_struct& info, const kernels::Region& region) {
    const kernels::Region needed =
        region.widened(0, kernels::chromaMargin * info.max_h_samp_factor, static_cast<int>(info.output_height),
                       static_cast<int>(info.output_width));
    JDIMENSION left = needed.left;
    JDIMENSION width = needed.width;
    jpeg_crop_scanline(&info, &left, &width);
    onProgress(reinterpret_cast<j_common_ptr>(&info));  // Skipping reads codes without reporting.
    jpeg_skip_scanlines(&info, region.top);
    return region.left - static_cast<int>(left);
}

/// Damage inside a region may show only at the end of the codes, which libjpeg does not read if it skips the last row.
void readRemainingCodes(jpeg_decompress_struct& info, JSAMPROW spare) {
    if (info.output_scanline == info.output_height) return;
    jpeg_skip_scanlines(&info, info.output_height - info.output_scanline - 1);
    jpeg_read_scanlines(&info, &spare, 1);
}

}  // namespace

JpegReader::JpegReader(Bytes file) {
    info.err = jpeg_std_error(&errors);
    info.client_data = this;
    errors.error_exit = onError;
    errors.emit_message = onMessage;
    progress.progress_monitor = onProgress;
    guard.run([&] {
        jpeg_create_decompress(&info);
        info.progress = &progress;
        jpeg_mem_src(&info, file.data(), file.size());
        jpeg_read_header(&info, TRUE);
    });
}

Header readJpegHeader(Bytes file) {
    const JpegReader reader{file};
    const jpeg_decompress_struct& info = reader.info;
    if (info.data_precision != 8) {
        throw std::runtime_error(formatted("expected a JPEG of 8 bits a sample, and found {}", info.data_precision));
    }
    const Header header{info.image_height, info.image_width,
                        info.num_components == 1 ? PixelFormat::Grey : PixelFormat::Rgb};
    // A Huffman code spends at least a bit on each block of 64 samples. An arithmetic one has no such floor.
    checkSize(header, file, info.arith_code ? 0 : header.height * header.width / (DCTSIZE2 * 8));
    return header;
}

void decodeJpeg(Bytes file, const DecodeOptions& options, std::uint8_t* pixels) {
    JpegReader reader{file};
    jpeg_decompress_struct& info = reader.info;
    const bool hasInks = info.out_color_space == JCS_CMYK;
    // libjpeg's grey is the stored luma, which is not that of the colours once they are rounded and clamped.
    const bool makesGrey = options.asPillow && options.format == PixelFormat::Grey && info.num_components > 1;
    if (!hasInks) info.out_color_space = colourSpaceOf(makesGrey ? PixelFormat::Rgba : options.format);
    info.dct_method = options.fastIdct ? JDCT_IFAST : JDCT_ISLOW;

    const kernels::Region region = options.region.value_or(
        kernels::Region{.height = static_cast<int>(info.image_height), .width = static_cast<int>(info.image_width)});
    const std::ptrdiff_t channels = channelsOf(options.format);
    const std::ptrdiff_t rowBytes = region.width * channels;
    std::vector<Rgba> spare(info.image_width);
    auto* const spareRow = reinterpret_cast<JSAMPROW>(spare.data());
    const auto reservation = reserve(options, heldBytes(info));

    reader.guard.run([&] {
        jpeg_start_decompress(&info);
        const int surplus = options.region ? seek(info, region) : 0;
        const bool isDirect = !hasInks && !makesGrey && std::cmp_equal(info.output_width, region.width);
        const std::span colours = std::span{spare}.subspan(surplus, region.width);
        for (int row = 0; row < region.height; ++row, pixels += rowBytes) {
            JSAMPROW line = isDirect ? pixels : spareRow;
            jpeg_read_scanlines(&info, &line, 1);
            if (hasInks && options.asPillow) {
                convertLights(colours, options, pixels);
            } else if (hasInks) {
                convertInks(colours, info.saw_Adobe_marker != 0, options.format, pixels);
            } else if (makesGrey) {
                convert(colours, options, pixels);
            } else if (!isDirect) {
                std::copy_n(spareRow + surplus * channels, rowBytes, pixels);
            }
        }
        readRemainingCodes(info, spareRow);
        jpeg_finish_decompress(&info);
    });
}

}  // namespace keel::image
