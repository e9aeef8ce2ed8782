#include "Pipeline/Operators/Decoder/ValidateJpegs.h"

#include <cstddef>
#include <cstdint>
#include <utility>

#include "Devices/Cuda/Runtime.h"
#include "Pipeline/Kernels/Huffman/Huffman.h"
#include "Pipeline/Operators/Decoder/ImageDecoder.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {

std::vector<std::optional<image::BaselineJpeg>> validateJpegs(const Workspace& workspace) {
    using image::BaselineJpeg;
    using kernels::huffmanPadding;

    std::vector<std::size_t> offsets{0};
    for (const TensorShape& file : workspace.inputs[0].shape()) {
        offsets.push_back(
            roundUp(offsets.back() + BaselineJpeg::tableBytes + file.elements() + huffmanPadding, huffmanPadding));
    }
    auto* const staged = workspace.scratchpad().allocatePinned<std::uint8_t>(offsets.back(), huffmanPadding);
    auto* const uploaded = workspace.scratchpad().allocateGpu<std::uint8_t>(offsets.back(), huffmanPadding);
    std::vector<std::optional<BaselineJpeg>> jpegs(workspace.batchSize);
    forEachSample(workspace, [&](std::size_t sample, int) {
        jpegs[sample] = image::unpackBaselineJpeg(fileOf(workspace, sample), staged + offsets[sample]);
    });

    int* const isDamaged = workspace.scratchpad().toPinned(std::vector<int>(jpegs.size()));
    std::vector<kernels::HuffmanInterval> intervals;
    for (std::size_t sample = 0; sample < jpegs.size(); ++sample) {
        if (!jpegs[sample]) continue;
        const BaselineJpeg& jpeg = *jpegs[sample];
        std::uint32_t begin = 0;
        for (const BaselineJpeg::Interval& interval : jpeg.intervals) {
            intervals.push_back({.tables = uploaded + offsets[sample],
                                 .codes = uploaded + offsets[sample] + BaselineJpeg::tableBytes,
                                 .begin = std::exchange(begin, interval.end),
                                 .end = interval.end,
                                 .units = interval.units,
                                 .blocksInUnit = jpeg.blocksInUnit,
                                 .dcChoices = jpeg.dcChoices,
                                 .acChoices = jpeg.acChoices,
                                 .isDamaged = isDamaged + sample});
        }
    }
    if (!intervals.empty()) {
        checkCuda(cudaMemcpyAsync(uploaded, staged, offsets.back(), cudaMemcpyHostToDevice, workspace.stream()),
                  "uploading JPEG codes");
        kernels::checkHuffmanCodes(workspace.kernel, intervals);
    }
    checkCuda(cudaStreamSynchronize(workspace.stream()), "checking JPEG codes");
    for (std::size_t sample = 0; sample < jpegs.size(); ++sample) {
        if (isDamaged[sample] != 0) jpegs[sample].reset();
    }
    return jpegs;
}

}  // namespace keel::pipeline
