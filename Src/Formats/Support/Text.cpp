#include "Formats/Support/Text.h"

#include <simdutf.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <string_view>

#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

constexpr std::size_t pieceBytes = std::size_t{64} << 10;
/// Of a byte order mark, and of a character in any encoding.
constexpr std::size_t longestUnit = 4;

}  // namespace

bool TextStream::appendTo(std::string& text) {
    const bool hasMore = file_.appendTo(bytes_, pieceBytes) > 0;
    if (encoding_ == Encoding::Unknown) {
        if (hasMore && bytes_.size() < longestUnit && asciiLength(bytes_) == 0) return true;
        readByteOrderMark();
    }
    const std::size_t start = text.size();
    const bool isUtf8 = encoding_ == Encoding::Utf8;
    const std::size_t used = isUtf8 ? appendUtf8(text) : appendUtf16(text);
    bytes_.erase(0, used);
    offset_ += used;

    const std::size_t nul = text.find('\0', start);
    const std::string_view good = std::string_view{text}.substr(start, nul - start);
    lineFeeds_ += std::ranges::count(good, '\n');
    if (lineFeeds_ == 0) returns_ += std::ranges::count(good, '\r');
    if (nul != std::string::npos)
        failOnLine("has a NUL byte; if any of the file is UTF-16 with no byte order mark, save it as UTF-8");
    if (bytes_.size() < (hasMore ? longestUnit : 1)) return hasMore;

    const std::string place = " at byte " + std::to_string(offset_);
    if (!isUtf8) {
        failOnLine(bytes_.size() < longestUnit ? "is UTF-16 that ends in the middle of a character"
                                               : "is not valid UTF-16" + place);
    }
    const bool endsEarly = unfinishedUtf8(bytes_) == bytes_.size();
    failOnLine("is not valid UTF-8" + place +
               (endsEarly ? "; the file is cut off, or else in another encoding" : "; save the file as UTF-8"));
}

void TextStream::readByteOrderMark() {
    const simdutf::encoding_type marked = simdutf::BOM::check_bom(bytes_.data(), bytes_.size());
    switch (marked) {
        case simdutf::UTF32_LE:
        case simdutf::UTF32_BE: fail(file_.path(), "is UTF-32; save it as UTF-8");
        case simdutf::UTF16_LE: encoding_ = Encoding::Utf16Le; break;
        case simdutf::UTF16_BE: encoding_ = Encoding::Utf16Be; break;
        default: encoding_ = Encoding::Utf8;
    }
    offset_ = simdutf::BOM::bom_byte_size(marked);
    bytes_.erase(0, offset_);
}

std::size_t TextStream::appendUtf8(std::string& text) const {
    const std::size_t valid = findInvalidUtf8(bytes_).value_or(bytes_.size());
    text.append(bytes_, 0, valid);
    return valid;
}

std::size_t TextStream::appendUtf16(std::string& text) const {
    const auto* const units = reinterpret_cast<const char16_t*>(bytes_.data());
    const bool isBig = encoding_ == Encoding::Utf16Be;
    const std::size_t valid = (isBig ? simdutf::validate_utf16be_with_errors(units, bytes_.size() / 2)
                                     : simdutf::validate_utf16le_with_errors(units, bytes_.size() / 2))
                                  .count;
    const std::size_t start = text.size();
    text.resize(start + 3 * valid);
    text.resize(start + (isBig ? simdutf::convert_valid_utf16be_to_utf8(units, valid, &text[start])
                               : simdutf::convert_valid_utf16le_to_utf8(units, valid, &text[start])));
    return 2 * valid;
}

void TextStream::failOnLine(const std::string& problem) const {
    fail(file_.path(), "line " + std::to_string(1 + (lineFeeds_ > 0 ? lineFeeds_ : returns_)) + " " + problem);
}

std::string readText(const std::filesystem::path& path, std::uint64_t maxBytes) {
    TextStream stream{path};
    stream.file().requireAtMost(maxBytes);
    std::string text;
    while (stream.appendTo(text)) stream.file().requireAtMost(maxBytes, stream.bytesRead());
    return text;
}

void writeText(const std::filesystem::path& path, std::string_view text) {
    PendingFile file{path};
    file.append(std::as_bytes(std::span{text}));
    file.commit();
}

}  // namespace keel::formats
