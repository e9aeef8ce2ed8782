#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace keel::formats {

/// Of a JSON file or a vocab.txt. Gemma 3's tokenizer.json, among the largest, has an eighth of this.
inline constexpr std::uint64_t maxDescriptionBytes = std::uint64_t{256} << 20;

/// As readTextFile, for a file of at most `maxBytes`.
std::string readText(const std::filesystem::path& path, std::uint64_t maxBytes);

}  // namespace keel::formats
