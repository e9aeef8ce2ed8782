#include <algorithm>
#include <array>
#include <stdexcept>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/ForEachSample.h"
#include "Pipeline/Operators/Rearrange/WindowOperator.h"

namespace keel::pipeline {
namespace {

/// An argument of one number, within limits.
class Bounded {
public:
    Bounded(const OperatorSetup& setup, const char* name, float fallback, float least, float most)
        : name_(name), argument_(setup.perSample(name, {fallback})), least_(least), most_(most) {
        if (!argument_.isPerSample()) of({}, 0);
    }

    float of(const Workspace& workspace, std::size_t sample) const {
        const auto value = static_cast<float>(argument_.scalar(workspace, sample));
        if (value >= least_ && value <= most_) return value;
        OperatorSetup::refuse(name_, formatted("is {}; expected {} to {}", value, least_, most_));
    }

private:
    const char* name_;
    SampleArgument argument_;
    float least_;
    float most_;
};

/// Puts each image on a larger canvas. Sizes are fp32 and lose their fractions, as in DALI.
class Paste final : public WindowOperator {
public:
    explicit Paste(const OperatorSetup& setup)
        : ratio_(setup, "ratio", 1, 1, largest),
          leastSide_(setup, "min_canvas_size", 0, 0, largest),
          places_{Bounded{setup, "paste_y", 0.5F, 0, 1}, Bounded{setup, "paste_x", 0.5F, 0, 1}} {
        for (const char* const name : {"ratio", "fill_value"}) {
            if (!setup.has(name)) OperatorSetup::refuse(name, "is missing");
        }
        for (const std::int64_t value : setup.integers("fill_value")) fill_.push_back(static_cast<float>(value));
        if (fill_.empty()) OperatorSetup::refuse("fill_value", "is empty");
    }

private:
    static constexpr float largest = 1e9F;

    void adjust(Plan& plan, const Workspace& workspace) const override {
        plan.layout = imageLayoutOf(workspace.inputs[0], "FHWC");
        const std::array axes{axisOf(plan.layout, 'H'), axisOf(plan.layout, 'W')};
        for (std::size_t sample = 0; sample < plan.windows.size(); ++sample) {
            blameSample(sample, [&] {
                for (int i = 0; i < 2; ++i) widen(plan.windows[sample], axes[i], places_[i], workspace, sample);
            });
        }
        plan.fillWith(fill_, "fill_value", axisOf(plan.layout, 'C'));
    }

    void widen(kernels::Window& window, int axis, const Bounded& place, const Workspace& workspace,
               std::size_t sample) const {
        const std::int64_t extent = window.axes[axis].extent;
        const float side =
            std::max(ratio_.of(workspace, sample) * static_cast<float>(extent), leastSide_.of(workspace, sample));
        if (side > largest)
            throw std::invalid_argument(formatted("expected a side of at most {}, found {}", largest, side));
        const std::int64_t slack = std::max<std::int64_t>(static_cast<std::int64_t>(side) - extent, 0);
        const auto lead = static_cast<std::int64_t>(place.of(workspace, sample) * static_cast<float>(slack));
        window.select(axis, -std::min(lead, slack), extent + slack);
    }

    Bounded ratio_;
    Bounded leastSide_;
    std::array<Bounded, 2> places_;
    std::vector<float> fill_;
};

}  // namespace

OperatorType pasteType() {
    using enum Parameter::Kind;
    constexpr auto perSample = Parameter::PerSample;
    return {"Paste",
            makeOperator<Paste>,
            {{"ratio", Real, perSample},
             {"min_canvas_size", Real, perSample},
             {"paste_x", Real, perSample},
             {"paste_y", Real, perSample},
             {"fill_value", Integers},
             // The input says how many there are.
             {"n_channels", Integer}}};
}

}  // namespace keel::pipeline
