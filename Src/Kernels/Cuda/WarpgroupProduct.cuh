#pragma once

#include "Kernels/Cuda/Hopper.cuh"

namespace keel::kernels {

#define KEEL_BIND_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define KEEL_BIND_16(i) KEEL_BIND_4(i), KEEL_BIND_4(i + 4), KEEL_BIND_4(i + 8), KEEL_BIND_4(i + 12)
#define KEEL_BIND_N32 KEEL_BIND_16(0)
#define KEEL_BIND_N64 KEEL_BIND_N32, KEEL_BIND_16(16)
#define KEEL_BIND_N96 KEEL_BIND_N64, KEEL_BIND_16(32)
#define KEEL_BIND_N128 KEEL_BIND_N96, KEEL_BIND_16(48)
#define KEEL_BIND_N192 KEEL_BIND_N128, KEEL_BIND_16(64), KEEL_BIND_16(80)
#define KEEL_NAME_N32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KEEL_NAME_N64 KEEL_NAME_N32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KEEL_NAME_N96 KEEL_NAME_N64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define KEEL_NAME_N128 KEEL_NAME_N96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KEEL_NAME_N192                                                                                                \
    KEEL_NAME_N128                                                                                                    \
        ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, " \
        "%85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define KEEL_WGMMA_OF(type, n, operands)                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" KEEL_NAME_N##n \
                 "}, " operands ", 1, 1, 1, 0, 0;"                                                   \
                 : KEEL_BIND_N##n                                                                    \
                 : "l"(a), "l"(b))
#define KEEL_WGMMA(n, operands)                          \
    if constexpr (N == n && std::is_same_v<T, __half>) { \
        KEEL_WGMMA_OF("f16", n, operands);               \
    } else if constexpr (N == n) {                       \
        KEEL_WGMMA_OF("bf16", n, operands);              \
    }

/// c[64 x N] += a[64 x 16] * b[N x 16]^T, with both operands in shared memory.
template <class T, int N>
__device__ void addProduct(float* c, std::uint64_t a, std::uint64_t b) {
    static_assert(N == 32 || N == 64 || N == 96 || N == 128 || N == 192);
    KEEL_WGMMA(32, "%16, %17");
    KEEL_WGMMA(64, "%32, %33");
    KEEL_WGMMA(96, "%48, %49");
    KEEL_WGMMA(128, "%64, %65");
    KEEL_WGMMA(192, "%96, %97");
}

#undef KEEL_WGMMA
#undef KEEL_WGMMA_OF
#undef KEEL_NAME_N192
#undef KEEL_NAME_N128
#undef KEEL_NAME_N96
#undef KEEL_NAME_N64
#undef KEEL_NAME_N32
#undef KEEL_BIND_N192
#undef KEEL_BIND_N128
#undef KEEL_BIND_N96
#undef KEEL_BIND_N64
#undef KEEL_BIND_N32
#undef KEEL_BIND_16
#undef KEEL_BIND_4

}  // namespace keel::kernels
