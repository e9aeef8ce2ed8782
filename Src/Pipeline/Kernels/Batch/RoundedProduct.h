#pragma once

#include "Compute/Arithmetic.h"

namespace keel::kernels {

/// A product that no compiler contracts with a sum into a fused multiply-add (FMA).
KEEL_HOST_DEVICE inline float roundedProduct(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(a, b);
#else
    const volatile float product = a * b;
    return product;
#endif
}

KEEL_HOST_DEVICE inline double roundedProduct(double a, double b) {
#ifdef __CUDA_ARCH__
    return __dmul_rn(a, b);
#else
    const volatile double product = a * b;
    return product;
#endif
}

}  // namespace keel::kernels
