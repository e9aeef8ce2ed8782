#include <algorithm>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Convolution/Arrange.h"

namespace keel::kernels {
namespace {

template <class Bits>
void arrange(const ArrangeProblem& problem, std::int64_t feature) {
    const ConvolutionProblem& sizes = problem.convolution;
    Bits* const filter = static_cast<Bits*>(problem.filters) + feature * sizes.filterStride();
    for (int k = 0; k < sizes.depth(); k += sizes.groupChannels) {
        const Bits* const from =
            static_cast<const Bits*>(problem.from) + problem.layout.indexOf(sizes, static_cast<unsigned>(feature), k);
        for (int channel = 0; channel < sizes.groupChannels; ++channel)
            filter[k + channel] = from[channel * problem.layout.channel];
    }
    std::fill(filter + sizes.depth(), filter + sizes.filterStride(), Bits{});
}

}  // namespace

void launch(ThreadPool& threads, const ArrangeProblem& problem) {
    const ConvolutionProblem& sizes = problem.convolution;
    const auto arrangeOne = sizes.type == DType::F32 ? arrange<std::uint32_t> : arrange<std::uint16_t>;
    threads.forRows(sizes.features(), sizes.depth(), [&](std::int64_t feature) { arrangeOne(problem, feature); });
}

}  // namespace keel::kernels
