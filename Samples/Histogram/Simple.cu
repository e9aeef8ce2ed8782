#include "../Check.h"
#include "Histogram.h"

__global__ void countPixels(const std::uint8_t* pixels, std::size_t size, int* counts, int bins) {
    for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += gridDim.x * blockDim.x) {
        atomicAdd(&counts[pixels[i] % bins], 1);
    }
}

void simpleHistogram(const keel::Workspace& workspace, int bins) {
    for (std::size_t i = 0; i < workspace.inputs[0].size(); ++i) {
        const keel::TensorView image = workspace.inputs[0][i], counts = workspace.outputs[0][i];
        check(cudaMemsetAsync(counts.data, 0, counts.bytes(), workspace.stream()));
        countPixels<<<256, 256, 0, workspace.stream()>>>(image.as<std::uint8_t>(), image.bytes(), counts.as<int>(),
                                                         bins);
        check(cudaGetLastError());
    }
}
