#pragma once

#include <cstdint>
#include <type_traits>

#include "Kernels/Cuda/Hopper.cuh"

// wgmma: the asynchronous matrix product of a warpgroup, which is four warps. It has 64 rows, and each warp holds 16 of
// them, as a run of mma.sync accumulator fragments.
namespace keel::kernels {

/// Tells the compiler that these registers change here, so that it moves no use of them past a product.
template <int N>
__device__ void pin(float (&registers)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

/// Starts the products that `issue` names, as one wgmma group.
template <int N, class Issue>
__device__ void startProducts(float (&result)[N], Issue issue) {
    pin(result);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    issue();
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for a group, after which `Later` more have been started.
template <int Later, int N>
__device__ void awaitProducts(float (&result)[N]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Later) : "memory");
    pin(result);
}

#define KEEL_FOUR(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define KEEL_EIGHT(i) KEEL_FOUR(i), KEEL_FOUR(i + 4)
#define KEEL_BIND_8 KEEL_EIGHT(0)
#define KEEL_BIND_16 KEEL_EIGHT(0), KEEL_EIGHT(8)
#define KEEL_BIND_32 KEEL_BIND_16, KEEL_EIGHT(16), KEEL_EIGHT(24)
#define KEEL_BIND_40 KEEL_BIND_32, KEEL_EIGHT(32)
#define KEEL_BIND_48 KEEL_BIND_40, KEEL_EIGHT(40)
#define KEEL_BIND_64 KEEL_BIND_48, KEEL_EIGHT(48), KEEL_EIGHT(56)
#define KEEL_BIND_96 KEEL_BIND_64, KEEL_EIGHT(64), KEEL_EIGHT(72), KEEL_EIGHT(80), KEEL_EIGHT(88)
#define KEEL_BIND_112 KEEL_BIND_96, KEEL_EIGHT(96), KEEL_EIGHT(104)
#define KEEL_BIND_128 KEEL_BIND_112, KEEL_EIGHT(112), KEEL_EIGHT(120)
#define KEEL_NAME_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define KEEL_NAME_16 KEEL_NAME_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define KEEL_NAME_32 KEEL_NAME_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KEEL_NAME_40 KEEL_NAME_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KEEL_NAME_48 KEEL_NAME_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define KEEL_NAME_64 KEEL_NAME_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KEEL_NAME_96                                                                   \
    KEEL_NAME_64                                                                       \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define KEEL_NAME_112 \
    KEEL_NAME_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define KEEL_NAME_128 \
    KEEL_NAME_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define KEEL_WGMMA_OF(type, shape, count, operands, ...)                                                           \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type " {" KEEL_NAME_##count "}, " operands \
                 : KEEL_BIND_##count                                                                               \
                 : __VA_ARGS__)
#define KEEL_WGMMA(...)                        \
    if constexpr (std::is_same_v<T, __half>) { \
        KEEL_WGMMA_OF("f16", __VA_ARGS__);     \
    } else {                                   \
        KEEL_WGMMA_OF("bf16", __VA_ARGS__);    \
    }

/// c[64 x 2N] = a[64 x 16] * b[2N x 16]^T, plus c if it accumulates. a and b are shared memory descriptors.
template <class T, bool Accumulates, int N>
__device__ void multiplyTransposed(float* c, std::uint64_t a, std::uint64_t b) {
    static_assert(N == 8 || N == 16 || N == 32 || N == 48 || N == 64 || N == 96 || N == 112 || N == 128);
#define KEEL_CASE(shape, count, operands)                                                         \
    if constexpr (N == count) {                                                                   \
        KEEL_WGMMA(shape, count, operands ", 1, 1, 0, 0;", "l"(a), "l"(b), "n"(int{Accumulates})) \
    }
    KEEL_CASE("m64n16k16", 8, "%8, %9, %10");
    KEEL_CASE("m64n32k16", 16, "%16, %17, %18");
    KEEL_CASE("m64n64k16", 32, "%32, %33, %34");
    KEEL_CASE("m64n96k16", 48, "%48, %49, %50");
    KEEL_CASE("m64n128k16", 64, "%64, %65, %66");
    KEEL_CASE("m64n192k16", 96, "%96, %97, %98");
    KEEL_CASE("m64n224k16", 112, "%112, %113, %114");
    KEEL_CASE("m64n256k16", 128, "%128, %129, %130");
#undef KEEL_CASE
}

