#include <array>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Operators/Decoder/ImageDecoder.h"
#include "Pipeline/Operators/Decoder/Orientation.h"
#include "Pipeline/Operators/ForEachSample.h"
#include "Pipeline/Operators/Rearrange/WindowOperator.h"

namespace keel::pipeline {
namespace {

TensorShape swappedIf(bool swaps, const TensorShape& image) {
    return swaps ? TensorShape{image[1], image[0], image[2]} : image;
}

kernels::Window uprightView(const TensorView& stored, Orientation orientation) {
    kernels::Window window = kernels::Window::over(stored);
    if (orientation.reversesHeight) window.reverse(0);
    if (orientation.reversesWidth) window.reverse(1);
    if (orientation.swapsAxes) window.permute(std::array{1, 0, 2});
    return window;
}

/// White is an integer type's largest value, and otherwise one.
float whiteOf(DType type) {
    return kernels::withElementOf(type, []<class T>(T) {
        if constexpr (std::is_integral_v<T>) return static_cast<float>(kernels::largestOf<T>);
        return 1.F;
    });
}

/// Only the images that need turning or converting pass through scratch memory.
class FinishedDecoder final : public BatchOperator {
public:
    FinishedDecoder(std::unique_ptr<BatchOperator> decoder, bool turnsUpright, DType type)
        : decoder_(std::move(decoder)), turnsUpright_(turnsUpright), type_(type) {
        if (type == DType::Bool || sizeOf(type) > sizeof(float)) {
            OperatorSetup::refuse("dtype", formatted("is {}; expected numbers of up to 32 bits", toString(type)));
        }
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        std::vector<OutputDescription> outputs = decoder_->setup(workspace);
        std::vector<TensorShape> shapes(workspace.batchSize);
        forEachSample(workspace, [&](std::size_t sample, int) {
            if (sizeOf(type_) > 1 && image::readHeader(fileOf(workspace, sample)).hasWideSamples) {
                OperatorSetup::refuse("dtype", formatted("is {}, but only 8 bits of the image's wider samples can be "
                                                         "decoded; expected uint8",
                                                         toString(type_)));
            }
            shapes[sample] = swappedIf(turnOf(workspace, sample).swapsAxes, outputs[0].shape[sample]);
        });
        return {{type_, std::move(shapes), "HWC"}};
    }

    void run(const Workspace& workspace) override {
        const MemoryKind kind = workspace.kernel.onGpu() ? MemoryKind::Device : MemoryKind::Host;
        const bool converts = type_ != DType::U8;
        kernels::RearrangeProblem finishing{
            .rule = {DType::U8, type_, converts ? kernels::Treatment::Normalize : kernels::Treatment::None},
            .channels = {{.scale = whiteOf(type_) / UINT8_MAX}}};
        std::vector<void*> places(workspace.batchSize);
        std::vector<TensorShape> shapes(workspace.batchSize);
        for (std::size_t i = 0; i < shapes.size(); ++i) {
            const TensorView output = workspace.outputs[0][i];
            const Orientation orientation = turnOf(workspace, i);
            shapes[i] = swappedIf(orientation.swapsAxes, output.shape);
            places[i] = output.data;
            if (orientation == Orientation{} && !converts) continue;
            places[i] = workspace.scratchpad().allocate(kind, shapes[i].elements(), bufferAlignment);
            finishing.windows.push_back(uprightView({places[i], DType::U8, shapes[i]}, orientation));
            finishing.windows.back().to = output.data;
        }

        const TensorListView stored{std::move(places), DType::U8, std::move(shapes), "HWC"};
        Workspace decoding = workspace;
        decoding.outputs = {&stored, 1};
        decoder_->run(decoding);
        if (!finishing.windows.empty()) rearrange(workspace.kernel, finishing);
    }

private:
    Orientation turnOf(const Workspace& workspace, std::size_t sample) const {
        return turnsUpright_ ? orientationOf(fileOf(workspace, sample)) : Orientation{};
    }

    std::unique_ptr<BatchOperator> decoder_;
    bool turnsUpright_;
    DType type_;
};

}  // namespace

std::unique_ptr<BatchOperator> makeFinished(std::unique_ptr<BatchOperator> decoder, bool turnsUpright, DType type) {
    return std::make_unique<FinishedDecoder>(std::move(decoder), turnsUpright, type);
}

RegionChooser inStoredImage(RegionChooser ofUpright) {
    return [chooser = std::move(ofUpright)](const Workspace& workspace, std::size_t sample, int height, int width) {
        const Orientation orientation = orientationOf(fileOf(workspace, sample));
        const bool swaps = orientation.swapsAxes;
        kernels::Region region = chooser(workspace, sample, swaps ? width : height, swaps ? height : width);
        if (swaps) region = {region.left, region.top, region.width, region.height};
        if (orientation.reversesHeight) region.top = height - region.bottom();
        if (orientation.reversesWidth) region.left = width - region.right();
        return region;
    };
}

}  // namespace keel::pipeline
