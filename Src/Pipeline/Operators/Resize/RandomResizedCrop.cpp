#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "Common/Format.h"
#include "Pipeline/Kernels/Resize/Resample.h"
#include "Pipeline/Operators/Draws.h"
#include "Pipeline/Operators/Resize/Resampler.h"

namespace keel::pipeline {
namespace {

/// One value serves for both.
template <class T>
std::array<T, 2> pairOf(std::string_view name, const std::vector<T>& values) {
    if (values.empty() || values.size() > 2) {
        OperatorSetup::refuse(name, formatted("needs one or two values, found {}", values.size()));
    }
    return {values.front(), values.back()};
}

struct Range {
    float low;
    float high;

    Range(const OperatorSetup& setup, std::string_view name, std::array<float, 2> fallback) {
        const auto given = setup.has(name) ? pairOf(name, setup.reals(name)) : fallback;
        low = given[0];
        high = given[1];
        if (!(low >= 0 && low <= high && high > 0 && std::isfinite(high))) {
            OperatorSetup::refuse(name, formatted("is [{}, {}]; expected a positive range, low end first", low, high));
        }
    }

    bool contains(float value) const { return value >= low && value <= high; }
};

/// In whole pixels.
struct Size {
    double height;
    double width;

    double area() const { return height * width; }
    float aspect() const { return static_cast<float>(width / height); }
};

double wholePixels(float length) {
    return std::max(1.F, std::floor(length));
}

class RandomResizedCrop final : public Resampler {
public:
    explicit RandomResizedCrop(const OperatorSetup& setup)
        : Resampler(setup),
          size_(pairOf("size", setup.integers("size"))),
          area_(setup, "random_area", {0.08F, 1}),
          aspect_(setup, "random_aspect_ratio", {3.F / 4, 4.F / 3}),
          attempts_(setup.integer("num_attempts", 10)) {
        constexpr int largest = kernels::largestResampledExtent;
        constexpr int mostAttempts = 1'000'000;
        for (const std::int64_t extent : size_) {
            if (extent < 1 || extent > largest) {
                OperatorSetup::refuse("size", formatted("has {}; expected 1 to {}", extent, largest));
            }
        }
        if (aspect_.low == 0) OperatorSetup::refuse("random_aspect_ratio", "starts at 0; expected a positive range");
        if (attempts_ < 0 || attempts_ > mostAttempts) {
            OperatorSetup::refuse("num_attempts", formatted("is {}; expected 0 to {}", attempts_, mostAttempts));
        }
    }

private:
    PerAxis<AxisMapping> mappingsOf(const Workspace& workspace, std::size_t sample, Extents source) const override {
        const TensorShape& shape = workspace.inputs[0].shape()[sample];
        if (source.size() != 2) throw std::invalid_argument("expected an image, found the volume " + toString(shape));
        if (source[0] == 0 || source[1] == 0) {
            throw std::invalid_argument("expected an image with pixels, found " + toString(shape));
        }

        Draws draws{workspace, sample};
        const Size crop = drawSize(draws, {static_cast<double>(source[0]), static_cast<double>(source[1])});
        const auto place = [&](int axis, double wanted) {
            const std::int64_t length = std::min(static_cast<std::int64_t>(wanted), source[axis]);
            const std::uint64_t start = draws.below(source[axis] - length + 1);
            return AxisMapping{static_cast<float>(start), static_cast<float>(start + length),
                               static_cast<int>(size_[axis])};
        };
        return {place(0, crop.height), place(1, crop.width)};
    }

    Size drawSize(Draws& draws, Size image) const {
        Size largest = image;
        if (image.aspect() > aspect_.high) largest.width = wholePixels(static_cast<float>(image.height) * aspect_.high);
        if (image.aspect() < aspect_.low)
            largest.height = wholePixels(static_cast<float>(image.width) * (1 / aspect_.low));
        if (largest.area() < area_.low * image.area()) return largest;

        for (std::int64_t attempt = 0; attempt < attempts_; ++attempt) {
            const double area = image.area() * std::lerp(area_.low, area_.high, draws.fraction());
            const double aspect = std::exp(std::lerp(std::log(aspect_.low), std::log(aspect_.high), draws.fraction()));
            const Size crop{std::max(1., std::round(std::sqrt(area / aspect))),
                            std::max(1., std::round(std::sqrt(area * aspect)))};
            if (crop.height <= image.height && crop.width <= image.width && aspect_.contains(crop.aspect()))
                return crop;
        }

        const double scale = std::sqrt(std::min(1., area_.high * image.area() / largest.area()));
        return {wholePixels(static_cast<float>(largest.height * scale)),
                wholePixels(static_cast<float>(largest.width * scale))};
    }

    std::array<std::int64_t, 2> size_;
    Range area_;
    Range aspect_;
    std::int64_t attempts_;
};

}  // namespace

OperatorType randomResizedCropType() {
    using enum Parameter::Kind;
    return {
        "RandomResizedCrop", makeOperator<RandomResizedCrop>,
        Resampler::parametersWith(
            {{"size", Integers}, {"random_area", Reals}, {"random_aspect_ratio", Reals}, {"num_attempts", Integer}})};
}

}  // namespace keel::pipeline
