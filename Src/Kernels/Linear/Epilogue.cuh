#pragma once

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Linear/Linear.h"

// The GEMM epilogue: what happens to a finished dot product, in the kernels that do not leave it to cuBLASLt.
namespace keel::kernels {

/// An element of the bias or the residual, or zero if there is none. It is kept as bits until it is used, since
/// converting it would wait for the load.
template <class T>
class OutputOperand {
public:
    OutputOperand() = default;
    __device__ OutputOperand(const LinearProblem& p, const void* operand, std::int64_t index) {
        if (operand == nullptr) return;
        bits_ = p.outputType == DType::F32 ? static_cast<const std::uint32_t*>(operand)[index]
                                           : static_cast<const std::uint16_t*>(operand)[index];
    }

    __device__ float value(const LinearProblem& p) const {
        if constexpr (sizeof(T) == 2) {
            if (p.outputType != DType::F32) return static_cast<float>(bitsAs<T>(static_cast<std::uint16_t>(bits_)));
        }
        return bitsAs<float>(bits_);
    }

private:
    std::uint32_t bits_ = 0;
};

template <class T>
__device__ void storeOutput(const LinearProblem& p, std::int64_t index, float value) {
    p.outputType == DType::F32 ? storeElement<float>(p.y, index, value) : storeElement<T>(p.y, index, value);
}

/// A weight row's scale and bias.
template <class Format>
struct RowTerms {
    float scale = 1;
    OutputOperand<typename Format::Element> bias;

    RowTerms() = default;
    __device__ RowTerms(const LinearProblem& p, std::int64_t row) : bias(p, p.bias, row) {
        if constexpr (Format::hasRowScale) scale = Format::rowScale(p.quantized(), p.weight, row);
    }

    __device__ float operator()(const LinearProblem& p, float sum) const { return sum * scale + bias.value(p); }
};

}  // namespace keel::kernels