template <class T, bool Accumulates, int N>
__device__ void multiplyTransposed(float (&c)[N], std::uint64_t a, std::uint64_t b) {
    multiplyTransposed<T, Accumulates, N>(&c[0], a, b);
}

/// c[64 x 2N] += a[64 x 32] * b[2N x 32]^T, for E4M3. The sums keep only about 14 bits.
template <int N>
__device__ void multiplyTransposedFp8(float (&c)[N], std::uint64_t a, std::uint64_t b) {
    static_assert(N == 48 || N == 64 || N == 96 || N == 112 || N == 128);
#define KEEL_CASE(shape, count, operands)                                           \
    if constexpr (N == count) {                                                     \
        KEEL_WGMMA_OF("e4m3", shape, count, operands ", 1, 1, 1;", "l"(a), "l"(b)); \
    }
    KEEL_CASE("m64n96k32", 48, "%48, %49");
    KEEL_CASE("m64n128k32", 64, "%64, %65");
    KEEL_CASE("m64n192k32", 96, "%96, %97");
    KEEL_CASE("m64n224k32", 112, "%112, %113");
    KEEL_CASE("m64n256k32", 128, "%128, %129");
#undef KEEL_CASE
}

/// c[64 x 2N] += a * b^T, for a whole panel of each, which holds T or else E4M3.
template <class T, bool IsFp8, int N>
__device__ void multiplyPanels(float (&c)[N], const SharedMatrix& a, const SharedMatrix& b) {
    startProducts(c, [&] {
#pragma unroll
        for (int column = 0; column < panelWidth; column += 16) {
            if constexpr (IsFp8) {
                multiplyTransposedFp8(c, a.at(0, column), b.at(0, column));
            } else {
                multiplyTransposed<T, true>(c, a.at(0, column), b.at(0, column));
            }
        }
    });
}

/// c[64 x 2N] += a[64 x 16] * b[16 x 2N], or times b[2N x 16]^T.
template <class T, bool Transposed = false, int N>
__device__ void multiplyAdd(float (&c)[N], const uint4& a, std::uint64_t b) {
    static_assert(N == 8 || N == 16 || N == 32 || N == 40 || N == 48 || N == 64 || N == 96 || N == 128);
#define KEEL_CASE(shape, count, operands, last)                                                                   \
    if constexpr (N == count) {                                                                                   \
        KEEL_WGMMA(shape, count, operands ", 1, 1, 1, " last ";", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), \
                   "n"(int{!Transposed}))                                                                         \
    }
    KEEL_CASE("m64n16k16", 8, "{%8, %9, %10, %11}, %12", "%13");
    KEEL_CASE("m64n32k16", 16, "{%16, %17, %18, %19}, %20", "%21");
    KEEL_CASE("m64n64k16", 32, "{%32, %33, %34, %35}, %36", "%37");
    KEEL_CASE("m64n80k16", 40, "{%40, %41, %42, %43}, %44", "%45");
    KEEL_CASE("m64n96k16", 48, "{%48, %49, %50, %51}, %52", "%53");
    KEEL_CASE("m64n128k16", 64, "{%64, %65, %66, %67}, %68", "%69");
    KEEL_CASE("m64n192k16", 96, "{%96, %97, %98, %99}, %100", "%101");
    KEEL_CASE("m64n256k16", 128, "{%128, %129, %130, %131}, %132", "%133");
#undef KEEL_CASE
}

#undef KEEL_WGMMA
#undef KEEL_WGMMA_OF
#undef KEEL_NAME_128
#undef KEEL_NAME_112
#undef KEEL_NAME_96
#undef KEEL_NAME_64
#undef KEEL_NAME_48
#undef KEEL_NAME_40
#undef KEEL_NAME_32
#undef KEEL_NAME_16
#undef KEEL_NAME_8
#undef KEEL_BIND_128
#undef KEEL_BIND_112
#undef KEEL_BIND_96
#undef KEEL_BIND_64
#undef KEEL_BIND_48
#undef KEEL_BIND_40
#undef KEEL_BIND_32
#undef KEEL_BIND_16
#undef KEEL_BIND_8
#undef KEEL_EIGHT
#undef KEEL_FOUR

}  // namespace keel::kernels
