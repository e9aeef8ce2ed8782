#include "Histogram.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <stdexcept>

using namespace keel;

namespace {

void cpuHistogram(const Workspace& workspace, int bins) {
    const TensorListView& images = workspace.inputs[0];
    workspace.kernel.cpu.threads->forEach(static_cast<std::int64_t>(images.size()), [&](std::int64_t sample, int) {
        // Neighbouring pixels are often equal, and would wait for each other in one table.
        std::array<std::array<std::uint32_t, 256>, 4> tables{};
        const std::span pixels{images[sample].as<const std::uint8_t>(), images[sample].bytes()};
        for (std::size_t i = 0; i < pixels.size(); ++i) ++tables[i % tables.size()][pixels[i]];

        auto* const counts = workspace.outputs[0][sample].as<std::uint32_t>();
        std::fill_n(counts, bins, 0);
        for (const auto& table : tables) {
            for (int value = 0; value < 256; ++value) counts[value % bins] += table[value];
        }
    });
}

}  // namespace

Histogram::Histogram(int bins, Kernel kernel) : bins_(bins), kernel_(kernel) {
    if (bins <= 0) throw std::invalid_argument("a histogram needs one bin or more");
}

std::vector<OutputDescription> Histogram::setup(const Workspace& workspace) const {
    if (workspace.inputs.size() != 1 || workspace.inputs[0].type() != DType::U8) {
        throw std::invalid_argument("a histogram takes one input, of uint8");
    }
    return {{DType::I32, TensorListShape::uniform(workspace.inputs[0].size(), {bins_})}};
}

void Histogram::run(const Workspace& workspace) {
    if (!workspace.kernel.onGpu()) return cpuHistogram(workspace, bins_);
#if KEEL_HAS_CUDA
    kernel_ == Kernel::Tuned ? tunedHistogram(workspace, bins_) : simpleHistogram(workspace, bins_);
#endif
}
