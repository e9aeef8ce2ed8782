#pragma once

#include <cmath>

#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Experts/Experts.h"

namespace keel::kernels {

/// SiLU, the tanh form of GELU and the clamped gate, as one formula with no branch, which an epilogue can unroll.
class SigmoidGate {
public:
    __host__ __device__ static bool covers(const ExpertGate& gate) {
        return gate.clamps || gate.activation == Activation::Silu || gate.activation == Activation::GeluTanh;
    }

    __host__ __device__ explicit SigmoidGate(const ExpertGate& gate) {
        if (gate.clamps) {
            limit_ = gate.limit;
            linear_ *= gate.slope;
            offset_ = 1;
        } else if (gate.activation == Activation::GeluTanh) {
            linear_ *= 1.59576912F;  // 2 * sqrt(2 / pi)
            cubic_ = 0.044715F * linear_;
        }
    }

    /// Comparisons clamp, so that a NaN stays one.
    __device__ float operator()(float g, float u) const {
        g = g > limit_ ? limit_ : g;
        u = fabsf(u) > limit_ ? copysignf(limit_, u) : u;
        // Intrinsics would take more instructions to spare subnormals than to do the work.
        float power;
        float sigmoid;
        asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(g * (linear_ + cubic_ * g * g)));
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
        return g * sigmoid * (u + offset_);
    }

private:
    float limit_ = INFINITY;
    float linear_ = -1.44269504F;  ///< The sigmoid's argument is kept times -log2(e).
    float cubic_ = 0;
    float offset_ = 0;
};

__device__ inline float applyGate(const ExpertGate& gate, float g, float u) {
    return gate.clamps ? SigmoidGate{gate}(g, u) : activate(gate.activation, g) * u;
}

}  // namespace keel::kernels
