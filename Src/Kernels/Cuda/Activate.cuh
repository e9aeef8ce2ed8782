#pragma once

#include "Compute/LayerOptions.h"

namespace keel::kernels {

__device__ inline float activate(Activation activation, float x) {
    const auto timesSigmoid = [x](float of) { return __fdividef(x, 1 + __expf(-of)); };
    switch (activation) {
        case Activation::Relu: return x < 0 ? 0 : x;
        case Activation::Gelu: return 0.5F * x * (1 + erff(x * 0.70710678F));
        case Activation::GeluTanh: return timesSigmoid(1.59576912F * x * (1 + 0.044715F * x * x));
        case Activation::Silu: return timesSigmoid(x);
        case Activation::Tanh: return tanhf(x);
        default: return x;
    }
}

}  // namespace keel::kernels
