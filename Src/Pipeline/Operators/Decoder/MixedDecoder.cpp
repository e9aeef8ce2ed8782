#include <algorithm>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "Pipeline/Codecs/BaselineJpeg.h"
#include "Pipeline/Operators/Decoder/ImageDecoder.h"
#include "Pipeline/Operators/Decoder/NvjpegDecoder.h"
#include "Pipeline/Operators/Decoder/ValidateJpegs.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {
namespace {

using kernels::PlanarImage;

constexpr int pitchAlignment = 64;

/// nvJPEG decodes to planes, and a kernel makes pixels of them as libjpeg would. nvJPEG does not notice damage, so it
/// gets only files that validateJpegs has passed. All others are decoded, or refused, on the host.
class MixedDecoder final : public ImageDecoder {
public:
    explicit MixedDecoder(const OperatorSetup& setup) : ImageDecoder(setup) {
        const auto add = [&](nvjpegBackend_t backend) {
            if (auto decoder = NvjpegDecoder::make(backend, setup.allocator())) decoders_.push_back(std::move(decoder));
        };
        // Sharing a batch with the CUDA back end or with idle cores is slower than giving the hardware all of it.
        if (setup.real("hw_decoder_load", 1) > 0) add(NVJPEG_BACKEND_HARDWARE);
        add(NVJPEG_BACKEND_GPU_HYBRID);
    }

    void run(const Workspace& workspace) override {
        const std::vector<std::optional<image::BaselineJpeg>> jpegs = validateJpegs(workspace);
        const std::vector<const NvjpegDecoder*> routes = chooseDecoders(workspace, jpegs);
        std::vector<PlanarImage> images(workspace.batchSize);
        std::vector<std::vector<Job>> jobs(decoders_.size());
        std::vector<Call> calls;
        for (std::size_t i = 0; i < decoders_.size(); ++i) {
            for (std::size_t sample = 0; sample < routes.size(); ++sample) {
                if (routes[sample] != decoders_[i].get()) continue;
                images[sample] = describePlanes(workspace.outputs[0][sample], *jpegs[sample]);
                jobs[i].push_back({sample, jpegs[sample]->bytes});
            }
            allocatePlanes(workspace.scratchpad(), jobs[i], images);
            std::size_t lane = 0;
            for (const std::span<const Job> share : decoders_[i]->shareAmongLanes(jobs[i])) {
                calls.push_back({decoders_[i].get(), lane++, share});
            }
        }
        decodeAll(workspace, calls, images);
        // The samples of a call that failed have lost their planes. The host decodes them or names the one at fault.
        decodeAll(workspace, {}, images);
        kernels::interleavePlanes(workspace.kernel, images);
    }

private:
    using Job = NvjpegDecoder::Job;

    struct Call {
        NvjpegDecoder* decoder = nullptr;
        std::size_t lane = 0;
        std::span<const Job> jobs;
    };

    /// Null for the host.
    std::vector<const NvjpegDecoder*> chooseDecoders(const Workspace& workspace,
                                                     std::span<const std::optional<image::BaselineJpeg>> jpegs) {
        for (const auto& decoder : decoders_) decoder->prepareFor(*workspace.kernel.cpu.threads);
        std::vector<const NvjpegDecoder*> routes(jpegs.size());
        forEachSample(workspace, [&](std::size_t sample, int thread) {
            if (!jpegs[sample]) return;
            const auto found = std::ranges::find_if(
                decoders_, [&](const auto& decoder) { return decoder->accepts(jpegs[sample]->bytes, thread); });
            if (found != decoders_.end()) routes[sample] = found->get();
        });
        return routes;
    }

    PlanarImage describePlanes(const TensorView& output, const image::BaselineJpeg& jpeg) const {
        const auto width = static_cast<int>(output.shape[1]);
        return {.pixels = static_cast<std::uint8_t*>(output.data),
                .height = static_cast<int>(output.shape[0]),
                .width = width,
                .lumaPitch = roundUp(width, pitchAlignment),
                .chromaPitch = jpeg.hasChroma ? roundUp(ceilDiv(width, jpeg.chromaAcross), pitchAlignment) : 0,
                .chromaAcross = jpeg.chromaAcross,
                .chromaDown = jpeg.chromaDown,
                .space = spaceOf(output.shape)};
    }

