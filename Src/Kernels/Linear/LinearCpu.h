#pragma once

#include <cstdint>

#include "Kernels/Linear/Linear.h"

// What a plan needs to know of the CPU's linear layers. None of it depends on the instruction set.
namespace keel::kernels {

/// Whether x is rounded to integers too, so that the product takes integer dot products.
inline bool multipliesIntegers(const LinearProblem& p) {
    return p.quantization == Quantization::Int8 || p.quantized().hasFourBits();
}

/// Whether the weights stream past x as they lie, instead of being packed for a GEMM in floating point.
inline bool streamsWeights(const LinearProblem& p) {
    constexpr std::int64_t rowsWorthPacking = 17;
    return p.rows < rowsWorthPacking || multipliesIntegers(p);
}

/// For streaming, each row of x is staged in scratch: a cache line for its scale, and then its padded values.
inline constexpr std::int64_t stagedHeaderBytes = 64;

inline std::int64_t stagedRowBytes(const LinearProblem& p) {
    return stagedHeaderBytes + roundUp(p.inputs, 128) * (multipliesIntegers(p) && !p.quantized().isFp4() ? 2 : 4);
}

/// For LinearProblem::scratch, which must start on a cache line.
inline std::int64_t cpuScratchBytes(const LinearProblem& p) {
    return streamsWeights(p) ? TensorShape{p.rows, stagedRowBytes(p)}.elements() : 0;
}

}  // namespace keel::kernels
