#include "Pipeline/Operators/Resize/Resampler.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {
namespace {

using kernels::Filter;
using kernels::ResampledAxis;
using Resampling = kernels::Resampling<ResampledAxis>;

bool isResampled(DType type) {
    return type == DType::U8 || type == DType::I16 || type == DType::U16 || type == DType::F32;
}

Filter filterOfCode(std::string_view name, double code) {
    if (!(code >= 0 && code <= static_cast<int>(Filter::Gaussian)) || code != std::floor(code)) {
        OperatorSetup::refuse(name, formatted("is {}; expected an interpolation type from 0 to 5", code));
    }
    return static_cast<Filter>(static_cast<int>(code));
}

std::int64_t productOf(std::span<const std::int64_t> extents) {
    return std::accumulate(extents.begin(), extents.end(), std::int64_t{1}, std::multiplies{});
}

/// `outermost` is the first axis that is resampled.
void checkSize(const TensorShape& shape, int outermost) {
    constexpr int limit = kernels::largestResampledExtent;
    if (shape.elements() == 0) return;
    if (shape[outermost] > limit || productOf(shape.extents().subspan(outermost + 1)) > limit) {
        throw std::invalid_argument(formatted("expected at most {} rows or slices of at most {} elements, found {}",
                                              limit, limit, toString(shape)));
    }
}

/// Makes a volume's slices go to temporary memory in fp32, and returns the pass through them that finishes it.
Resampling addDepthPass(const Workspace& workspace, Resampling& slices, const ResampledAxis& depth) {
    const std::int64_t volumes = std::exchange(slices.frames, slices.frames * depth.sourceExtent);
    const int sliceElements = slices.y.extent * slices.x.extent * slices.channels;
    const MemoryKind kind = workspace.kernel.onGpu() ? MemoryKind::Device : MemoryKind::Host;
    const std::size_t bytes = TensorShape{slices.frames, sliceElements}.elements() * sizeof(float);
    void* const between = workspace.scratchpad().allocate(kind, bytes, alignof(float));
    return {between, std::exchange(slices.to, between), volumes, depth, {}, sliceElements};
}

}  // namespace

Resampler::SpatialAxes::SpatialAxes(const TensorListView& batch) {
    const std::string layout = imageLayoutOf(batch, "FHWC");
    const std::string_view letters = layout.find('D') == std::string_view::npos ? "HW" : "DHW";
    const std::size_t found = layout.find(letters);
    if (found == std::string_view::npos) {
        throw std::invalid_argument(formatted("expected a layout with HW or DHW in it, found '{}'", layout));
    }
    first = static_cast<int>(found);
    count = static_cast<int>(letters.size());
}

Resampler::FilterArgument::FilterArgument(const OperatorSetup& setup, const char* specific)
    : name(setup.has(specific) ? specific : "interp_type"),
      codes(setup.perSample(name, {static_cast<int>(Filter::Linear)})) {
    if (!codes.isPerSample()) of({}, 0);
}

Filter Resampler::FilterArgument::of(const Workspace& workspace, std::size_t sample) const {
    return filterOfCode(name, codes.scalar(workspace, sample));
}

std::vector<Parameter> Resampler::parametersWith(std::vector<Parameter> own) {
    using enum Parameter::Kind;
    own.insert(own.end(), {{"interp_type", Integer, Parameter::PerSample},
                           {"min_filter", Integer, Parameter::PerSample},
                           {"mag_filter", Integer, Parameter::PerSample},
                           {"antialias", Flag},
                           {"dtype", Integer},
                           {"minibatch_size", Integer},
                           {"temp_buffer_hint", Integer}});
    return own;
}

Resampler::Resampler(const OperatorSetup& setup, bool antialiasesByDefault)
    : shrinking_(setup, "min_filter"),
      growing_(setup, "mag_filter"),
      antialias_(setup.flag("antialias", antialiasesByDefault)),
      type_(setup.type("dtype")) {
    if (type_ && !isResampled(*type_)) {
        OperatorSetup::refuse("dtype", formatted("is {}; expected uint8, int16, uint16 or fp32", toString(*type_)));
    }
}

FilterChoice Resampler::filtersOf(const Workspace& workspace, std::size_t sample) const {
    return {shrinking_.of(workspace, sample), growing_.of(workspace, sample), antialias_};
}

std::vector<OutputDescription> Resampler::setup(const Workspace& workspace) const {
    const TensorListView& input = workspace.inputs[0];
    const DType type = type_.value_or(input.type());
    if (!isResampled(input.type())) {
        throw std::invalid_argument(
            formatted("expected an input of uint8, int16, uint16 or fp32, found {}", toString(input.type())));
    }
    if (type != input.type() && type != DType::F32) {
        OperatorSetup::refuse("dtype", formatted("is {}; expected fp32 or the input's type, which is {}",
                                                 toString(type), toString(input.type())));
    }

    const SpatialAxes axes{input};
    std::vector<TensorShape> shapes(input.size());
    for (std::size_t sample = 0; sample < input.size(); ++sample) {
        blameSample(sample, [&] {
            const TensorShape& source = input.shape()[sample];
            checkSize(source, axes.first);
            filtersOf(workspace, sample);
            const PerAxis<AxisMapping> mappings = mappingsOf(workspace, sample, axes.of(source));
            std::array<std::int64_t, TensorShape::maxRank> extents{};
            std::ranges::copy(source.extents(), extents.begin());
            for (int axis = 0; axis < axes.count; ++axis) extents[axes.first + axis] = mappings[axis].extent;
            shapes[sample] = TensorShape{std::span{extents}.first(source.rank())};
            checkSize(shapes[sample], axes.first);
        });
    }
    return {{type, std::move(shapes), imageLayoutOf(input, "FHWC")}};
}

void Resampler::run(const Workspace& workspace) {
    const TensorListView& input = workspace.inputs[0];
    const TensorListView& output = workspace.outputs[0];
    const SpatialAxes spatial{input};
    const bool hasDepth = spatial.count == 3;

    std::vector<Resampling> images;
    std::vector<Resampling> depths;
    images.reserve(input.size());
    for (std::size_t sample = 0; sample < input.size(); ++sample) {
        if (output.shape()[sample].elements() == 0) continue;
        const TensorShape& shape = input.shape()[sample];
        const Extents source = spatial.of(shape);
        const auto axes = resampledAxes(source, mappingsOf(workspace, sample, source), filtersOf(workspace, sample));
        images.push_back(
            {.from = input[sample].data,
             .to = output[sample].data,
             .frames = productOf(shape.extents().first(spatial.first)),
             .y = axes[spatial.count - 2],
             .x = axes[spatial.count - 1],
             .channels = static_cast<int>(productOf(shape.extents().subspan(spatial.first + spatial.count)))});
        if (hasDepth) depths.push_back(addDepthPass(workspace, images.back(), axes[0]));
    }
    resample<ResampledAxis>(workspace, {input.type(), hasDepth ? DType::F32 : output.type(), images});
    if (hasDepth) resample<ResampledAxis>(workspace, {DType::F32, output.type(), depths});
}

}  // namespace keel::pipeline
