#pragma once

#include <cuda.h>

#include <cstdint>
#include <stdexcept>

#include "Devices/Cuda/Launch.cuh"
#include "Kernels/Cuda/Hopper.cuh"

// What a kernel that uses Hopper.cuh needs before it starts.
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

/// A map of rows of 16-bit elements, from which each copy takes one panel.
inline CUtensorMap mapPanels(const void* data, int width, const MapAxis& inner, const MapAxis& outer) {
    // Looked up rather than linked, so that the program starts on a machine with no driver.
    static const auto encode = [] {
        void* function = nullptr;
        checkCuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
                  "finding the driver");
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint64_t sizes[]{cuuint64_t(width), cuuint64_t(inner.size), cuuint64_t(outer.size)};
    const cuuint64_t strides[]{2 * cuuint64_t(inner.stride), 2 * cuuint64_t(outer.stride)};
    const cuuint32_t box[]{panelWidth, cuuint32_t(inner.box), cuuint32_t(outer.box)};
    const cuuint32_t steps[]{1, 1, 1};
    CUtensorMap map;
    if (encode == nullptr ||
        encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(data), sizes, strides, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
        throw std::runtime_error("CUDA failed while describing a kernel's operands to the copy engine");
    }
    return map;
}

/// Spares the first copy its wait for the map.
__device__ inline void prefetchMap(const CUtensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace keel::kernels
