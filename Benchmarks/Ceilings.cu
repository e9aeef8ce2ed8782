#include <cublasLt.h>
#include <cuda_bf16.h>

#include <cmath>
#include <memory>
#include <stdexcept>

#include "Bench.h"
#include "Ceilings.h"

namespace keel::bench {
namespace {

template <class Status>
void check(Status status) {
    if (status != Status{})
        throw std::runtime_error("a ceiling could not be measured: error " + std::to_string(status));
}

/// Values spread over (-1, 1). Zeros would let the card run faster than real data does.
__global__ void fillKernel(__nv_bfloat16* data) {
    const std::size_t index = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
    std::uint64_t bits = index * 0x9e3779b97f4a7c15ULL;
    bits = (bits ^ bits >> 32) * 0xbf58476d1ce4e5b9ULL;
    data[index] = static_cast<float>(static_cast<std::int32_t>(bits >> 32)) * 0x1p-31F;
}

auto allocateFilled(std::size_t elements) {
    __nv_bfloat16* data = nullptr;
    check(cudaMalloc(&data, elements * sizeof *data));
    fillKernel<<<elements / 256, 256>>>(data);
    return std::unique_ptr<__nv_bfloat16, decltype(&cudaFree)>{data, cudaFree};
}

constexpr int readThreads = 256;
constexpr int threadLoads = 8;

__global__ void readKernel(uint4* data) {
    const uint4* const first = data + std::size_t{blockIdx.x} * readThreads * threadLoads + threadIdx.x;
    unsigned folded = 0;
#pragma unroll
    for (int i = 0; i < threadLoads; ++i) {
        const uint4 bits = __ldcs(first + i * readThreads);
        folded |= bits.x | bits.y | bits.z | bits.w;
    }
    if (folded == 0) data->x = 0;  // Never true, but it keeps the loads.
}

}  // namespace

double streamingReadRate(int device) {
    constexpr std::size_t bytes = std::size_t{4} << 30;
    constexpr int launches = 4;
    check(cudaSetDevice(device));
    const auto data = allocateFilled(bytes / 2);
    return launches * bytes / medianSeconds(9, [&] {
               for (int i = 0; i < launches; ++i) {
                   readKernel<<<bytes / 16 / readThreads / threadLoads, readThreads>>>(
                       reinterpret_cast<uint4*>(data.get()));
               }
               check(cudaDeviceSynchronize());
           });
}

double uploadRate(int device) {
    constexpr std::size_t bytes = std::size_t{1} << 30;
    check(cudaSetDevice(device));
    const auto data = allocateFilled(bytes / 2);
    void* pinned = nullptr;
    check(cudaMallocHost(&pinned, bytes));
    const std::unique_ptr<void, decltype(&cudaFreeHost)> owner{pinned, cudaFreeHost};
    check(cudaMemcpy(pinned, data.get(), bytes, cudaMemcpyDeviceToHost));
    return bytes / medianSeconds(5, [&] { check(cudaMemcpy(data.get(), pinned, bytes, cudaMemcpyHostToDevice)); });
}

double matrixProductRate(int device) {
    constexpr std::size_t side = 8192;
    constexpr std::size_t workspaceBytes = std::size_t{32} << 20;
    constexpr int launches = 4;
    check(cudaSetDevice(device));
    const auto memory = allocateFilled(3 * side * side + workspaceBytes / 2);
    const auto matrix = [&](int index) { return memory.get() + index * side * side; };

    cublasLtHandle_t handle = nullptr;
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t layout;
    const cublasOperation_t transpose = CUBLAS_OP_T;
    const float one = 1;
    const float zero = 0;
    check(cublasLtCreate(&handle));
    const std::unique_ptr<cublasLtContext, decltype(&cublasLtDestroy)> owner{handle, cublasLtDestroy};
    check(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    check(cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose));
    check(cublasLtMatrixLayoutInit(&layout, CUDA_R_16BF, side, side, side));
    return launches * 2.0 * side * side * side / medianSeconds(5, [&] {
               for (int i = 0; i < launches; ++i) {
                   check(cublasLtMatmul(handle, &product, &one, matrix(0), &layout, matrix(1), &layout, &zero,
                                        matrix(2), &layout, matrix(2), &layout, nullptr, matrix(3), workspaceBytes,
                                        nullptr));
               }
               check(cudaDeviceSynchronize());
           });
}

std::string shareOfBandwidth(double rate, double ceiling) {
    return std::to_string(std::lround(100 * rate / ceiling)) + "% of the card's " +
           std::to_string(std::lround(ceiling / 1e9)) + " GB/s";
}

std::size_t driverFreeBytes(int device) {
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaSetDevice(device));
    check(cudaMemGetInfo(&free, &total));
    return free;
}

}  // namespace keel::bench
