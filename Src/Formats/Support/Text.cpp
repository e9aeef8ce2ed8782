#include "Formats/Support/Text.h"

#include <simdutf.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <string_view>

#include "Formats/Support/File.h"
#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

std::string fromUtf16(const std::filesystem::path& path, std::string_view bytes, bool isBigEndian) {
    if (bytes.size() % 2 != 0) fail(path, "is UTF-16 that ends in the middle of a character");
    const std::span units{reinterpret_cast<const char16_t*>(bytes.data()), bytes.size() / 2};
    std::string text(3 * units.size(), '\0');
    const simdutf::result result =
        isBigEndian ? simdutf::convert_utf16be_to_utf8_with_errors(units.data(), units.size(), text.data())
                    : simdutf::convert_utf16le_to_utf8_with_errors(units.data(), units.size(), text.data());
    if (result.error != simdutf::SUCCESS) fail(path, "is not valid UTF-16 at byte " + std::to_string(2 * result.count));
    text.resize(result.count);
    return text;
}

}  // namespace

std::string readText(const std::filesystem::path& path, std::uint64_t maxBytes) {
    std::string text = File{path}.readToEnd(maxBytes);
    const simdutf::encoding_type marked = simdutf::BOM::check_bom(text.data(), text.size());
    if (marked == simdutf::UTF32_LE || marked == simdutf::UTF32_BE) fail(path, "is UTF-32; save it as UTF-8");
    if (marked == simdutf::UTF16_LE || marked == simdutf::UTF16_BE)
        text = fromUtf16(path, text, marked == simdutf::UTF16_BE);

    if (const std::size_t nul = text.find('\0'); nul != std::string::npos) {
        const std::string line = std::to_string(1 + std::count(text.data(), &text[nul], '\n'));
        fail(path, "line " + line + " has a NUL byte; if the file is UTF-16 with no byte order mark, save it as UTF-8");
    }
    if (const auto offset = findInvalidUtf8(text)) {
        const bool endsEarly = *offset + unfinishedUtf8(text) == text.size();
        fail(path, "is not valid UTF-8 at byte " + std::to_string(*offset) +
                       (endsEarly ? "; it is cut off, or else in another encoding" : "; save it as UTF-8"));
    }
    if (constexpr std::string_view mark = "\uFEFF"; text.starts_with(mark)) text.erase(0, mark.size());
    return text;
}

}  // namespace keel::formats
