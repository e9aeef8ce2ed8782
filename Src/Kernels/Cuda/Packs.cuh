#pragma once

#include "Compute/Arithmetic.h"
#include "Devices/Cuda/Elements.cuh"
#include "Devices/Cuda/Launch.cuh"

// For kernels that give a thread to each pack of a matrix: the elements of one vector load.
namespace keel::kernels {

inline LaunchShape threadPerPack(std::int64_t packs) {
    constexpr int threads = 256;
    return {ceilDiv(packs, threads), threads};
}

struct Place {
    std::int64_t row;
    std::int64_t column;
};

/// A grid's surplus threads get a row past the last.
template <int N>
__device__ Place placeOfThread(std::int64_t width) {
    const std::int64_t element = gridThread() * N;
    return {element / width, element % width};
}

}  // namespace keel::kernels
