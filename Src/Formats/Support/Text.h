#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "Formats/Support/File.h"

namespace keel::formats {

/// Of a JSON file or a vocab.txt. Gemma 3's tokenizer.json, among the largest, has an eighth of this.
inline constexpr std::uint64_t maxDescriptionBytes = std::uint64_t{256} << 20;

/// The text of a file or pipe, a piece at a time, by the rules of readTextFile.
class TextStream {
public:
    explicit TextStream(const std::filesystem::path& path) : file_(path) {}

    const File& file() const noexcept { return file_; }
    std::uint64_t bytesRead() const noexcept { return offset_ + bytes_.size(); }
    /// Appends the next piece, in whole characters of UTF-8. Returns false if that was the last.
    bool appendTo(std::string& text);

private:
    enum class Encoding : std::uint8_t { Unknown, Utf8, Utf16Le, Utf16Be };

    void readByteOrderMark();
    /// These append the valid characters that the bytes start with, and return how many bytes those were.
    std::size_t appendUtf8(std::string& text) const;
    std::size_t appendUtf16(std::string& text) const;
    [[noreturn]] void failOnLine(const std::string& problem) const;

    File file_;
    Encoding encoding_ = Encoding::Unknown;
    std::string bytes_;         ///< Read, and not yet text.
    std::uint64_t offset_ = 0;  ///< Of those in the file.
    std::uint64_t lineFeeds_ = 0;
    std::uint64_t returns_ = 0;  ///< Only a file with no LF numbers its lines by these.
};

/// As readTextFile, for a file of at most `maxBytes`.
std::string readText(const std::filesystem::path& path, std::uint64_t maxBytes);

/// The file appears whole or not at all.
void writeText(const std::filesystem::path& path, std::string_view text);

}  // namespace keel::formats
