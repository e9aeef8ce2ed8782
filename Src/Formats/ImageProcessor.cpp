#include "Formats/ImageProcessor.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "Common/Format.h"
#include "Formats/Limits.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"

namespace keel::formats {

/// The processors differ mostly in what they take for a missing key.
struct ImageProcessor::Defaults {
    std::string_view name;
    std::int64_t edge = 224;
    bool isSquare = true;  ///< Otherwise a lone number is the shortest edge.
    std::int64_t resample = 2;
    std::optional<std::int64_t> cropEdge;  ///< If it crops.
    bool hasCropFraction = false;
    std::vector<double> means{0.5};
    std::vector<double> deviations{0.5};
};

namespace {

/// Within these, nothing that is derived from the file's numbers leaves the range of fp32.
constexpr double smallestFactor = 1e-12;
constexpr double largestNumber = 1e12;

JsonValue nestedSettingsIn(const std::filesystem::path& folder) {
    return readJsonIfListed(folder / "processor_config.json").optional("image_processor");
}

JsonValue settingsIn(const std::filesystem::path& folder) {
    const JsonValue nested = nestedSettingsIn(folder);
    return nested.exists() ? nested : readJson(folder / "preprocessor_config.json");
}

/// Null turns a setting off, and does not bring back its default.
bool isOn(const JsonValue& settings, std::string_view key, bool usually) {
    return settings.optional(key).boolean(usually && !settings[key].exists());
}

/// Without `usualEdge` the size is required.
ImageSize sizeOf(const JsonValue& size, std::optional<std::int64_t> usualEdge) {
    if (size.isArray()) {
        const std::vector<JsonValue> edges = size.elements();
        if (edges.size() != 2) size.expected("a height and a width");
        return {edges[0].integer(1, maxImageSide), edges[1].integer(1, maxImageSide)};
    }
    if (!size.isObject()) {
        const std::int64_t edge = size.integer(1, maxImageSide, usualEdge);
        return {edge, edge};
    }
    for (const auto& [key, value] : size.members()) {
        if (key != "height" && key != "width" && value.isTruthy()) value.unsupported("give a height and a width");
    }
    return {size["height"].integer(1, maxImageSide), size["width"].integer(1, maxImageSide)};
}

/// One number serves all channels.
std::vector<double> perChannel(const JsonValue& key, double least, std::vector<double> values, std::size_t channels) {
    if (key.isArray()) {
        values.clear();
        for (const JsonValue& value : key.elements()) values.push_back(value.number(least, largestNumber));
    } else if (key.exists() || values.size() == 1) {
        values = std::vector(channels, key.number(least, largestNumber, values.front()));
    }
    if (values.size() != channels)
        key.expected(formatted("a number for each of the model's channels, which are {}", channels));
    return values;
}

}  // namespace

const ImageProcessor::Defaults& ImageProcessor::defaultsFor(const JsonValue& settings, std::string_view usualClass) {
    static const std::vector<Defaults> classes{
        {.name = "ViT"},
        {.name = "DeiT", .edge = 256, .resample = 3, .cropEdge = 224},
        {.name = "ConvNext", .edge = 384, .isSquare = false, .resample = 3, .hasCropFraction = true},
        {.name = "Bit",
         .isSquare = false,
         .resample = 3,
         .cropEdge = 224,
         .means = {0.48145466, 0.4578275, 0.40821073},
         .deviations = {0.26862954, 0.26130258, 0.27577711}}};
    const JsonValue type =
        settings.optional("image_processor_type").orElse(settings.optional("feature_extractor_type"));
    if (const JsonValue code = settings.optional("auto_map"); !type.exists() && code.isTruthy()) {
        code.unsupported("it does not run a folder's own code");
    }
    const std::string name = type.exists() ? std::string{type.text()} : formatted("{}ImageProcessor", usualClass);
    for (const Defaults& defaults : classes) {
        for (const char* kind : {"ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor"}) {
            if (name == std::string{defaults.name} + kind) return defaults;
        }
    }
    type.unsupported("it has the image processors of ViT, DeiT, ConvNext and Bit");
}

bool ImageProcessor::isIn(const std::filesystem::path& folder) {
    return isListed(folder / "preprocessor_config.json") || nestedSettingsIn(folder).exists();
}

ImageProcessor::ImageProcessor(const std::filesystem::path& folder, std::string_view usualClass)
    : settings_(settingsIn(folder)), defaults_(&defaultsFor(settings_, usualClass)) {
    if (const JsonValue pad = settings_["do_pad"]; pad.isTruthy()) pad.unsupported();
    if (const JsonValue format = settings_.optional("input_data_format");
        format.text("channels_last") != "channels_last") {
        format.unsupported();
    }
    if (isOn(settings_, "do_resize", true)) {
        readResize();
        if (defaults_->hasCropFraction) readCropFraction();
    }
    if (isOn(settings_, "do_center_crop", defaults_->cropEdge.has_value())) {
        if (crop) settings_["do_center_crop"].unsupported("crop_pct crops already");
        crop = sizeOf(settings_["crop_size"], defaults_->cropEdge);
    }
}

void ImageProcessor::readResize() {
    resample = settings_["resample"].integer(0, 5, defaults_->resample);
    const JsonValue key = settings_["size"];
    const bool isSquare =
        key.exists() ? isOn(settings_, "default_to_square", defaults_->isSquare) : defaults_->isSquare;
    if (key.isObject() && key.optional("shortest_edge").exists()) {
        if (const JsonValue limit = key.optional("longest_edge"); limit.exists()) limit.unsupported();
        shortestEdge = key["shortest_edge"].integer(1, maxImageSide);
    } else if (key.isObject() || key.isArray() || isSquare) {
        size = sizeOf(key, defaults_->edge);
    } else {
        shortestEdge = key.integer(1, maxImageSide, defaults_->edge);
    }
}

/// ConvNeXt's rule, which ResNet follows: a small result is cropped from a larger one, and a large one is stretched.
void ImageProcessor::readCropFraction() {
    constexpr std::int64_t leastStretchedEdge = 384;
    if (!shortestEdge) settings_["size"].expected("a shortest edge");
    const std::int64_t edge = *std::exchange(shortestEdge, std::nullopt);
    if (edge >= leastStretchedEdge) {
        size = {edge, edge};
        return;
    }
    const auto side = static_cast<double>(edge);
    const double fraction = settings_["crop_pct"].number(side / maxImageSide, side, 0.875);
    shortestEdge = static_cast<std::int64_t>(side / fraction);
    crop = {edge, edge};
    cropKey_ = "size";
}

std::optional<ImageSize> ImageProcessor::resultSize() const {
    if (crop) return crop;
    return shortestEdge ? ImageSize{*shortestEdge, *shortestEdge} : size;
}

void ImageProcessor::requireResult(ImageSize wanted) const {
    const JsonValue key = settings_[crop ? cropKey_ : "size"];
    const char* const gives = key.exists() ? "gives" : "is missing, which means";
    if (const std::optional<ImageSize> found = crop ? crop : size; found && *found != wanted) {
        key.fail(formatted("{} a height of {} and a width of {}, but the model takes {} and {}", gives, (*found)[0],
                           (*found)[1], wanted[0], wanted[1]));
    }
    if (!crop && shortestEdge && *shortestEdge != std::ranges::min(wanted)) {
        key.fail(formatted("{} a shortest edge of {}, but the model takes a height of {} and a width of {}", gives,
                           *shortestEdge, wanted[0], wanted[1]));
    }
}

ImageProcessor::Normalization ImageProcessor::normalization(std::int64_t channels) const {
    Normalization result{.means = std::vector<double>(channels, 0), .deviations = std::vector<double>(channels, 1)};
    if (isOn(settings_, "do_rescale", true))
        result.factor = settings_["rescale_factor"].number(smallestFactor, largestNumber, 1. / 255);
    if (isOn(settings_, "do_normalize", true)) {
        result.means = perChannel(settings_["image_mean"], -largestNumber, defaults_->means, channels);
        result.deviations = perChannel(settings_["image_std"], smallestFactor, defaults_->deviations, channels);
    }
    return result;
}

}  // namespace keel::formats
