#include "../Check.h"
#include "Polynomial.h"

__global__ void polynomialKernel(const float* coefficients, int terms, const float* x, float* y, std::int64_t size) {
    const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (i < size) y[i] = evaluate(coefficients, terms, x[i]);
}

void polynomialOnGpu(const keel::KernelContext& kernel, const float* coefficients, int terms, const float* x, float* y,
                     std::int64_t size) {
    if (size == 0) return;
    polynomialKernel<<<keel::ceilDiv(size, 256), 256, 0, kernel.gpu.stream>>>(coefficients, terms, x, y, size);
    check(cudaGetLastError());
}
