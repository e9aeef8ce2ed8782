#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "Compute/KernelContext.h"

// Histogram equalization, as OpenCV defines it: count each channel's levels, turn the counts into a table, and look up.
namespace keel::kernels {

inline constexpr int byteLevels = 256;
using LevelCount = unsigned long long;  // The type of CUDA's atomicAdd.

/// Pixels whose channels are equalized apart. It is the job of the last step, whose item is a pixel.
struct EqualizedImage {
    static constexpr int itemsPerThread = 4;

    const std::uint8_t* from;
    std::uint8_t* to;
    std::int64_t items;
    std::int64_t channels;

    // The launch sets these. Each has `byteLevels` entries for each channel.

    LevelCount* counts = nullptr;
    const std::uint8_t* tables = nullptr;

    KEEL_HOST_DEVICE void operator()(std::int64_t pixel) const {
        for (std::int64_t channel = 0; channel < channels; ++channel) {
            to[pixel * channels + channel] = tables[channel * byteLevels + from[pixel * channels + channel]];
        }
    }
};

/// The job of the second step, whose item is a channel of any image.
struct EqualizedTables {
    static constexpr int itemsPerThread = 1;

    const LevelCount* counts;
    std::uint8_t* tables;
    std::int64_t items;

    /// The darkest level becomes 0 and the brightest 255, unless they are the same.
    KEEL_HOST_DEVICE void operator()(std::int64_t channel) const {
        const LevelCount* __restrict const own = counts + channel * byteLevels;
        std::uint8_t* __restrict const table = tables + channel * byteLevels;
        LevelCount darkest = 0;
        LevelCount total = 0;
        for (int level = 0; level < byteLevels; ++level) {
            if (total == 0) darkest = own[level];
            total += own[level];
        }
        const float scale = total == darkest ? 0 : (byteLevels - 1) / static_cast<float>(total - darkest);
        LevelCount sum = 0;
        for (int level = 0; level < byteLevels; ++level) {
            sum += own[level];
            const float spread = rintf(static_cast<float>(sum > darkest ? sum - darkest : 0) * scale);
            table[level] = static_cast<std::uint8_t>(total == darkest ? level : static_cast<int>(spread));
        }
    }
};

/// No image may be empty.
void equalize(const KernelContext& context, std::vector<EqualizedImage> images);

/// The first step. The images' counts lie one after another, and are this many channels' in all.
void countLevelsOnGpu(const KernelContext& context, const std::vector<EqualizedImage>& images, std::int64_t channels);

}  // namespace keel::kernels
