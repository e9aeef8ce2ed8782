#pragma once

#include <cstdint>
#include <type_traits>

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Reduce.cuh"

// Warp-wide matrix instructions (mma.sync, ldmatrix), from sm_80 on. A register holds a pair from an 8 x 8 matrix: the
// lane's row is laneIndex() / 4, and its columns are 2 * (laneIndex() % 4) and the next.
namespace keel::kernels {

/// Calls `body.template operator()<T>()` with the CUDA type of fp16 or bf16.
template <class Body>
void withNarrowElement(DType type, const Body& body) {
    type == DType::F16 ? body.template operator()<__half>() : body.template operator()<__nv_bfloat16>();
}

__device__ inline int fragmentRow() {
    return laneIndex() / 4;
}

__device__ inline int fragmentPair() {
    return laneIndex() % 4;
}

/// c[16 x 8] += a[16 x 16] * b[8 x 16]^T. The quarters of a go down and then across; c has two upper values and then
/// two lower.
template <class T>
__device__ void multiplyAdd(float (&c)[4], const uint4& a, std::uint32_t b0, std::uint32_t b1) {
#define KEEL_MMA(type)                                                         \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<T, __half>) {
        KEEL_MMA("f16");
    } else {
        KEEL_MMA("bf16");
    }
#undef KEEL_MMA
}

/// The same for a[16 x 32] of unsigned bytes and b[8 x 32] of signed ones, four to a register.
__device__ inline void multiplyAddBytes(int (&c)[4], const uint4& a, std::uint32_t b0, std::uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

__device__ inline std::uint32_t transposed(std::uint32_t matrix) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}

__device__ inline std::uint32_t sharedAddress(const void* pointer) {
    return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Loads four 8 x 8 matrices from shared memory. Each lane points to one of their 32 rows.
template <bool Transposed = false>
__device__ uint4 loadMatrices(const void* row) {
    uint4 m;
    if constexpr (Transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(sharedAddress(row)));
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(sharedAddress(row)));
    }
    return m;
}

/// The same for two, whose rows the first 16 lanes point to.
__device__ inline uint2 loadTwoMatrices(const void* row) {
    uint2 m;
    asm("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
        : "=r"(m.x), "=r"(m.y)
        : "r"(sharedAddress(row))
        : "memory");
    return m;
}

}  // namespace keel::kernels
