#include "Pipeline/Operators/Decoder/JpegScans.h"

#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

#include "Devices/Cuda/Runtime.h"
#include "Pipeline/Codecs/BaselineJpeg.h"
#include "Pipeline/Codecs/Codecs.h"
#include "Pipeline/Operators/Decoder/ImageDecoder.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {

using kernels::jpegCodePadding;
using kernels::JpegScan;
using kernels::JpegTables;

std::vector<std::optional<JpegScan>> locateJpegScans(const Workspace& workspace) {
    Scratchpad& scratchpad = workspace.scratchpad();
    std::vector<std::size_t> offsets{0};
    for (std::size_t sample = 0; sample < workspace.batchSize; ++sample) {
        const image::Bytes file = fileOf(workspace, sample);
        const std::size_t codeBytes = image::isJpeg(file) ? roundUp(file.size(), jpegCodePadding) + jpegCodePadding : 0;
        offsets.push_back(offsets.back() + sizeof(JpegTables) + codeBytes);
    }
    auto* const staged = scratchpad.allocatePinned<std::uint8_t>(offsets.back(), jpegCodePadding);
    std::vector<std::optional<image::BaselineJpeg>> jpegs(workspace.batchSize);
    forEachSample(workspace, [&](std::size_t sample, int) {
        std::uint8_t* const place = staged + offsets[sample];
        jpegs[sample] =
            image::unpackBaselineJpeg(fileOf(workspace, sample), *new (place) JpegTables, place + sizeof(JpegTables));
    });

    std::vector<std::uint32_t> intervalEnds;
    std::size_t blockCount = 0;
    for (const std::optional<image::BaselineJpeg>& jpeg : jpegs) {
        if (!jpeg) continue;
        intervalEnds.insert(intervalEnds.end(), jpeg->intervalEnds.begin(), jpeg->intervalEnds.end());
        blockCount += jpeg->layout.blocks();
    }
    std::vector<std::optional<JpegScan>> scans(jpegs.size());
    if (blockCount == 0) return scans;

    auto* const uploaded = scratchpad.allocateGpu<std::uint8_t>(offsets.back(), jpegCodePadding);
    checkCuda(cudaMemcpyAsync(uploaded, staged, offsets.back(), cudaMemcpyHostToDevice, workspace.stream()),
              "uploading JPEG codes");
    const std::uint32_t* ends = scratchpad.toGpu(intervalEnds);
    auto* blocks = scratchpad.allocateGpu<kernels::JpegBlock>(blockCount);
    auto* const acSteps = scratchpad.allocateGpu<kernels::HuffmanSteps>(2 * jpegs.size());
    int* const isDamaged = scratchpad.toPinned(std::vector<int>(jpegs.size()));
    std::vector<JpegScan> launched;
    for (std::size_t sample = 0; sample < jpegs.size(); ++sample) {
        const std::optional<image::BaselineJpeg>& jpeg = jpegs[sample];
        if (!jpeg) continue;
        launched.push_back({.layout = jpeg->layout,
                            .tables = reinterpret_cast<const JpegTables*>(uploaded + offsets[sample]),
                            .codes = uploaded + offsets[sample] + sizeof(JpegTables),
                            .intervalEnds = std::exchange(ends, ends + jpeg->intervalEnds.size()),
                            .blocks = std::exchange(blocks, blocks + jpeg->layout.blocks()),
                            .acSteps = acSteps + 2 * sample,
                            .isDamaged = isDamaged + sample});
        scans[sample] = launched.back();
    }
    kernels::locateJpegBlocks(workspace.kernel, launched);
    checkCuda(cudaStreamSynchronize(workspace.stream()), "checking JPEG codes");
    for (std::size_t sample = 0; sample < scans.size(); ++sample) {
        if (isDamaged[sample] != 0) scans[sample].reset();
    }
    return scans;
}

}  // namespace keel::pipeline
