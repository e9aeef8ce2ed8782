#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Execution/Streams.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/BuiltIn.h"
#include "Pipeline/Operators/Rearrange/CropArguments.h"
#include "Pipeline/Operators/Resize/Resampler.h"
#include "Pipeline/Operators/Resize/ResizeArguments.h"

namespace keel::pipeline {
namespace {

class Resize final : public Resampler {
public:
    explicit Resize(const OperatorSetup& setup)
        : Resampler(setup), resize_(setup), savesExtents_(setup.flag("save_attrs", false)) {
        if (const std::size_t outputs = setup.spec().outputs.size(); outputs != (savesExtents_ ? 2 : 1)) {
            OperatorSetup::refuse("save_attrs", formatted("is {}, so expected {}, found {}", savesExtents_,
                                                          savesExtents_ ? "two outputs" : "one output", outputs));
        }
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        std::vector<OutputDescription> outputs = Resampler::setup(workspace);
        const TensorListView& input = workspace.inputs[0];
        if (savesExtents_) {
            outputs.push_back({DType::I32, TensorListShape::uniform(input.size(), {SpatialAxes{input}.count})});
        }
        return outputs;
    }

    void run(const Workspace& workspace) override {
        Resampler::run(workspace);
        if (savesExtents_) saveExtents(workspace);
    }

private:
    PerAxis<AxisMapping> mappingsOf(const Workspace& workspace, std::size_t sample, Extents source) const override {
        return resize_.mappingsOf(workspace, sample, source);
    }

    static void saveExtents(const Workspace& workspace) {
        const TensorListView& input = workspace.inputs[0];
        const TensorListView& output = workspace.outputs[1];
        const bool onGpu = workspace.kernel.onGpu();
        const SpatialAxes axes{input};
        void* const extents = workspace.scratchpad().allocate(onGpu ? MemoryKind::Pinned : MemoryKind::Host,
                                                              output.bytes(), alignof(int));
        auto* next = static_cast<std::int32_t*>(extents);
        for (const TensorShape& shape : input.shape()) {
            for (const std::int64_t extent : axes.of(shape)) *next++ = static_cast<std::int32_t>(extent);
        }
        copyBatch(output, {extents, DType::I32, output.shape()},
                  onGpu ? std::optional{workspace.stream()} : std::nullopt);
    }

    ResizeArguments resize_;
    bool savesExtents_;
};

/// Resamples only the part of the source that the crop keeps. A crop that overhangs goes on past the region's edges.
class ResizeCropMirror final : public Resampler {
public:
    explicit ResizeCropMirror(const OperatorSetup& setup)
        : Resampler(setup, setup.spec().type != "FastResizeCropMirror"),
          resize_(setup),
          crop_(setup),
          mirror_(setup.perSample("mirror", {0})) {}

private:
    PerAxis<AxisMapping> mappingsOf(const Workspace& workspace, std::size_t sample, Extents source) const override {
        const int rank = static_cast<int>(source.size());
        PerAxis<AxisMapping> mappings = resize_.mappingsOf(workspace, sample, source);
        CropArguments::Extents resized{};
        for (int axis = 0; axis < rank; ++axis) resized[3 - rank + axis] = mappings[axis].extent;
        const std::array<Interval, 3> crops = crop_.intervalsOf(resized, workspace, sample);
        // Its bits are for x, y and z, from the lowest.
        const std::int64_t mirror = wholeNumbers("mirror", {mirror_.scalar(workspace, sample)}).front();
        for (int axis = 0; axis < rank; ++axis) {
            if (mappings[axis].extent == 0) continue;
            mappings[axis] = partOf(mappings[axis], crops[3 - rank + axis]);
            if ((mirror >> (rank - 1 - axis) & 1) != 0) std::swap(mappings[axis].start, mappings[axis].end);
        }
        return mappings;
    }

    static AxisMapping partOf(const AxisMapping& whole, Interval crop) {
        const double scale = double{whole.end - whole.start} / whole.extent;
        const double start = static_cast<double>(crop.start) * scale + whole.start;
        const double end = static_cast<double>(crop.end()) * scale + whole.start;
        if (std::max({static_cast<double>(crop.extent), std::abs(start), std::abs(end)}) >
            kernels::largestResampledExtent) {
            throw std::invalid_argument(formatted("a crop of {} is too large to resample", crop.extent));
        }
        return {static_cast<float>(start), static_cast<float>(end), static_cast<int>(crop.extent)};
    }

    ResizeArguments resize_;
    CropArguments crop_;
    SampleArgument mirror_;
};

OperatorType resizeType() {
    OperatorType type{.name = "Resize",
                      .make = makeOperator<Resize>,
                      .parameters = Resampler::parametersWith(ResizeArguments::parameters()),
                      .outputs = {1, 2}};
    type.parameters.insert(type.parameters.end(),
                           {{"save_attrs", Parameter::Flag}, {"image_type", Parameter::Integer}});
    return type;
}

OperatorType resizeCropMirrorType(const char* name) {
    OperatorType type{name, makeOperator<ResizeCropMirror>, Resampler::parametersWith(ResizeArguments::parameters())};
    for (const Parameter& parameter : CropArguments::parameters()) type.parameters.push_back(parameter);
    type.parameters.push_back({"mirror", Parameter::Integer, Parameter::PerSample});
    return type;
}

}  // namespace

std::vector<OperatorType> resizeOperators() {
    return {resizeType(), resizeCropMirrorType("ResizeCropMirror"), resizeCropMirrorType("FastResizeCropMirror"),
            randomResizedCropType(), pillowResizeType()};
}

}  // namespace keel::pipeline
