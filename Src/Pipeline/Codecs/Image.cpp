#include "Pipeline/Codecs/Image.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Codecs/Codecs.h"

namespace keel::image {
namespace {

using namespace std::string_view_literals;

struct Signature {
    std::string_view bytes;
    std::string_view name;
    std::size_t offset = 0;

    bool matches(Bytes file) const {
        const std::string_view text{reinterpret_cast<const char*>(file.data()), file.size()};
        return text.size() >= offset && text.substr(offset).starts_with(bytes);
    }
};

constexpr Signature jpeg{"\xFF\xD8", "a JPEG image"};
constexpr Signature png{"\x89PNG\r\n\x1A\n", "a PNG image"};
constexpr std::array otherFormats = std::to_array<Signature>({
    {"GIF8", "a GIF"},
    {"WEBP", "a WebP image", 8},
    {"BM", "a BMP image"},
    {"II*\0"sv, "a TIFF image"},
    {"MM\0*"sv, "a TIFF image"},
    {"jP  ", "a JPEG 2000 image", 4},
    {"\xFF\x4F\xFF\x51", "a JPEG 2000 image"},
    {"ftypavif", "an AVIF image", 4},
    {"ftyphei", "a HEIF image", 4},
    {"P5", "a PNM image"},
    {"P6", "a PNM image"},
    {"%PDF", "a PDF document"},
    {"\0\5\x16\7"sv, "the attributes that macOS saves beside a file"},
    {"version https://git-lfs", "a Git LFS pointer"},
});

std::string describeOther(Bytes file) {
    if (file.empty()) return "an empty file";
    for (const Signature& format : otherFormats) {
        if (format.matches(file)) return std::string{format.name};
    }
    const auto first = std::ranges::find_if(file, [](std::uint8_t byte) { return byte > ' '; });
    if (first != file.end() && *first == '<') return "HTML or XML";
    std::string description = "a file that starts with the bytes";
    for (const std::uint8_t byte : file.first(std::min<std::size_t>(file.size(), 8))) {
        description += formatted(" {:02x}", byte);
    }
    return description;
}

void requirePng(Bytes file) {
    if (!png.matches(file)) throw std::runtime_error("expected a JPEG or PNG image, and found " + describeOther(file));
}

}  // namespace

bool isJpeg(Bytes file) {
    return jpeg.matches(file);
}

void checkSize(const Header& header, Bytes file, std::int64_t leastBytes) {
    if (header.height * header.width > mostPixels) {
        throw std::runtime_error(
            formatted("the image is {} by {}, and the limit is {} pixels", header.width, header.height, mostPixels));
    }
    if (std::cmp_less(file.size(), leastBytes)) {
        throw std::runtime_error(formatted("the header claims {} by {} pixels, which a file of {} bytes cannot hold",
                                           header.width, header.height, file.size()));
    }
}

Header readHeader(Bytes file) {
    if (isJpeg(file)) return readJpegHeader(file);
    requirePng(file);
    return readPngHeader(file);
}

void decode(Bytes file, const DecodeOptions& options, std::uint8_t* pixels) {
    if (isJpeg(file)) return decodeJpeg(file, options, pixels);
    requirePng(file);
    decodePng(file, options.format, pixels);
}

}  // namespace keel::image
