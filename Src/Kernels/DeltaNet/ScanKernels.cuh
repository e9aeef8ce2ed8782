#pragma once

#include "Kernels/DeltaNet/ScanBackward.cuh"
#include "Kernels/DeltaNet/ScanForward.cuh"

namespace keel::kernels {

template <class Products, class F>
__global__ __launch_bounds__(scanThreads, 2) void scanKernel(const __grid_constant__ ScanProblem problem) {
    const ScanPlace place{problem.p};
    place.forSequences(problem.p, [&](int sequence, ScanStages& stages) {
        HeadScan<Products, F>{problem.p, problem.records, place, stages}.run(sequence);
    });
}

template <class Products>
__global__ __launch_bounds__(scanThreads, 2) void scanBackKernel(const __grid_constant__ ScanProblem problem) {
    const ScanPlace place{problem.p};
    place.forSequences(problem.p, [&](int sequence, ScanStages& stages) {
        HeadScanBack<Products>{problem, place, stages}.run(sequence);
    });
}

template <class Products>
void launchScan(const CudaQueue& queue, const ScanProblem& problem) {
    const auto kernel = problem.dChannels != nullptr       ? scanBackKernel<Products>
                        : problem.records.tiles != nullptr ? scanKernel<Products, __nv_bfloat16>
                                                           : scanKernel<Products, __half>;
    launchKernel(queue, kernel, ScanPlace::shapeFor(problem.p), problem);
}

}  // namespace keel::kernels
