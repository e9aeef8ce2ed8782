#pragma once

#include <type_traits>

// Marks a function that both the CPU and the CUDA kernels call.
#ifdef __CUDACC__
#define KEEL_HOST_DEVICE __host__ __device__
#else
#define KEEL_HOST_DEVICE
#endif

namespace keel {

template <class T>
KEEL_HOST_DEVICE constexpr T ceilDiv(T value, std::type_identity_t<T> divisor) {
    return (value + divisor - 1) / divisor;
}

template <class T>
KEEL_HOST_DEVICE constexpr T roundUp(T value, std::type_identity_t<T> multiple) {
    return ceilDiv(value, multiple) * multiple;
}

}  // namespace keel
