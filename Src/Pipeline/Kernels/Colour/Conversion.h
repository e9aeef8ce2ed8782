#pragma once

#include <cstdint>
#include <span>

#include "Kernels/Queues.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Kernels/Colour/Colour.h"

// Converts uint8 pixels between RGB, BGR, grey and video's YCbCr. Both devices give the bits of DALI's CPU.
namespace keel::kernels {

/// Pixels that lie back to back.
struct PixelRun {
    const std::uint8_t* from = nullptr;
    std::uint8_t* to = nullptr;
    std::int64_t pixels = 0;
    std::int64_t firstTask = 0;  ///< A launch sets it.
};

struct ColourConversion {
    ColourSpace from = ColourSpace::Rgb;
    ColourSpace to = ColourSpace::Rgb;
    std::span<PixelRun> runs;

    /// Returns how many there are.
    std::int64_t assignTasks(std::int64_t pixelsInTask) const {
        std::int64_t tasks = 0;
        for (PixelRun& run : runs) {
            run.firstTask = tasks;
            tasks += ceilDiv(run.pixels, pixelsInTask);
        }
        return tasks;
    }
};

void launch(const CudaQueue& queue, Scratchpad& scratchpad, const ColourConversion& conversion);
void launch(ThreadPool& threads, const ColourConversion& conversion);

template <ColourSpace From, ColourSpace To>
KEEL_HOST_DEVICE void convertPixel(const std::uint8_t* from, std::uint8_t* to) {
    using enum ColourSpace;
    constexpr float lumaRange = 219;
    const auto rounded = [](float level) { return convertElement<std::uint8_t>(level); };
    if constexpr (From == To) {
        for (int i = 0; i < channelsOf(From); ++i) to[i] = from[i];
    } else if constexpr (From == Grey && To == YCbCr) {
        to[0] = rounded(roundedProduct(static_cast<float>(from[0]), lumaRange / 255) + 16);
        to[1] = to[2] = 128;
    } else if constexpr (From == Grey) {
        to[0] = to[1] = to[2] = from[0];
    } else if constexpr (From == YCbCr) {
        const float luma = roundedProduct(static_cast<float>(from[0] - 16), 255 / lumaRange);
        if constexpr (To == Grey) {
            to[0] = rounded(luma);
        } else {
            const auto blue = static_cast<float>(from[1] - 128);
            const auto red = static_cast<float>(from[2] - 128);
            to[To == Rgb ? 0 : 2] = rounded(luma + roundedProduct(1.5960267848F, red));
            to[1] = rounded(luma - roundedProduct(0.39176228842F, blue) - roundedProduct(0.81296764538F, red));
            to[To == Rgb ? 2 : 0] = rounded(luma + roundedProduct(2.0172321417F, blue));
        }
    } else {
        std::uint8_t rgb[]{from[From == Rgb ? 0 : 2], from[1], from[From == Rgb ? 2 : 0]};
        if constexpr (To == Grey) {
            // BT.601's luma with OpenCV's 15 bits of fraction, where greyOf has Pillow's 16.
            to[0] = static_cast<std::uint8_t>((9798 * rgb[0] + 19235 * rgb[1] + 3735 * rgb[2] + (1 << 14)) >> 15);
        } else {
            if constexpr (To == YCbCr) rgbToYCbCr(rgb);
            for (int i = 0; i < 3; ++i) to[i] = rgb[To == Bgr ? 2 - i : i];
        }
    }
}

/// Calls body.template operator()<From, To>() with the conversion's spaces.
template <class Body>
void withSpacesOf(const ColourConversion& conversion, const Body& body) {
    const auto with = [](ColourSpace space, const auto& inner) {
        switch (space) {
            case ColourSpace::Rgb: return inner.template operator()<ColourSpace::Rgb>();
            case ColourSpace::Bgr: return inner.template operator()<ColourSpace::Bgr>();
            case ColourSpace::YCbCr: return inner.template operator()<ColourSpace::YCbCr>();
            default: return inner.template operator()<ColourSpace::Grey>();
        }
    };
    with(conversion.from, [&]<ColourSpace From>() {
        with(conversion.to, [&]<ColourSpace To>() { body.template operator()<From, To>(); });
    });
}

}  // namespace keel::kernels
