#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "Pipeline/Operators/Decoder/ImageDecoder.h"
#include "Pipeline/Operators/Decoder/Orientation.h"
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

/// Only the images that need turning pass through scratch memory.
class UprightDecoder final : public BatchOperator {
public:
    explicit UprightDecoder(std::unique_ptr<BatchOperator> decoder) : decoder_(std::move(decoder)) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        std::vector<OutputDescription> outputs = decoder_->setup(workspace);
        std::vector<TensorShape> shapes(workspace.batchSize);
        for (std::size_t i = 0; i < shapes.size(); ++i) {
            shapes[i] = swappedIf(orientationOf(fileOf(workspace, i)).swapsAxes, outputs[0].shape[i]);
        }
        outputs[0].shape = std::move(shapes);
        return outputs;
    }

    void run(const Workspace& workspace) override {
        const MemoryKind kind = workspace.kernel.onGpu() ? MemoryKind::Device : MemoryKind::Host;
        kernels::RearrangeProblem turning{.rule = {DType::U8, DType::U8}};
        std::vector<void*> places(workspace.batchSize);
        std::vector<TensorShape> shapes(workspace.batchSize);
        for (std::size_t i = 0; i < shapes.size(); ++i) {
            const TensorView output = workspace.outputs[0][i];
            const Orientation orientation = orientationOf(fileOf(workspace, i));
            shapes[i] = swappedIf(orientation.swapsAxes, output.shape);
            places[i] = output.data;
            if (orientation == Orientation{}) continue;
            places[i] = workspace.scratchpad().allocate(kind, output.bytes(), bufferAlignment);
            turning.windows.push_back(uprightView({places[i], DType::U8, shapes[i]}, orientation));
            turning.windows.back().to = output.data;
        }

        const TensorListView stored{std::move(places), DType::U8, std::move(shapes), "HWC"};
        Workspace decoding = workspace;
        decoding.outputs = {&stored, 1};
        decoder_->run(decoding);
        if (!turning.windows.empty()) rearrange(workspace.kernel, turning);
    }

private:
    std::unique_ptr<BatchOperator> decoder_;
};

}  // namespace

std::unique_ptr<BatchOperator> makeUpright(std::unique_ptr<BatchOperator> decoder) {
    return std::make_unique<UprightDecoder>(std::move(decoder));
}

}  // namespace keel::pipeline
