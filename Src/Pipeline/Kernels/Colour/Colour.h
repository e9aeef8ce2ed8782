#pragma once

#include <cstdint>
#include <span>

#include "Compute/Arithmetic.h"
#include "Compute/KernelContext.h"
#include "Pipeline/Kernels/Batch/Region.h"
#include "Pipeline/Kernels/Batch/RoundedProduct.h"

// The last steps of decoding an image: from a JPEG's planes to interleaved pixels, and from RGB to video's YCbCr.
namespace keel::kernels {

/// A JPEG's Grey is its luma, and GreyOfRgb is made from its colours.
enum class ColourSpace : std::uint8_t { Rgb, Bgr, Grey, YCbCr, GreyOfRgb };

KEEL_HOST_DEVICE constexpr int channelsOf(ColourSpace space) {
    return space == ColourSpace::Grey || space == ColourSpace::GreyOfRgb ? 1 : 3;
}

/// BT.601's luma, rounded as Pillow rounds it.
KEEL_HOST_DEVICE inline std::uint8_t greyOf(int red, int green, int blue) {
    return static_cast<std::uint8_t>((19595 * red + 38470 * green + 7471 * blue + (1 << 15)) >> 16);
}

/// In place, to BT.601 with luma from 16 to 235.
KEEL_HOST_DEVICE inline void rgbToYCbCr(std::uint8_t* pixel) {
    const float red = pixel[0];
    const float green = pixel[1];
    const float blue = pixel[2];
    const auto mix = [&](float ofRed, float ofGreen, float ofBlue, float offset) {
        // A fused multiply-add would round a few colours differently from DALI.
        const float value =
            roundedProduct(ofRed, red) + roundedProduct(ofGreen, green) + roundedProduct(ofBlue, blue) + offset;
        return static_cast<std::uint8_t>(value + 0.5F);  // NOLINT(bugprone-incorrect-roundings): it is at least 16.
    };
    pixel[0] = mix(0.25678823529F, 0.50412941176F, 0.09790588235F, 16);
    pixel[1] = mix(-0.14822289945F, -0.29099278682F, 0.43921568627F, 128);
    pixel[2] = mix(0.43921568627F, -0.36778831435F, -0.07142737192F, 128);
}

/// The samples of chroma to decode on each side of a region, so that it has the pixels of the whole image. Upsampling
/// blends in one neighbour, but only in a row of at least three.
inline constexpr int chromaMargin = 2;

/// A JPEG's full-range planes on the GPU, and where its pixels go. Unless those are Grey, rows are aligned and padded
/// to 8 bytes.
struct PlanarImage {
    const std::uint8_t* luma = nullptr;
    const std::uint8_t* blue = nullptr;  ///< Null, like `red`, for a grey image.
    const std::uint8_t* red = nullptr;
    std::uint8_t* pixels = nullptr;
    // Of the planes, in pixels.
    int height = 0;
    int width = 0;
    Region wanted;
    int lumaPitch = 0;
    int chromaPitch = 0;
    // How many pixels share a sample of chroma.
    int chromaAcross = 1;
    int chromaDown = 1;
    ColourSpace space = ColourSpace::Rgb;  ///< Of the pixels. Grey copies the luma.
    std::int64_t firstTask = 0;            ///< interleavePlanes sets it.
};

/// Upsamples chroma and converts colours to the same bits as libjpeg does, in one launch.
void interleavePlanes(const KernelContext& context, std::span<PlanarImage> images);

}  // namespace keel::kernels