    /// One block holds them all, so that the scratch memory settles however the sizes vary.
    static void allocatePlanes(Scratchpad& scratchpad, std::span<Job> jobs, std::span<PlanarImage> images) {
        const auto lumaBytes = [](const PlanarImage& image) { return std::size_t(image.lumaPitch) * image.height; };
        const auto chromaBytes = [](const PlanarImage& image) {
            return std::size_t(image.chromaPitch) * ceilDiv(image.height, image.chromaDown);
        };
        std::size_t bytes = 0;
        for (const Job& job : jobs) bytes += lumaBytes(images[job.sample]) + 2 * chromaBytes(images[job.sample]);
        std::uint8_t* next = scratchpad.allocateGpu<std::uint8_t>(bytes, bufferAlignment);

        for (Job& job : jobs) {
            PlanarImage& image = images[job.sample];
            const auto place = [&](int plane, int pitch, std::size_t size) {
                job.planes.pitch[plane] = pitch;
                return job.planes.channel[plane] = size > 0 ? std::exchange(next, next + size) : nullptr;
            };
            image.luma = place(0, image.lumaPitch, lumaBytes(image));
            image.blue = place(1, image.chromaPitch, chromaBytes(image));
            image.red = place(2, image.chromaPitch, chromaBytes(image));
        }
    }

    /// Makes the calls, while the other threads decode the samples that have no planes. Those are uploaded together,
    /// and pose as grey images, which the kernel copies.
    void decodeAll(const Workspace& workspace, std::span<const Call> calls, std::span<PlanarImage> images) const {
        const TensorListView& outputs = workspace.outputs[0];
        std::vector<std::pair<std::size_t, std::size_t>> onHost;
        std::size_t bytes = 0;
        for (std::size_t sample = 0; sample < images.size(); ++sample) {
            if (images[sample].luma != nullptr) continue;
            onHost.emplace_back(sample, std::exchange(bytes, bytes + outputs.shape()[sample].elements()));
        }
        auto* const staged = workspace.scratchpad().allocatePinned<std::uint8_t>(bytes);
        auto* const uploaded = workspace.scratchpad().allocateGpu<std::uint8_t>(bytes);

        const auto makeCall = [&](const Call& call) {
            if (call.decoder->decode(call.lane, call.jobs, workspace.stream())) return;
            for (const Job& job : call.jobs) images[job.sample] = {};
        };
        const auto stage = [&](std::size_t sample, std::size_t offset) {
            blameSample(sample, [&] { decodeOnHost(workspace, sample, staged + offset); });
            const TensorView output = outputs[sample];
            const auto rowBytes = static_cast<int>(output.shape[1] * output.shape[2]);
            images[sample] = {.luma = uploaded + offset,
                              .pixels = output.as<std::uint8_t>(),
                              .height = static_cast<int>(output.shape[0]),
                              .width = rowBytes,
                              .lumaPitch = rowBytes,
                              .space = kernels::ColourSpace::Grey};
        };
        workspace.kernel.cpu.threads->forEach(std::ssize(calls) + std::ssize(onHost), [&](std::size_t task, int) {
            task < calls.size() ? makeCall(calls[task]) : std::apply(stage, onHost[task - calls.size()]);
        });
        if (bytes == 0) return;
        checkCuda(cudaMemcpyAsync(uploaded, staged, bytes, cudaMemcpyHostToDevice, workspace.stream()),
                  "uploading decoded images");
    }

    std::vector<std::unique_ptr<NvjpegDecoder>> decoders_;  ///< In order of preference.
};

}  // namespace

std::unique_ptr<BatchOperator> makeMixedDecoder(const OperatorSetup& setup) {
    return makeOperator<MixedDecoder>(setup);
}

}  // namespace keel::pipeline
