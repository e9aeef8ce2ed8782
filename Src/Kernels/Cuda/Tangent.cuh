#pragma once

#include "Compute/LayerOptions.h"

namespace keel::kernels {

/// An activation at one point. The two share most of their work.
struct Tangent {
    float value;
    float slope;
};

/// Of x * sigmoid(u), where u has this slope in x.
__device__ inline Tangent timesSigmoid(float x, float u, float slope) {
    const float sigmoid = __fdividef(1, 1 + __expf(-u));
    return {x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * slope};
}

/// Calls body(tangentAt), so that a thread branches once for its whole pack.
template <class Body>
__device__ void withTangent(Activation activation, const Body& body) {
    switch (activation) {
        case Activation::Relu: return body([](float x) { return x <= 0 ? Tangent{0, 0} : Tangent{x, 1}; });
        case Activation::Gelu:
            return body([](float x) {
                const float below = 0.5F * (1 + erff(x * 0.70710678F));
                return Tangent{x * below, below + x * 0.39894228F * __expf(-0.5F * x * x)};
            });
        case Activation::GeluTanh:
            return body([](float x) {
                constexpr float linear = 1.59576912F;  // 2 * sqrt(2 / pi)
                constexpr float cubic = 0.044715F * linear;
                return timesSigmoid(x, x * (linear + cubic * (x * x)), linear + 3 * cubic * (x * x));
            });
        case Activation::Silu: return body([](float x) { return timesSigmoid(x, x, 1); });
        case Activation::Tanh:
            return body([](float x) {
                const float value = tanhf(x);
                return Tangent{value, 1 - value * value};
            });
        default: return body([](float x) { return Tangent{x, 1}; });
    }
}

}  // namespace keel::kernels
