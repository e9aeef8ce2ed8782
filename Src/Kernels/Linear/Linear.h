#pragma once

#include <cstdint>

#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// y = activation(x * weight^T + bias) + residual, accumulated in fp32 and rounded once.
struct LinearProblem {
    DType type = DType::F32;        ///< Of x, weight and the norm's parameters.
    DType outputType = DType::F32;  ///< Of y, bias and residual: `type` or F32.
    std::int64_t rows = 0;
    std::int64_t inputs = 0;
    std::int64_t outputs = 0;
    Activation activation = Activation::None;
    const void* x = nullptr;         ///< [rows, inputs]
    const void* weight = nullptr;    ///< [outputs, inputs]
    const void* bias = nullptr;      ///< [outputs], or null
    const void* residual = nullptr;  ///< [rows, outputs], or null
    void* y = nullptr;               ///< [rows, outputs]

    // The rest is only for CUDA problems that fitsFewRowKernel accepts.

    /// Weight and bias hold `outputs` gate rows and then as many more; the activated gate multiplies the second half.
    bool gated = false;
    /// With a gain, x is normalised first.
    const void* normGain = nullptr;
    const void* normBias = nullptr;
    NormKind normKind = NormKind::Rms;
    float normEpsilon = 0;
};

inline constexpr std::int64_t fewRowLimit = 4;

/// Whether CUDA streams the weights past x held in shared memory, which also fuses the norm and the gate.
constexpr bool fitsFewRowKernel(const LinearProblem& problem) {
    constexpr std::int64_t sharedBytes = 96 << 10;  // What every card from sm_80 on gives one block.
    const std::int64_t rowBytes = problem.inputs * static_cast<std::int64_t>(sizeOf(problem.type));
    const std::int64_t heldRows = problem.rows > 2 ? fewRowLimit : problem.rows;
    return problem.rows <= fewRowLimit && rowBytes % 16 == 0 && heldRows * rowBytes <= sharedBytes;
}

void launch(const CudaQueue& queue, const LinearProblem& problem);
void launch(ThreadPool& threads, const LinearProblem& problem);

}  // namespace keel::kernels
