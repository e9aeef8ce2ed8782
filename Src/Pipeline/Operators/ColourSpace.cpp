#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Devices/Cuda/CudaQueue.h"
#include "Pipeline/Kernels/Colour/Conversion.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/BuiltIn.h"

namespace keel::pipeline {
namespace {

using kernels::ColourSpace;

ColourSpace spaceOf(const OperatorSetup& setup, std::string_view name) {
    if (!setup.has(name)) OperatorSetup::refuse(name, "is missing");
    const std::int64_t code = setup.integer(name, 0);
    if (code >= 0 && code <= static_cast<int>(ColourSpace::YCbCr)) return static_cast<ColourSpace>(code);
    OperatorSetup::refuse(name, formatted("must be 0 (RGB), 1 (BGR), 2 (GRAY) or 3 (YCbCr), not {}", code));
}

class ColourSpaceConversion final : public BatchOperator {
public:
    explicit ColourSpaceConversion(const OperatorSetup& setup)
        : from_(spaceOf(setup, "image_type")), to_(spaceOf(setup, "output_type")) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        std::string layout = imageLayoutOf(input, "FHWC");
        if (input.type() != DType::U8 || layout.back() != 'C') {
            throw std::invalid_argument(
                formatted("expected uint8 with the channels last, found {} with the layout '{}'",
                          toString(input.type()), layout));
        }
        std::vector<TensorShape> shapes;
        for (const TensorShape& shape : input.shape()) {
            std::vector<std::int64_t> extents(shape.extents().begin(), shape.extents().end());
            if (std::exchange(extents.back(), channelsOf(to_)) != channelsOf(from_)) {
                throw SampleError(shapes.size(),
                                  formatted("the argument 'image_type' needs a last extent of {}, found {}",
                                            channelsOf(from_), toString(shape)));
            }
            shapes.emplace_back(extents);
        }
        return {{DType::U8, std::move(shapes), std::move(layout)}};
    }

    void run(const Workspace& workspace) override {
        const TensorListView& input = workspace.inputs[0];
        const TensorListView& output = workspace.outputs[0];
        // Samples of any size lie back to back, so only as one run are they aligned.
        const bool isOneRun = input.isContiguous() && output.isContiguous();
        std::vector<kernels::PixelRun> runs;
        for (std::size_t sample = 0; sample < input.size(); ++sample) {
            const std::int64_t pixels = input.shape()[sample].elements() / channelsOf(from_);
            if (pixels == 0) continue;
            if (runs.empty() || !isOneRun) {
                runs.push_back({input[sample].as<const std::uint8_t>(), output[sample].as<std::uint8_t>()});
            }
            runs.back().pixels += pixels;
        }

        const kernels::ColourConversion conversion{from_, to_, runs};
        const KernelContext& context = workspace.kernel;
#if KEEL_HAS_CUDA
        if (context.onGpu()) {
            return launch(CudaQueue{context.gpu.stream, context.gpu.multiprocessors}, *context.scratchpad, conversion);
        }
#endif
        launch(*context.cpu.threads, conversion);
    }

private:
    ColourSpace from_;
    ColourSpace to_;
};

}  // namespace

std::vector<OperatorType> colourSpaceOperators() {
    return {{"ColorSpaceConversion",
             makeOperator<ColourSpaceConversion>,
             {{"image_type", Parameter::Integer}, {"output_type", Parameter::Integer}}}};
}

}  // namespace keel::pipeline
