#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "Devices/Cuda/Runtime.h"
#include "Pipeline/Operators/Decoder/ImageDecoder.h"
#include "Pipeline/Operators/Decoder/JpegScans.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {
namespace {

using kernels::JpegScan;
using kernels::PlanarImage;

/// The GPU decodes sound baseline JPEGs. The host decodes all other files, or says what is wrong with them.
class MixedDecoder final : public ImageDecoder {
public:
    using ImageDecoder::ImageDecoder;

    void run(const Workspace& workspace) override {
        std::vector<PlanarImage> images(workspace.batchSize);
        reconstruct(workspace, locateJpegScans(workspace), images);
        decodeTheRest(workspace, images);
        kernels::interleavePlanes(workspace.kernel, images);
    }

private:
    void reconstruct(const Workspace& workspace, std::span<const std::optional<JpegScan>> scans,
                     std::span<PlanarImage> images) const {
        // One block holds all the planes, so that the scratch memory settles however the sizes vary.
        std::size_t blocks = 0;
        for (const std::optional<JpegScan>& scan : scans) blocks += scan ? scan->layout.blocks() : 0;
        auto* next =
            workspace.scratchpad().allocateGpu<std::uint8_t>(blocks * kernels::jpegBlockSamples, bufferAlignment);

        std::vector<kernels::JpegPlane> planes;
        for (std::size_t sample = 0; sample < scans.size(); ++sample) {
            const std::optional<JpegScan>& scan = scans[sample];
            if (!scan) continue;
            const kernels::JpegLayout& layout = scan->layout;
            const TensorView output = workspace.outputs[0][sample];
            const kernels::ColourSpace space = spaceOf(output.shape);
            const auto addPlane = [&](int component) -> const std::uint8_t* {
                if (component >= (space == kernels::ColourSpace::Grey ? 1 : layout.components)) return nullptr;
                planes.push_back({*scan, component, next});
                return std::exchange(next, next + std::size_t{kernels::jpegBlockSamples} * layout.blocksOf(component));
            };
            images[sample] = {.luma = addPlane(0),
                              .blue = addPlane(1),
                              .red = addPlane(2),
                              .pixels = output.as<std::uint8_t>(),
                              .height = static_cast<int>(output.shape[0]),
                              .width = static_cast<int>(output.shape[1]),
                              .lumaPitch = layout.blocksAcross(0) * kernels::jpegBlockSide,
                              .chromaPitch = layout.blocksAcross(1) * kernels::jpegBlockSide,
                              .chromaAcross = layout.lumaAcross,
                              .chromaDown = layout.lumaDown,
                              .space = space};
        }
        kernels::reconstructJpegPlanes(workspace.kernel, planes);
    }

    /// The samples that have no planes are uploaded together, and pose as grey images, which the kernel copies.
    void decodeTheRest(const Workspace& workspace, std::span<PlanarImage> images) const {
        const TensorListView& outputs = workspace.outputs[0];
        std::vector<std::pair<std::size_t, std::size_t>> onHost;
        std::size_t bytes = 0;
        for (std::size_t sample = 0; sample < images.size(); ++sample) {
            if (images[sample].luma != nullptr) continue;
            onHost.emplace_back(sample, std::exchange(bytes, bytes + outputs.shape()[sample].elements()));
        }
        if (onHost.empty()) return;
        auto* const staged = workspace.scratchpad().allocatePinned<std::uint8_t>(bytes);
        auto* const uploaded = workspace.scratchpad().allocateGpu<std::uint8_t>(bytes);
        workspace.kernel.cpu.threads->forEach(std::ssize(onHost), [&](std::size_t task, int) {
            const auto [sample, offset] = onHost[task];
            blameSample(sample, [&] { decodeOnHost(workspace, sample, staged + offset); });
            const TensorView output = outputs[sample];
            const auto rowBytes = static_cast<int>(output.shape[1] * output.shape[2]);
            images[sample] = {.luma = uploaded + offset,
                              .pixels = output.as<std::uint8_t>(),
                              .height = static_cast<int>(output.shape[0]),
                              .width = rowBytes,
                              .lumaPitch = rowBytes,
                              .space = kernels::ColourSpace::Grey};
        });
        checkCuda(cudaMemcpyAsync(uploaded, staged, bytes, cudaMemcpyHostToDevice, workspace.stream()),
                  "uploading decoded images");
    }
};

}  // namespace

std::unique_ptr<BatchOperator> makeMixedDecoder(const OperatorSetup& setup) {
    return makeOperator<MixedDecoder>(setup);
}

}  // namespace keel::pipeline
