#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Devices/Cuda/CudaQueue.h"

namespace keel {

/// y = activation(scale * x * weight^T + bias + addend) on row-major matrices, accumulated in fp32.
struct Matmul {
    DType type = DType::F32;
    DType outputType = DType::F32;  ///< Of y, bias and addend.
    std::int64_t rows = 0;
    std::int64_t inputs = 0;
    std::int64_t outputs = 0;
    Activation activation = Activation::None;
    const void* x = nullptr;
    const void* weight = nullptr;
    const void* bias = nullptr;
    const void* addend = nullptr;
    void* y = nullptr;
    /// With these, x and the weight are FP8, and each of their rows has a scale.
    const float* xScales = nullptr;
    const float* weightScales = nullptr;
    /// For several products at once, whose results lie one after another. Strides count elements.
    std::int64_t batches = 1;
    std::int64_t xStride = 0;
    std::int64_t weightStride = 0;
    bool isXTransposed = false;       ///< It is [inputs, rows].
    bool isWeightTransposed = false;  ///< It is [inputs, outputs].
    /// The elements from one stored row to the next, or zero if there is no gap. The addend's is that of y.
    std::int64_t xPitch = 0;
    std::int64_t weightPitch = 0;
    std::int64_t yPitch = 0;
    float scale = 1;
};

/// A context's cuBLASLt handle, and a plan for each kind of product that it has run.
class CublasLt {
public:
    CublasLt(int device, int architecture, std::span<std::byte> workspace);
    CublasLt(const CublasLt&) = delete;
    CublasLt& operator=(const CublasLt&) = delete;
    ~CublasLt();

    /// Whether products can have xScales and weightScales, which came with CUDA 12.9. It needs no GPU.
    static bool hasRowScales();

    /// Made at first use.
    cublasLtContext* handle();
    /// Enqueues the product. Returns false, having done nothing, if cuBLASLt has no kernel for it.
    bool tryEnqueue(CUstream_st* stream, const Matmul& product);

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace keel
