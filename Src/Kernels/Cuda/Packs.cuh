#pragma once

#include "Compute/Arithmetic.h"
#include "Devices/Cuda/Elements.cuh"
#include "Devices/Cuda/Launch.cuh"

// For kernels that give a thread to each pack of a matrix.
namespace keel::kernels {

inline LaunchShape threadPerPack(std::int64_t packs) {
    constexpr int threads = 256;
    return {ceilDiv(packs, threads), threads};
}

struct Place {
    std::int64_t row;
    std::int64_t column;
};

/// The row is past the last for the threads that a grid has too many.
template <int N>
__device__ Place placeOfThread(std::int64_t width) {
    const std::int64_t element = gridThread() * N;
    return {element / width, element % width};
}

}  // namespace keel::kernels
