#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Codecs/Image.h"
#include "Pipeline/Operators/Resize/Resampler.h"

namespace keel::pipeline {
namespace {

using kernels::PillowAxis;
using kernels::PillowFilter;
using Resampling = kernels::Resampling<PillowAxis>;

constexpr int mostChannels = 4;

PillowFilter filterOf(const OperatorSetup& setup) {
    const std::int64_t code = setup.integer("resample", static_cast<int>(PillowFilter::Bicubic));
    if (code < 0 || code > static_cast<int>(PillowFilter::Hamming)) {
        OperatorSetup::refuse("resample", formatted("is {}; expected one of Pillow's filters, from 0 to 5", code));
    }
    return static_cast<PillowFilter>(code);
}

using Extents = std::array<std::int64_t, 2>;

/// A height and a width, or one number for both.
Extents checkedExtents(const char* name, const std::vector<std::int64_t>& given) {
    if (given.empty() || given.size() > 2) {
        OperatorSetup::refuse(name, formatted("needs 1 or 2 values, found {}", given.size()));
    }
    for (const std::int64_t extent : given) {
        if (extent >= 1 && extent <= image::mostPixels) continue;
        OperatorSetup::refuse(name, formatted("has {}; expected 1 to {}", extent, image::mostPixels));
    }
    return {given.front(), given.back()};
}

/// Pillow filters along the rows first, unless it shortens an image that is over a hundred times as tall as it is wide.
bool needsRowsFirst(const Resampling& image) {
    const bool isTall = image.y.sourceExtent > std::int64_t{100} * image.x.sourceExtent;
    const bool orderMatters = !image.y.picksPixels() && !image.x.picksPixels();
    return orderMatters && !(isTall && image.y.wholeExtent < image.y.sourceExtent);
}

/// Takes the filtering along the rows out of a resampling, and returns it as one that must come before.
Resampling splitOffRows(const Workspace& workspace, Resampling& image) {
    const int height = image.y.sourceExtent;
    const int width = image.x.extent;
    const MemoryKind kind = workspace.kernel.onGpu() ? MemoryKind::Device : MemoryKind::Host;
    void* const between =
        workspace.scratchpad().allocate(kind, TensorShape{height, width, image.channels}.elements(), 1);
    return {.from = std::exchange(image.from, between),
            .to = between,
            .y = {height, height},
            .x = std::exchange(image.x, {width, width}),
            .channels = image.channels};
}

/// Gives the bytes that Pillow's Image.resize does.
class PillowResize final : public BatchOperator {
public:
    explicit PillowResize(const OperatorSetup& setup)
        : filter_(filterOf(setup)), keepsAspect_(setup.has("resize_shorter")) {
        if (keepsAspect_ == setup.has("size")) {
            OperatorSetup::refuse("size", keepsAspect_ ? "cannot be given with 'resize_shorter'"
                                                       : "is missing, and so is 'resize_shorter'");
        }
        size_ = keepsAspect_ ? checkedExtents("resize_shorter", {setup.integer("resize_shorter", 0)})
                             : checkedExtents("size", setup.integers("size"));
        if (setup.has("crop")) crop_ = checkedExtents("crop", setup.integers("crop"));
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        if (input.type() != DType::U8 || input.shape().rank() != 3 ||
            (!input.layout().empty() && input.layout() != "HWC")) {
            throw std::invalid_argument(formatted("expected uint8 images as HWC, found {} of rank {} as '{}'",
                                                  toString(input.type()), input.shape().rank(), input.layout()));
        }
        std::vector<TensorShape> shapes(input.size());
        for (std::size_t i = 0; i < shapes.size(); ++i) {
            const auto [height, width] = resized(input.shape()[i], i);
            shapes[i] = {std::min(height, crop_[0]), std::min(width, crop_[1]), input.shape()[i][2]};
        }
        return {{DType::U8, std::move(shapes), "HWC"}};
    }

    void run(const Workspace& workspace) override {
        std::vector<Resampling> rows;
        std::vector<Resampling> images;
        images.reserve(workspace.inputs[0].size());
        for (std::size_t sample = 0; sample < workspace.inputs[0].size(); ++sample) {
            const TensorView from = workspace.inputs[0][sample];
            const TensorView to = workspace.outputs[0][sample];
            const Extents whole = resized(from.shape, sample);
            const auto along = [&](int axis) {
                return PillowAxis{.sourceExtent = static_cast<int>(from.shape[axis]),
                                  .extent = static_cast<int>(to.shape[axis]),
                                  .filter = filter_,
                                  .wholeExtent = static_cast<int>(whole[axis]),
                                  .first = static_cast<int>((whole[axis] - to.shape[axis]) / 2)};
            };
            images.push_back({from.data, to.data, 1, along(0), along(1), static_cast<int>(from.shape[2])});
            if (needsRowsFirst(images.back())) rows.push_back(splitOffRows(workspace, images.back()));
        }
        resample<PillowAxis>(workspace, {.samples = rows});
        resample<PillowAxis>(workspace, {.samples = images});
    }

private:
    Extents resized(const TensorShape& source, std::size_t sample) const {
        if (source.elements() == 0 || source[0] * source[1] > image::mostPixels || source[2] > mostChannels) {
            throw SampleError(sample, formatted("expected 1 to {} pixels of 1 to {} channels, found {}",
                                                image::mostPixels, mostChannels, toString(source)));
        }
        const std::int64_t shorter = std::min(source[0], source[1]);
        const std::int64_t height = keepsAspect_ ? size_[0] * source[0] / shorter : size_[0];
        const std::int64_t width = keepsAspect_ ? size_[1] * source[1] / shorter : size_[1];
        if (height > image::mostPixels / width) {
            throw SampleError(sample, formatted("the result would be {} by {}, and the limit is {} pixels", width,
                                                height, image::mostPixels));
        }
        return {height, width};
    }

    PillowFilter filter_;
    bool keepsAspect_;
    Extents size_{};
    Extents crop_{image::mostPixels, image::mostPixels};
};

}  // namespace

OperatorType pillowResizeType() {
    return {"PillowResize",
            makeOperator<PillowResize>,
            {{"size", Parameter::Integers},
             {"resize_shorter", Parameter::Integer},
             {"resample", Parameter::Integer},
             {"crop", Parameter::Integers}}};
}

}  // namespace keel::pipeline
