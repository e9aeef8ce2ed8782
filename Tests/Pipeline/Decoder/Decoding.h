#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "Support/Files.h"

namespace keel::test::decoding {

/// The values of `output_type`.
enum OutputType : std::uint8_t { Rgb, Bgr, Gray, YCbCr, AnyData };

/// How far nvJPEG may be from libjpeg. An H100's hardware gives the same bits. The CUDA back end can be one off in
/// each plane, and the conversion to RGB adds those up.
inline constexpr int nvjpegBound = 3;

inline std::filesystem::path folder() {
    return sourcePath("Tests/Data/Pipeline/Decoder");
}

inline std::string fixture(const std::string& name) {
    return readFile(folder() / name);
}

inline std::vector<std::string> imageNames() {
    std::vector<std::string> names;
    for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator{folder()}) {
        const std::string name = entry.path().filename().string();
        if (name.ends_with(".jpg") || name.ends_with(".png")) names.push_back(name);
    }
    std::ranges::sort(names);
    return names;
}

inline int largestDifference(const void* first, const void* second, std::size_t count) {
    const auto* const a = static_cast<const std::uint8_t*>(first);
    const auto* const b = static_cast<const std::uint8_t*>(second);
    int largest = 0;
    for (std::size_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(a[i] - b[i]));
    return largest;
}

}  // namespace keel::test::decoding
