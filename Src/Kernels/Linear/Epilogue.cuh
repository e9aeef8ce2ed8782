#pragma once

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Linear/Linear.h"

// What happens to a finished dot product, in the kernels that do not leave it to cuBLASLt.
namespace keel::kernels {

/// An element of the bias or the residual, or zero if there is none.
template <class T>
__device__ float loadOutputOperand(const LinearProblem& p, const void* operand, std::int64_t index) {
    if (operand == nullptr) return 0;
    return p.outputType == DType::F32 ? loadElement<float>(operand, index) : loadElement<T>(operand, index);
}

template <class T>
__device__ void storeOutput(const LinearProblem& p, std::int64_t index, float value) {
    p.outputType == DType::F32 ? storeElement<float>(p.y, index, value) : storeElement<T>(p.y, index, value);
}

/// A weight row's scale and bias.
template <class T>
struct RowTerms {
    float scale = 1;
    float bias = 0;

    RowTerms() = default;
    __device__ RowTerms(const LinearProblem& p, std::int64_t row) : bias(loadOutputOperand<T>(p, p.bias, row)) {
        if (p.quantization == Quantization::Fp8) scale = p.quantized().scales<float>(p.weight)[row];
    }

    __device__ float operator()(float sum) const { return sum * scale + bias; }
};

}  // namespace keel::kernels
