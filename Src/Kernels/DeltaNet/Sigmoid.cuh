#pragma once

#include "Kernels/Cuda/RunningSoftmax.cuh"

namespace keel::kernels {

/// Intrinsics would take more instructions to spare subnormals than to do the work.
__device__ inline float quickSigmoid(float x) {
    float result = 1 + powerOfTwo(-log2OfE * x);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
    return result;
}

}  // namespace keel::kernels
