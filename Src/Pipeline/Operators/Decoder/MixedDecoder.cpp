#include <array>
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

using kernels::JpegLayout;
using kernels::JpegScan;
using kernels::PlanarImage;
using kernels::Region;

std::size_t bytesOf(const kernels::JpegPlane& plane) {
    return std::size_t{kernels::jpegBlockSamples} * plane.blocks.height * plane.blocks.width;
}

/// The planes start at the first unit that is needed, and pass for an image that ends with the needed pixels.
PlanarImage imageOver(const JpegLayout& layout, const Region& needed, const Region& wanted) {
    constexpr int side = kernels::jpegBlockSide;
    const Region luma = layout.blocksUnder(needed, 0);
    const int top = luma.top * side;
    const int left = luma.left * side;
    return {.height = needed.bottom() - top,
            .width = needed.right() - left,
            .wanted = {wanted.top - top, wanted.left - left, wanted.height, wanted.width},
            .lumaPitch = luma.width * side,
            .chromaPitch = layout.blocksUnder(needed, 1).width * side,
            .chromaAcross = layout.lumaAcross,
            .chromaDown = layout.lumaDown};
}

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
    /// Only the blocks that the wanted pixels need are reconstructed.
    void reconstruct(const Workspace& workspace, std::span<const std::optional<JpegScan>> scans,
                     std::span<PlanarImage> images) const {
        std::vector<kernels::JpegPlane> planes;
        std::vector<const std::uint8_t**> readers;
        for (std::size_t sample = 0; sample < scans.size(); ++sample) {
            if (!scans[sample]) continue;
            const JpegLayout& layout = scans[sample]->layout;
            const Region wanted = regionOf(workspace, sample, layout.height, layout.width);
            const Region needed =
                wanted.widened(kernels::chromaMargin * layout.lumaDown, kernels::chromaMargin * layout.lumaAcross,
                               layout.height, layout.width);
            const TensorView output = workspace.outputs[0][sample];
            PlanarImage& image = images[sample] = imageOver(layout, needed, wanted);
            image.pixels = output.as<std::uint8_t>();
            image.space = spaceOf(output.shape);
            const int components = image.space == kernels::ColourSpace::Grey ? 1 : layout.components;
            for (int component = 0; component < components; ++component) {
                planes.push_back({*scans[sample], component, layout.blocksUnder(needed, component)});
                readers.push_back(std::array{&image.luma, &image.blue, &image.red}[component]);
            }
        }

        // One block holds all the planes, so that the scratch memory settles however the sizes vary.
        std::size_t bytes = 0;
        for (const kernels::JpegPlane& plane : planes) bytes += bytesOf(plane);
        auto* next = workspace.scratchpad().allocateGpu<std::uint8_t>(bytes, bufferAlignment);
        for (std::size_t i = 0; i < planes.size(); ++i) {
            *readers[i] = planes[i].samples = std::exchange(next, next + bytesOf(planes[i]));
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
                              .wanted = {.height = static_cast<int>(output.shape[0]), .width = rowBytes},
                              .lumaPitch = rowBytes,
                              .space = kernels::ColourSpace::Grey};
        });
        checkCuda(cudaMemcpyAsync(uploaded, staged, bytes, cudaMemcpyHostToDevice, workspace.stream()),
                  "uploading decoded images");
    }
};

}  // namespace

std::unique_ptr<BatchOperator> makeMixedDecoder(const OperatorSetup& setup, RegionChooser chooser) {
    return std::make_unique<MixedDecoder>(setup, std::move(chooser));
}

}  // namespace keel::pipeline
