#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <optional>

#include "Common/Format.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/Rearrange/CropArguments.h"
#include "Pipeline/Operators/Rearrange/Overhang.h"
#include "Pipeline/Operators/Rearrange/WindowOperator.h"

namespace keel::pipeline {
namespace {

using kernels::Treatment;
using kernels::Window;

/// A sample's channels, before and after they are padded.
struct ChannelCount {
    std::int64_t given = 1;
    std::int64_t padded = 1;

    ChannelCount(const Window& window, int axis) {
        if (axis < 0) return;
        given = window.axes[axis].count;
        padded = window.axes[axis].extent;
    }

    void check(std::string_view name, std::int64_t values, std::size_t sample) const {
        if (values == 1 || (values > 0 && (values == given || values == padded))) return;
        throw SampleError(
            sample, formatted("the argument '{}' needs one value or one for each of {} channels, found {}", name, given,
                              values));
    }

    bool operator==(const ChannelCount&) const = default;
};

/// A single value serves every channel.
template <class T>
T valueFor(const std::vector<T>& values, std::size_t channel, T fallback) {
    return values.size() == 1 ? values.front() : channel < values.size() ? values[channel] : fallback;
}

/// Crop is CropMirrorNormalize with fewer parameters. It keeps the input's type and layout, and converts by clamping.
class Crop final : public WindowOperator {
public:
    explicit Crop(const OperatorSetup& setup)
        : isPlain_(setup.spec().type == "Crop"),
          crop_(setup),
          overhang_(setup),
          mirror_(setup.perSample("mirror", {0})),
          mean_(setup.perSample("mean", {0})),
          deviation_(setup.perSample("std", {1})),
          scale_(setup.real("scale", 1)),
          shift_(setup.real("shift", 0)),
          padsChannels_(setup.flag("pad_output", false)),
          type_(setup.type("dtype")),
          layout_(setup.text("output_layout", isPlain_ ? "" : "CHW")) {
        if (scale_ == 0) OperatorSetup::refuse("scale", "cannot be zero");
    }

private:
    void adjust(Plan& plan, const Workspace& workspace) const override {
        const std::string layout = imageLayoutOf(workspace.inputs[0], "DHWC");
        plan.layout = layout_.empty() ? layout : layout_;
        plan.rule = ruleFor(plan.rule.from);
        const std::vector<int> order = orderOf(layout, plan.layout);
        const int widthAxis = axisOf(layout, 'W');
        const int channelAxis = axisOf(layout, 'C');

        plan.channels.clear();
        std::optional<ChannelCount> lastCount;
        std::int64_t firstChannel = 0;
        for (std::size_t sample = 0; sample < plan.windows.size(); ++sample) {
            Window& window = plan.windows[sample];
            crop(window, layout, workspace, sample);
            if (mirror_.scalar(workspace, sample) != 0) window.reverse(widthAxis);
            if (padsChannels_ && channelAxis >= 0) {
                const auto padded = std::bit_ceil<std::uint64_t>(window.axes[channelAxis].extent);
                window.select(channelAxis, 0, static_cast<std::int64_t>(padded));
            }
            const ChannelCount count{window, channelAxis};
            if (count != lastCount || mean_.isPerSample() || deviation_.isPerSample()) {
                firstChannel = std::ssize(plan.channels);
                appendChannels(plan, count, workspace, sample);
                lastCount = count;
            }
            window.firstChannel = firstChannel;
            if (std::ssize(plan.channels) - firstChannel > 1) window.axes[channelAxis].channelStep = 1;
            window.permute(order);
        }
    }

    void crop(Window& window, std::string_view layout, const Workspace& workspace, std::size_t sample) const {
        // Where there is no depth, the frames of a sequence stand in for it.
        const std::array axes{axisOf(layout, axisOf(layout, 'D') >= 0 ? 'D' : 'F'), axisOf(layout, 'H'),
                              axisOf(layout, 'W')};
        CropArguments::Extents whole{};
        for (int i = 0; i < 3; ++i) whole[i] = axes[i] < 0 ? 0 : window.axes[axes[i]].extent;
        const std::array<Interval, 3> intervals = crop_.intervalsOf(whole, workspace, sample);
        for (int i = 0; i < 3; ++i) {
            if (axes[i] < 0 || overhang_.select(window, axes[i], intervals[i])) continue;
            throw SampleError(
                sample, formatted("a crop of {} along {} does not fit the shape {}; see 'out_of_bounds_policy'",
                                  intervals[i].extent, layout[axes[i]], toString(workspace.inputs[0].shape()[sample])));
        }
    }

    kernels::ElementRule ruleFor(DType from) const {
        const DType to = type_.value_or(isPlain_ ? from : DType::F32);
        if (mean_.isGiven() || deviation_.isGiven() || scale_ != 1 || shift_ != 0)
            return {from, to, Treatment::Normalize};
        return isPlain_ ? clampingRule(from, to) : kernels::ElementRule{from, to};
    }

    static std::vector<int> orderOf(const std::string& from, const std::string& to) {
        if (!std::ranges::is_permutation(from, to)) {
            OperatorSetup::refuse("output_layout", formatted("is '{}', which is no reordering of '{}'", to, from));
        }
        std::vector<int> order;
        std::string unused = from;
        for (const char letter : to) unused[order.emplace_back(axisOf(unused, letter))] = '\0';
        return order;
    }

    /// Appends one channel if they are all alike.
    void appendChannels(Plan& plan, ChannelCount count, const Workspace& workspace, std::size_t sample) const {
        const std::vector<double> means = mean_.values(workspace, sample);
        const std::vector<double> deviations = deviation_.values(workspace, sample);
        const std::vector<float>& fills = overhang_.fillValues();
        count.check("mean", std::ssize(means), sample);
        count.check("std", std::ssize(deviations), sample);
        count.check("fill_values", std::ssize(fills), sample);

        const bool areAlike = means.size() == 1 && deviations.size() == 1 && fills.size() == 1;
        for (std::int64_t i = 0; i < (areAlike ? 1 : count.padded); ++i) {
            // The shift is folded into the mean, which decides the last bit of a result.
            const double deviation = valueFor(deviations, i, 1.0);
            plan.channels.push_back({static_cast<float>(std::fma(-shift_, deviation / scale_, valueFor(means, i, 0.0))),
                                     static_cast<float>(scale_ / deviation),
                                     fillBits(plan.rule.to, valueFor(fills, i, 0.F))});
        }
    }

    bool isPlain_;
    CropArguments crop_;
    Overhang overhang_;
    SampleArgument mirror_;
    SampleArgument mean_;
    SampleArgument deviation_;
    double scale_;
    double shift_;
    bool padsChannels_;
    std::optional<DType> type_;
    std::string layout_;
};

}  // namespace

OperatorType cropType() {
    OperatorType type{"Crop", makeOperator<Crop>, Overhang::parametersWith(CropArguments::parameters())};
    type.parameters.push_back({"dtype", Parameter::Integer});
    return type;
}

OperatorType cropMirrorNormalizeType() {
    OperatorType type{"CropMirrorNormalize", makeOperator<Crop>, cropType().parameters};
    type.parameters.insert(type.parameters.end(), {{"mirror", Parameter::Integer, Parameter::PerSample},
                                                   {"mean", Parameter::Reals, Parameter::PerSample},
                                                   {"std", Parameter::Reals, Parameter::PerSample},
                                                   {"scale", Parameter::Real},
                                                   {"shift", Parameter::Real},
                                                   {"pad_output", Parameter::Flag},
                                                   {"output_layout", Parameter::Text}});
    return type;
}

}  // namespace keel::pipeline
