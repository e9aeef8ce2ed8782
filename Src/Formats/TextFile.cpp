module;

#include <cstdint>
#include <filesystem>
#include <string>

#include "Formats/Support/Text.h"

module Keel.Formats;

namespace keel {

std::string readTextFile(const std::filesystem::path& path) {
    constexpr std::uint64_t maxTextBytes = std::uint64_t{4} << 30;
    return formats::readText(path, maxTextBytes);
}

}  // namespace keel
