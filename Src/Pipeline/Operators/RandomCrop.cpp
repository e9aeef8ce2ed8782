#include "Pipeline/Operators/RandomCrop.h"

#include <algorithm>
#include <cmath>

namespace keel::pipeline {
namespace {

double wholePixels(float length) {
    return std::max(1.F, std::floor(length));
}

}  // namespace

/// In whole pixels.
struct RandomCrop::Size {
    double height;
    double width;

    double area() const { return height * width; }
    float aspect() const { return static_cast<float>(width / height); }
};

RandomCrop::Range::Range(const OperatorSetup& setup, std::string_view name, std::array<float, 2> fallback) {
    const auto given = setup.has(name) ? pairOf(name, setup.reals(name)) : fallback;
    low = given[0];
    high = given[1];
    if (!(low >= 0 && low <= high && high > 0 && std::isfinite(high))) {
        OperatorSetup::refuse(name, formatted("is [{}, {}]; expected a positive range, low end first", low, high));
    }
}

std::vector<Parameter> RandomCrop::parameters() {
    using enum Parameter::Kind;
    return {{"random_area", Reals}, {"random_aspect_ratio", Reals}, {"num_attempts", Integer}};
}

RandomCrop::RandomCrop(const OperatorSetup& setup)
    : area_(setup, "random_area", {0.08F, 1}),
      aspect_(setup, "random_aspect_ratio", {3.F / 4, 4.F / 3}),
      attempts_(setup.integer("num_attempts", 10)) {
    constexpr int mostAttempts = 1'000'000;
    if (aspect_.low == 0) OperatorSetup::refuse("random_aspect_ratio", "starts at 0; expected a positive range");
    if (attempts_ < 0 || attempts_ > mostAttempts) {
        OperatorSetup::refuse("num_attempts", formatted("is {}; expected 0 to {}", attempts_, mostAttempts));
    }
}

kernels::Region RandomCrop::draw(Draws draws, int height, int width) const {
    const Size size = drawSize(draws, {static_cast<double>(height), static_cast<double>(width)});
    kernels::Region region{.height = std::min(static_cast<int>(size.height), height),
                           .width = std::min(static_cast<int>(size.width), width)};
    region.top = static_cast<int>(draws.below(height - region.height + 1));
    region.left = static_cast<int>(draws.below(width - region.width + 1));
    return region;
}

RandomCrop::Size RandomCrop::drawSize(Draws& draws, Size image) const {
    Size largest = image;
    if (image.aspect() > aspect_.high) largest.width = wholePixels(static_cast<float>(image.height) * aspect_.high);
    if (image.aspect() < aspect_.low) largest.height = wholePixels(static_cast<float>(image.width) * (1 / aspect_.low));
    if (largest.area() < area_.low * image.area()) return largest;

    for (std::int64_t attempt = 0; attempt < attempts_; ++attempt) {
        const double area = image.area() * std::lerp(area_.low, area_.high, draws.fraction());
        const double aspect = std::exp(std::lerp(std::log(aspect_.low), std::log(aspect_.high), draws.fraction()));
        const Size crop{std::max(1., std::round(std::sqrt(area / aspect))),
                        std::max(1., std::round(std::sqrt(area * aspect)))};
        if (crop.height <= image.height && crop.width <= image.width && aspect_.contains(crop.aspect())) return crop;
    }

    const double scale = std::sqrt(std::min(1., area_.high * image.area() / largest.area()));
    return {wholePixels(static_cast<float>(largest.height * scale)),
            wholePixels(static_cast<float>(largest.width * scale))};
}

}  // namespace keel::pipeline
