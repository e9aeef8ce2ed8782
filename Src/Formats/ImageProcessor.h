#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "Formats/JsonValue.h"

namespace keel::formats {

/// Height and width.
using ImageSize = std::array<std::int64_t, 2>;

/// What a folder's image processor does in transformers: it resizes, crops the centre, and then normalizes.
class ImageProcessor {
public:
    static bool isIn(const std::filesystem::path& folder);

    /// `usualClass`, such as "ViT", stands in if the folder names none. Throws std::runtime_error, naming the key, for
    /// a setting that Keel cannot follow.
    ImageProcessor(const std::filesystem::path& folder, std::string_view usualClass);

    /// Where only the shortest edge is fixed, that of a square image. Nothing if images are left as they are.
    std::optional<ImageSize> resultSize() const;
    /// Throws the same if no image would end with this size.
    void requireResult(ImageSize wanted) const;

    /// A pixel of 0 to 255 becomes (pixel * factor - mean) / deviation.
    struct Normalization {
        double factor = 1;
        std::vector<double> means;
        std::vector<double> deviations;
    };
    Normalization normalization(std::int64_t channels) const;

    std::int64_t resample = 0;  ///< Pillow's number for the filter.
    std::optional<std::int64_t> shortestEdge;
    std::optional<ImageSize> size;  ///< In the place of a shortest edge.
    std::optional<ImageSize> crop;

private:
    struct Defaults;
    static const Defaults& defaultsFor(const JsonValue& settings, std::string_view usualClass);
    void readResize();
    void readCropFraction();

    JsonValue settings_;
    const Defaults* defaults_;
    std::string_view cropKey_ = "crop_size";
};

}  // namespace keel::formats
