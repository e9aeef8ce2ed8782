#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Region.h"
#include "Pipeline/OperatorType.h"
#include "Pipeline/Operators/Draws.h"

namespace keel::pipeline {

/// The two values of an argument, of which one may serve for both.
template <class T>
std::array<T, 2> pairOf(std::string_view name, const std::vector<T>& values) {
    if (values.empty() || values.size() > 2) {
        OperatorSetup::refuse(name, formatted("needs one or two values, found {}", values.size()));
    }
    return {values.front(), values.back()};
}

/// Regions of random area and aspect ratio, as ImageNet's classifiers are trained on.
class RandomCrop {
public:
    static std::vector<Parameter> parameters();

    explicit RandomCrop(const OperatorSetup& setup);

    /// The image must have pixels.
    kernels::Region draw(Draws draws, int height, int width) const;

private:
    struct Range {
        float low;
        float high;

        Range(const OperatorSetup& setup, std::string_view name, std::array<float, 2> fallback);

        bool contains(float value) const { return value >= low && value <= high; }
    };
    struct Size;

    Size drawSize(Draws& draws, Size image) const;

    Range area_;
    Range aspect_;
    std::int64_t attempts_;
};

}  // namespace keel::pipeline
