#include "Pipeline/Codecs/Image.h"

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Codecs/Codecs.h"

namespace keel::image {
namespace {

using namespace std::string_view_literals;

/// How a file starts. A question mark is any byte.
struct Signature {
    std::string_view bytes;

    bool matches(Bytes file) const {
        const auto fits = [](char wanted, char found) { return wanted == '?' || wanted == found; };
        return file.size() >= bytes.size() && std::ranges::equal(bytes, file.first(bytes.size()), fits);
    }
};

struct Codec {
    Signature signature;
    Format format;
    Header (*readHeader)(Bytes);
    void (*decode)(Bytes, const DecodeOptions&, std::uint8_t*);
};

constexpr std::array codecs = std::to_array<Codec>({
    {{"\xFF\xD8"}, Format::Jpeg, readJpegHeader, decodeJpeg},
    {{"\x89PNG\r\n\x1A\n"}, Format::Png, readPngHeader, decodePng},
    {{"RIFF????WEBP"}, Format::Webp, readWebpHeader, decodeWebp},
    // Text can start with those two letters, so the size of the header counts too.
    {{"BM?????????????\0\0\0"sv}, Format::Bmp, readBmpHeader, decodeBmp},
    {{"GIF8?a"}, Format::Gif, readGifHeader, decodeGif},
    {{"II*\0"sv}, Format::Tiff, readTiffHeader, decodeTiff},
    {{"MM\0*"sv}, Format::Tiff, readTiffHeader, decodeTiff},
    // BigTIFF.
    {{"II+\0"sv}, Format::Tiff, readTiffHeader, decodeTiff},
    {{"MM\0+"sv}, Format::Tiff, readTiffHeader, decodeTiff},
});

struct OtherFormat {
    Signature signature;
    std::string_view name;
    bool isImage = true;
};

constexpr std::array otherFormats = std::to_array<OtherFormat>({
    {{"????jP  "}, "a JPEG 2000 image"},
    {{"\xFF\x4F\xFF\x51"}, "a JPEG 2000 image"},
    {{"????ftypavif"}, "an AVIF image"},
    {{"????ftyphei"}, "a HEIF image"},
    {{"P5\n"}, "a PNM image"},
    {{"P6\n"}, "a PNM image"},
    {{"%PDF"}, "a PDF document", false},
    {{"\0\5\x16\7"sv}, "the attributes that macOS saves beside a file", false},
    {{"version https://git-lfs"}, "a Git LFS pointer", false},
});

/// Null if none matches.
template <class Entry, std::size_t Size>
const Entry* findIn(const std::array<Entry, Size>& table, Bytes file) {
    const auto found = std::ranges::find_if(table, [&](const Entry& entry) { return entry.signature.matches(file); });
    return found != table.end() ? &*found : nullptr;
}

std::string describeOther(Bytes file) {
    if (file.empty()) return "an empty file";
    if (const OtherFormat* const format = findIn(otherFormats, file)) return std::string{format->name};
    const auto first = std::ranges::find_if(file, [](std::uint8_t byte) { return byte > ' '; });
    if (first != file.end() && *first == '<') return "HTML or XML";
    std::string description = "a file that starts with the bytes";
    for (const std::uint8_t byte : file.first(std::min<std::size_t>(file.size(), 8))) {
        description += formatted(" {:02x}", byte);
    }
    return description;
}

const Codec& codecOf(Bytes file) {
    if (const Codec* const codec = findIn(codecs, file)) return *codec;
    throw std::runtime_error("expected a JPEG, PNG, WebP, BMP, GIF or TIFF image, and found " + describeOther(file));
}

/// For the formats whose libraries cannot decode a part.
void decodeAndCrop(const Codec& codec, Bytes file, const DecodeOptions& options, std::uint8_t* pixels) {
    const Header header = codec.readHeader(file);
    const std::int64_t channels = channelsOf(options.format);
    const std::size_t bytes = header.height * header.width * channels;
    const auto reservation = reserve(options, bytes);
    const auto whole = std::make_unique_for_overwrite<std::uint8_t[]>(bytes);
    codec.decode(file, options, whole.get());
    const kernels::Region region = *options.region;
    for (int row = region.top; row < region.bottom(); ++row) {
        pixels = std::copy_n(&whole[(row * header.width + region.left) * channels], region.width * channels, pixels);
    }
}

}  // namespace

Format formatOf(Bytes file) {
    return codecOf(file).format;
}

bool isJpeg(Bytes file) {
    const Codec* const codec = findIn(codecs, file);
    return codec != nullptr && codec->format == Format::Jpeg;
}

bool isImage(Bytes start) {
    const OtherFormat* const other = findIn(otherFormats, start);
    return findIn(codecs, start) != nullptr || (other != nullptr && other->isImage);
}

void checkSize(const Header& header, Bytes file, std::int64_t leastBytes) {
    if (header.height < 1 || header.width < 1) {
        throw std::runtime_error(formatted("the header claims {} by {} pixels", header.width, header.height));
    }
    if (header.height > mostPixels / header.width) {
        throw std::runtime_error(
            formatted("the image is {} by {}, and the limit is {} pixels", header.width, header.height, mostPixels));
    }
    if (std::cmp_less(file.size(), leastBytes)) {
        throw std::runtime_error(formatted("the header claims {} by {} pixels, which a file of {} bytes cannot hold",
                                           header.width, header.height, file.size()));
    }
}

void failToDecode(std::string_view format, std::string_view problem) {
    throw std::runtime_error(formatted("cannot decode the {}: {}", format, problem));
}

std::shared_ptr<void> reserve(const DecodeOptions& options, std::size_t bytes) {
    // Less is no more than the few rows that every decoder has.
    constexpr std::size_t leastCounted = std::size_t{64} << 10;
    return bytes >= leastCounted && options.reserve ? options.reserve(bytes) : nullptr;
}

Header readHeader(Bytes file) {
    return codecOf(file).readHeader(file);
}

void decode(Bytes file, const DecodeOptions& options, std::uint8_t* pixels) {
    const Codec& codec = codecOf(file);
    if (options.region && codec.format != Format::Jpeg) return decodeAndCrop(codec, file, options, pixels);
    codec.decode(file, options, pixels);
}

}  // namespace keel::image
