#pragma once

#include <turbojpeg.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Files.h"

namespace keel::test::decoding {

/// The values of `output_type`.
enum OutputType : std::uint8_t { Rgb, Bgr, Gray, YCbCr, AnyData };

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

/// One image of noise and flat patches, coded in many ways. Codes of its own, at a high quality, have many lengths.
inline std::vector<std::string> recodedJpegs() {
    constexpr int width = 333;
    constexpr int height = 250;
    std::mt19937 random{5};
    std::vector<std::uint8_t> pixels(std::size_t{3} * width * height);
    for (std::size_t i = 0; i < pixels.size(); ++i) {
        const std::size_t patch = i / 3 % width / 40 + i / 3 / width / 30;
        pixels[i] = static_cast<std::uint8_t>(37 * patch + random() % (1U << patch % 9));
    }
    std::vector<std::string> files;
    for (const int quality : {5, 75, 100}) {
        for (const int restartUnits : {0, 1, 7, 500}) {
            for (const int sampling : {TJSAMP_420, TJSAMP_444, TJSAMP_GRAY}) {
                const std::unique_ptr<void, void (*)(void*)> coder{tj3Init(TJINIT_COMPRESS), tj3Destroy};
                tj3Set(coder.get(), TJPARAM_QUALITY, quality);
                tj3Set(coder.get(), TJPARAM_SUBSAMP, sampling);
                tj3Set(coder.get(), TJPARAM_RESTARTBLOCKS, restartUnits);
                tj3Set(coder.get(), TJPARAM_OPTIMIZE, static_cast<int>(files.size() % 2));
                tj3Set(coder.get(), TJPARAM_NOREALLOC, 1);
                std::size_t size = tj3JPEGBufSize(width, height, sampling);
                std::string& file = files.emplace_back(size, '\0');
                auto* bytes = reinterpret_cast<unsigned char*>(file.data());
                if (tj3Compress8(coder.get(), pixels.data(), width, 0, height, TJPF_RGB, &bytes, &size) != 0)
                    throw std::runtime_error(tj3GetErrorStr(coder.get()));
                file.resize(size);
            }
        }
    }
    return files;
}

inline int largestDifference(const void* first, const void* second, std::size_t count) {
    const auto* const a = static_cast<const std::uint8_t*>(first);
    const auto* const b = static_cast<const std::uint8_t*>(second);
    int largest = 0;
    for (std::size_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(a[i] - b[i]));
    return largest;
}

}  // namespace keel::test::decoding
