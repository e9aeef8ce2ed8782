#pragma once

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Linear/Linear.h"

// What happens to a finished dot product, in the kernels that do not leave it to cuBLASLt.
namespace keel::kernels {

/// An element of the bias or the residual, or zero if there is none. It is kept as bits until it is used, since
/// converting it would wait for the load.
template <class T>
class OutputOperand {
public:
    OutputOperand() = default;
    __device__ OutputOperand(const LinearProblem& p, const void* operand, std::int64_t index) {
        if (operand == nullptr) return;
        if (p.outputType == DType::F32) {
            wide_ = static_cast<const float*>(operand)[index];
        } else {
            narrow_ = static_cast<const T*>(operand)[index];
        }
    }

    __device__ float value() const { return wide_ + static_cast<float>(narrow_); }

private:
    float wide_ = 0;
    T narrow_{};
};

template <class T>
__device__ void storeOutput(const LinearProblem& p, std::int64_t index, float value) {
    p.outputType == DType::F32 ? storeElement<float>(p.y, index, value) : storeElement<T>(p.y, index, value);
}

/// A weight row's scale and bias.
template <class T>
struct RowTerms {
    float scale = 1;
    OutputOperand<T> bias;

    RowTerms() = default;
    __device__ RowTerms(const LinearProblem& p, std::int64_t row) : bias(p, p.bias, row) {
        if (p.quantization == Quantization::Fp8) scale = p.quantized().scales<float>(p.weight)[row];
    }

    __device__ float operator()(float sum) const { return sum * scale + bias.value(); }
};

}  // namespace keel::kernels
