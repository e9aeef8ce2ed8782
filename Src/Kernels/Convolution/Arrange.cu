#include "Kernels/Convolution/Arrange.h"
#include "Kernels/Cuda/Packs.cuh"

namespace keel::kernels {
namespace {

template <class Bits>
__global__ void arrangeKernel(ArrangeProblem p) {
    pdlWaitAndTrigger();
    const ConvolutionProblem& sizes = p.convolution;
    const auto [feature, k] = placeOfThread<1>(sizes.filterStride());
    if (feature >= sizes.features()) return;
    static_cast<Bits*>(p.filters)[gridThread()] =
        k < sizes.depth() ? static_cast<const Bits*>(p.from)[p.layout.indexOf(sizes, feature, k)] : 0;
}

}  // namespace

void launch(const CudaQueue& queue, const ArrangeProblem& p) {
    const ConvolutionProblem& sizes = p.convolution;
    LaunchShape shape = threadPerPack(std::int64_t{sizes.features()} * sizes.filterStride());
    shape.feedsEarlyReads = true;
    launchKernel(queue, sizes.type == DType::F32 ? arrangeKernel<std::uint32_t> : arrangeKernel<std::uint16_t>, shape,
                 p);
}

}  // namespace keel::kernels
