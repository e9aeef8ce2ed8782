#include "Pipeline/Operators/Warp/Warper.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <utility>

#include "Common/Format.h"
#include "Devices/Cuda/CudaQueue.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/BuiltIn.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {
namespace {

using kernels::largestWarpedExtent;

bool isWarped(DType type) {
    return type == DType::U8 || type == DType::I16 || type == DType::I32 || type == DType::F32;
}

std::string layoutOf(const TensorListView& batch) {
    std::string layout = imageLayoutOf(batch, "FHWC");
    for (const std::string_view known : {"HWC", "FHWC", "DHWC", "FDHWC"}) {
        if (layout == known) return layout;
    }
    throw std::invalid_argument(formatted("expected the layout HWC, FHWC, DHWC or FDHWC, found '{}'", layout));
}

void checkSize(const TensorShape& shape, int rank) {
    const auto frame = shape.extents().last(rank + 1);
    if (std::ranges::max(frame.first(rank)) > largestWarpedExtent ||
        TensorShape{frame}.elements() > kernels::mostWarpedElements) {
        throw std::invalid_argument(
            formatted("expected sides of at most {} and frames of at most {} elements, found {}", largestWarpedExtent,
                      kernels::mostWarpedElements, toString(shape)));
    }
}

}  // namespace

bool Warper::Frames::haveTheirOwn(std::string_view name, std::size_t values, int each) const {
    if (std::cmp_equal(values, each)) return false;
    if (std::cmp_equal(values, each * count)) return true;
    OperatorSetup::refuse(name, formatted("needs {} for the sample or for each of its frames, found {} in all",
                                          each == 1 ? "one value" : formatted("{} values", each), values));
}

std::vector<Parameter> Warper::parametersWith(std::vector<Parameter> own) {
    using enum Parameter::Kind;
    own.insert(
        own.end(),
        {{"size", Reals, Parameter::PerSample}, {"interp_type", Integer}, {"fill_value", Real}, {"dtype", Integer}});
    return own;
}

Warper::Warper(const OperatorSetup& setup) : size_(setup.perSample("size")), type_(setup.type("dtype")) {
    const std::int64_t filter = setup.integer("interp_type", 1);
    if (filter != 0 && filter != 1) {
        OperatorSetup::refuse("interp_type", formatted("is {}; expected 0 (nearest) or 1 (linear)", filter));
    }
    if (type_ && !isWarped(*type_)) {
        OperatorSetup::refuse("dtype", formatted("is {}; expected uint8, int16, int32 or fp32", toString(*type_)));
    }
    rule_ = {.isLinear = filter == 1, .hasFill = setup.has("fill_value"), .fill = setup.real("fill_value", 0)};
}

Warper::Frames Warper::framesOf(const TensorShape& shape, std::string_view layout) {
    Frames frames{.rank = axisOf(layout, 'D') < 0 ? 2 : 3, .count = layout.front() == 'F' ? shape[0] : 1};
    checkSize(shape, frames.rank);
    for (int i = 0; i < frames.rank; ++i) frames.extents[i] = static_cast<int>(shape[shape.rank() - 2 - i]);
    return frames;
}

std::optional<Warper::Extents> Warper::wantedSize(const Workspace& workspace, std::size_t sample, int rank) const {
    if (!size_.isGiven()) return std::nullopt;
    const std::vector<double> given = size_.values(workspace, sample);
    if (std::ssize(given) != rank) {
        OperatorSetup::refuse("size", formatted("needs {} values, found {}", rank, given.size()));
    }
    Extents extents{1, 1, 1};
    for (int i = 0; i < rank; ++i) {
        const double extent = given[rank - 1 - i];
        if (!(extent >= 0 && extent <= largestWarpedExtent)) {
            OperatorSetup::refuse("size", formatted("has {}; expected 0 to {}", extent, largestWarpedExtent));
        }
        // DALI rounds a constant, but drops the fraction of a sample's own size.
        extents[i] = static_cast<int>(size_.isPerSample() || extent == 0 ? extent : std::max(std::round(extent), 1.));
    }
    return extents;
}

std::vector<OutputDescription> Warper::setup(const Workspace& workspace) const {
    const TensorListView& input = workspace.inputs[0];
    const DType type = type_.value_or(input.type());
    if (!isWarped(input.type())) {
        throw std::invalid_argument(
            formatted("expected an input of uint8, int16, int32 or fp32, found {}", toString(input.type())));
    }
    if (type != input.type() && type != DType::F32 && input.type() != DType::F32) {
        OperatorSetup::refuse("dtype", formatted("is {}; expected fp32 or the input's type, which is {}",
                                                 toString(type), toString(input.type())));
    }

    std::string layout = layoutOf(input);
    std::vector<TensorShape> shapes(input.size());
    for (std::size_t sample = 0; sample < input.size(); ++sample) {
        blameSample(sample, [&] {
            const TensorShape& source = input.shape()[sample];
            const Frames frames = framesOf(source, layout);
            const Geometry geometry = geometryOf(workspace, sample, frames, wantedSize(workspace, sample, frames.rank));
            std::vector<std::int64_t> extents(source.extents().begin(), source.extents().end());
            std::copy_n(geometry.extents.begin(), frames.rank, extents.rbegin() + 1);
            shapes[sample] = TensorShape{extents};
            checkSize(shapes[sample], frames.rank);
            if (source.elements() == 0 && shapes[sample].elements() > 0) {
                throw std::invalid_argument("expected an image with pixels, found " + toString(source));
            }
        });
    }
    return {{type, std::move(shapes), std::move(layout)}};
}

void Warper::run(const Workspace& workspace) {
    const TensorListView& input = workspace.inputs[0];
    const TensorListView& output = workspace.outputs[0];
    kernels::WarpRule rule = rule_;
    rule.from = input.type();
    rule.to = output.type();
    std::vector<kernels::Warping> warpings;
    for (std::size_t sample = 0; sample < input.size(); ++sample) {
        const TensorView from = input[sample];
        const TensorView to = output[sample];
        if (to.shape.elements() == 0) continue;
        const Frames frames = framesOf(from.shape, output.layout());
        const Geometry geometry = geometryOf(workspace, sample, frames, wantedSize(workspace, sample, frames.rank));
        rule.rank = frames.rank;
        for (std::int64_t frame = 0; frame < frames.count; ++frame) {
            kernels::Warping warping{.from = from.as<const std::byte>() + from.bytes() / frames.count * frame,
                                     .to = to.as<std::byte>() + to.bytes() / frames.count * frame,
                                     .map = geometry.maps[geometry.maps.size() == 1 ? 0 : frame],
                                     .channels = static_cast<int>(from.shape.extents().back())};
            std::ranges::copy(frames.extents, warping.sourceExtents);
            std::ranges::copy(geometry.extents, warping.extents);
            warpings.push_back(warping);
        }
    }

    const KernelContext& context = workspace.kernel;
#if KEEL_HAS_CUDA
    if (context.onGpu()) {
        return launch(CudaQueue{context.gpu.stream, context.gpu.multiprocessors}, *context.scratchpad, rule, warpings);
    }
#endif
    launch(*context.cpu.threads, rule, warpings);
}

std::vector<OperatorType> warpOperators() {
    return {warpAffineType(), rotateType()};
}

}  // namespace keel::pipeline
