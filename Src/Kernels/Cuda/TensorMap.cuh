#pragma once

#include <cstdint>
#include <string>

#include "Devices/Cuda/Driver.h"
#include "Devices/Cuda/Launch.cuh"
#include "Devices/Cuda/LibraryError.h"
#include "Kernels/Cuda/Hopper.cuh"

// TMA tensor maps, and the check for sm_90a: what a kernel that uses Hopper.cuh needs before it starts.
namespace keel::kernels {

/// Whether the card runs sm_90a.
inline bool hasWarpgroups(const CudaQueue& queue) {
    int device = 0;
    int generation = 0;
    checkCuda(cudaGetDevice(&device), "reading the current device");
    checkCuda(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device), "describing the device");
    return queue.overlapsKernels && generation == 9;
}

struct MapAxis {
    std::int64_t size;
    std::int64_t stride;  ///< In elements.
    int box;
};

/// A tensor map of rows of 16-bit elements, from which each copy takes one panel. The axes go outwards from the rows.
/// A narrower box is not swizzled.
template <int Axes>
CUtensorMap mapPanels(const void* data, int width, const MapAxis (&axes)[Axes], int boxWidth = panelWidth) {
    const auto encode = KEEL_DRIVER(cuTensorMapEncodeTiled, 12000);
    cuuint64_t sizes[Axes + 1]{cuuint64_t(width)};
    cuuint64_t strides[Axes];
    cuuint32_t box[Axes + 1]{cuuint32_t(boxWidth)};
    cuuint32_t steps[Axes + 1]{1};
    for (int axis = 0; axis < Axes; ++axis) {
        sizes[axis + 1] = axes[axis].size;
        strides[axis] = 2 * axes[axis].stride;
        box[axis + 1] = axes[axis].box;
        steps[axis + 1] = 1;
    }
    const auto swizzle = boxWidth == panelWidth ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
    CUtensorMap map;
    const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, Axes + 1, const_cast<void*>(data), sizes,
                                   strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
        throwLibraryError("CUDA", "describing a kernel's operands to the TMA", "status " + std::to_string(status));
    }
    return map;
}

inline CUtensorMap mapPanels(const void* data, int width, const MapAxis& inner, const MapAxis& outer) {
    return mapPanels<2>(data, width, {inner, outer});
}

/// Spares the first copy its wait for the map.
__device__ inline void prefetchMap(const CUtensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace keel::kernels
