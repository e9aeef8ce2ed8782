#include "../Check.h"
#include "Kernels.h"

namespace {

__device__ float inputOf(int frame) {
    return static_cast<float>(frame - 100 * static_cast<int>(threadIdx.x));
}

__global__ void produceKernel(const Tally* tally, float* x) {
    x[threadIdx.x] = inputOf(tally->frames);
}

__global__ void consumeKernel(Tally* tally, const float* y) {
    const int wrong = __syncthreads_count(y[threadIdx.x] != fmaxf(2 * inputOf(tally->frames) + 1, 0));
    if (threadIdx.x == 0) *tally = {tally->frames + 1, tally->wrong + wrong};
}

}  // namespace

void produce(cudaStream_t stream, const Tally* tally, float* x) {
    produceKernel<<<1, width, 0, stream>>>(tally, x);
    check(cudaGetLastError());
}

void consume(cudaStream_t stream, Tally* tally, const float* y) {
    consumeKernel<<<1, width, 0, stream>>>(tally, y);
    check(cudaGetLastError());
}
