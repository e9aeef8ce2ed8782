#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "Pipeline/Kernels/Rearrange/Window.h"
#include "Pipeline/OperatorType.h"
#include "Pipeline/Operators/Rearrange/Interval.h"

namespace keel::pipeline {

/// What becomes of a crop or a slice that does not lie within its input.
class Overhang {
public:
    static std::vector<Parameter> parametersWith(std::vector<Parameter> own) {
        own.insert(own.end(), {{"out_of_bounds_policy", Parameter::Text}, {"fill_values", Parameter::Reals}});
        return own;
    }

    explicit Overhang(const OperatorSetup& setup)
        : policy_(static_cast<Policy>(setup.choice("out_of_bounds_policy", {"error", "pad", "trim_to_shape"}))),
          fillValues_(setup.reals("fill_values")) {
        if (policy_ != Policy::Pad || fillValues_.empty()) fillValues_ = {0};
    }

    /// Narrows an axis that is still whole. False if the interval is an error.
    [[nodiscard]] bool select(kernels::Window& window, int axis, Interval interval) const {
        const std::int64_t whole = window.axes[axis].extent;
        if (policy_ == Policy::Error && !interval.liesWithin(whole)) return false;
        if (policy_ == Policy::Trim) {
            const std::int64_t start = std::clamp<std::int64_t>(interval.start, 0, whole);
            interval = {start, std::clamp<std::int64_t>(interval.end(), 0, whole) - start};
        }
        window.select(axis, interval.start, interval.extent);
        return true;
    }

    /// One for all channels, or one for each.
    const std::vector<float>& fillValues() const noexcept { return fillValues_; }

private:
    enum class Policy : std::uint8_t { Error, Pad, Trim };

    Policy policy_;
    std::vector<float> fillValues_;
};

}  // namespace keel::pipeline
