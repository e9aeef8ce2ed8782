#include "Formats/Support/Text.h"

#include <cstddef>
#include <string_view>

#include "Formats/Support/File.h"
#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

using namespace std::string_view_literals;

std::string fromUtf16(const std::filesystem::path& path, std::string_view bytes) {
    const std::size_t highByte = bytes.starts_with("\xFE") ? 0 : 1;
    const auto unitAt = [&](std::size_t offset) -> char32_t {
        if (offset + 2 > bytes.size()) fail(path, "is UTF-16 that ends in the middle of a character");
        return static_cast<unsigned char>(bytes[offset + highByte]) << 8 |
               static_cast<unsigned char>(bytes[offset + 1 - highByte]);
    };
    const auto isLeading = [](char32_t unit) { return (unit & 0xFC00) == 0xD800; };
    const auto isTrailing = [](char32_t unit) { return (unit & 0xFC00) == 0xDC00; };

    std::string text;
    for (std::size_t offset = 2; offset < bytes.size(); offset += 2) {
        char32_t code = unitAt(offset);
        if (isLeading(code) && isTrailing(unitAt(offset + 2))) {
            offset += 2;
            code = 0x10000 + ((code & 0x3FF) << 10 | (unitAt(offset) & 0x3FF));
        } else if (isLeading(code) || isTrailing(code)) {
            fail(path, "is not valid UTF-16 at byte " + std::to_string(offset));
        }
        appendUtf8(text, code);
    }
    return text;
}

/// Latin text in UTF-16 is also valid UTF-8, with every other byte zero.
bool looksLikeUtf16(std::string_view bytes) {
    if (bytes.size() < 4 || bytes.size() % 2 != 0) return false;
    const auto isZero = [&](std::size_t offset) { return bytes[offset] == '\0'; };
    return isZero(0) != isZero(1) && isZero(0) == isZero(2) && isZero(1) == isZero(3);
}

}  // namespace

std::string readText(const std::filesystem::path& path, std::uint64_t maxBytes) {
    std::string bytes = File{path}.readToEnd(maxBytes);
    if (bytes.starts_with("\xFF\xFE\0\0"sv) || bytes.starts_with("\0\0\xFE\xFF"sv)) {
        fail(path, "is UTF-32; save it as UTF-8");
    }
    if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) return fromUtf16(path, bytes);
    if (looksLikeUtf16(bytes)) fail(path, "looks like UTF-16 with no byte order mark; save it as UTF-8");
    if (const auto offset = findInvalidUtf8(bytes)) {
        const bool endsEarly = *offset + unfinishedUtf8(bytes) == bytes.size();
        fail(path, "is not valid UTF-8 at byte " + std::to_string(*offset) +
                       (endsEarly ? "; it is cut off, or else in another encoding" : "; save it as UTF-8"));
    }
    if (constexpr auto mark = "\uFEFF"sv; bytes.starts_with(mark)) bytes.erase(0, mark.size());
    return bytes;
}

}  // namespace keel::formats
