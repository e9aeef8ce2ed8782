// Python's x[i], x[lo:hi:step] and their mixtures.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Operators/ForEachSample.h"
#include "Pipeline/Operators/Rearrange/WindowOperator.h"
#include "Pipeline/Operators/Shape/Shape.h"
#include "Pipeline/Operators/ViewOperator.h"

namespace keel::pipeline {
namespace {

void requireAxes(const TensorListView& batch, std::int64_t subscripts) {
    if (subscripts <= batch.shape().rank()) return;
    throw std::invalid_argument(
        formatted("there are {} subscripts, and the samples have {} axes", subscripts, batch.shape().rank()));
}

/// One number of one axis's subscript.
class Index {
public:
    Index(const OperatorSetup& setup, std::string_view part, int axis)
        : name_(formatted("{}_{}", part, axis)), argument_(setup.perSample(name_)) {}

    bool isGiven() const noexcept { return argument_.isGiven(); }
    [[noreturn]] void refuse(const std::string& problem) const { OperatorSetup::refuse(name_, problem); }

    /// A number that is too large for any axis becomes one that just is.
    std::int64_t of(const Workspace& workspace, std::size_t sample, std::int64_t fallback = 0) const {
        if (!isGiven()) return fallback;
        if (argument_.isPerSample() && argument_.shape(workspace, sample).rank() != 0) {
            refuse(formatted("needs a scalar, found the shape {}", toString(argument_.shape(workspace, sample))));
        }
        const double value = argument_.scalar(workspace, sample);
        if (value != std::trunc(value)) refuse(formatted("needs a whole number, found {}", value));
        return static_cast<std::int64_t>(std::clamp(value, -0x1p60, 0x1p60));
    }

private:
    std::string name_;
    SampleArgument argument_;
};

struct AxisSubscript {
    Index at;
    Index low;
    Index high;
    Index step;

    bool isRange() const noexcept { return low.isGiven() || high.isGiven() || step.isGiven(); }

    void apply(kernels::Window& window, int axis, const Workspace& workspace, std::size_t sample) const {
        const std::int64_t extent = window.axes[axis].extent;
        const auto fromStart = [extent](std::int64_t index) { return index < 0 ? index + extent : index; };
        if (at.isGiven()) {
            const std::int64_t index = at.of(workspace, sample);
            if (index < -extent || index >= extent) {
                at.refuse(formatted("is {}, and that axis has {} elements", index, extent));
            }
            return window.select(axis, fromStart(index), 1);
        }
        const std::int64_t stride = step.of(workspace, sample, 1);
        if (stride == 0) step.refuse("is 0");
        if (extent == 0) return;
        // As in DALI, and unlike in NumPy, a bound past either end stops at the element there.
        const std::int64_t first =
            std::clamp<std::int64_t>(fromStart(low.of(workspace, sample, stride > 0 ? 0 : -1)), 0, extent - 1);
        const std::int64_t end = high.isGiven()
                                     ? std::clamp<std::int64_t>(fromStart(high.of(workspace, sample)), 0, extent)
                                 : stride > 0 ? extent
                                              : -1;
        const std::int64_t count =
            ceilDiv(std::max<std::int64_t>(stride > 0 ? end - first : first - end, 0), std::abs(stride));
        kernels::Window::Axis& kept = window.axes[axis];
        window.origin += first * kept.stride;
        kept = {.extent = count, .count = count, .stride = count > 1 ? kept.stride * stride : kept.stride};
    }
};

class Subscript final : public WindowOperator {
public:
    explicit Subscript(const OperatorSetup& setup) : count_(setup.integer("num_subscripts", 0)) {
        for (int axis = 0; axis < TensorShape::maxRank; ++axis) {
            const AxisSubscript& subscript =
                subscripts_.emplace_back(Index{setup, "at", axis}, Index{setup, "lo", axis}, Index{setup, "hi", axis},
                                         Index{setup, "step", axis});
            if (subscript.at.isGiven() && subscript.isRange()) subscript.at.refuse("cannot be given with a range");
            if (subscript.at.isGiven() || subscript.isRange()) count_ = std::max<std::int64_t>(count_, axis + 1);
        }
    }

private:
    void adjust(Plan& plan, const Workspace& workspace) const override {
        requireAxes(workspace.inputs[0], count_);
        for (std::size_t sample = 0; sample < plan.windows.size(); ++sample) {
            blameSample(sample, [&] {
                for (int axis = 0; axis < count_; ++axis) {
                    subscripts_[axis].apply(plan.windows[sample], axis, workspace, sample);
                }
            });
        }
        for (int axis = TensorShape::maxRank - 1; axis >= 0; --axis) {
            if (!subscripts_[axis].at.isGiven()) continue;
            if (!plan.layout.empty()) plan.layout.erase(axis, 1);
            for (kernels::Window& window : plan.windows) {
                std::shift_left(window.axes.begin() + axis, window.axes.begin() + window.rank--, 1);
            }
        }
    }

    std::int64_t count_;
    std::vector<AxisSubscript> subscripts_;
};

/// All that is left of x[:, :].
class SubscriptCheck final : public ViewOperator {
public:
    explicit SubscriptCheck(const OperatorSetup& setup) : count_(setup.integer("num_subscripts", 0)) {}

    std::vector<TensorListView> views(const Workspace& workspace) const override {
        requireAxes(workspace.inputs[0], count_);
        return {workspace.inputs[0]};
    }

private:
    std::int64_t count_;
};

}  // namespace

OperatorType subscriptType() {
    std::vector<Parameter> parameters{{"num_subscripts", Parameter::Integer}};
    for (int axis = 0; axis < TensorShape::maxRank; ++axis) {
        for (const char* const part : {"at", "lo", "hi", "step"}) {
            parameters.push_back({formatted("{}_{}", part, axis), Parameter::Integer, Parameter::PerSample});
        }
    }
    return {"TensorSubscript", makeOperator<Subscript>, std::move(parameters)};
}

OperatorType subscriptCheckType() {
    return {"SubscriptDimCheck", makeOperator<SubscriptCheck>, {{"num_subscripts", Parameter::Integer}}};
}

}  // namespace keel::pipeline
