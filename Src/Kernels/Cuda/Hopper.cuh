#pragma once

#include <cuda.h>

#include <cstdint>
#include <type_traits>

#include "Kernels/Cuda/BulkCopy.cuh"
#include "Kernels/Cuda/TensorCores.cuh"

// The asynchronous instructions of sm_90a: the tensor copy engine and warpgroup products.
namespace keel::kernels {

inline constexpr int warpgroupWarps = 4;
inline constexpr int warpgroupThreads = warpgroupWarps * warpLanes;

/// A value that the lanes agree on. Saying so lets the compiler keep it in a uniform register.
__device__ inline int uniform(int value) {
    return __shfl_sync(wholeWarp, value, 0);
}

/// A whole warpgroup gives registers up, so that another can claim them.
template <int Kept>
__device__ void yieldRegisters() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Kept));
}

template <int Wanted>
__device__ void claimRegisters() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Wanted));
}

/// Rows of 128 bytes, swizzled as the copy engine writes them and the tensor cores read them.
inline constexpr int panelWidth = 64;

template <class T, int Rows>
struct alignas(1024) Panel {
    T rows[Rows][panelWidth];
};

/// Starts to copy a box of a three-dimensional tensor. What lies outside the tensor is not read, and arrives as zeros.
__device__ inline void copyBox(void* to, const CUtensorMap& from, int3 corner, Barrier& arrived) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(sharedAddress(to)),
        "l"(&from), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(sharedAddress(&arrived))
        : "memory");
}

/// How the tensor cores find a matrix in a run of panels.
class SharedMatrix {
public:
    template <class T, int Rows>
    __device__ explicit SharedMatrix(const Panel<T, Rows>* panels)
        : place_(sharedAddress(panels) / 16 | sizeof *panels / 16 << 16), panelUnits_(sizeof *panels / 16) {}

    /// Describes the part from this row and column on.
    __device__ std::uint64_t at(int row, int column) const {
        constexpr std::uint64_t swizzled = std::uint64_t{1} << 62;
        constexpr std::uint64_t eightRows = std::uint64_t{1024 / 16} << 32;
        return swizzled | eightRows | (place_ + column / panelWidth * panelUnits_ + row * 8 + column % panelWidth / 8);
    }

private:
    std::uint32_t place_;  ///< The address and the step between panels, in units of 16 bytes.
    std::uint32_t panelUnits_;
};

// A warpgroup's product has 64 rows. Each warp holds 16 of them, as a run of the tiles that multiplyAdd uses.

/// Tells the compiler that these registers change here, so that it moves no use of them past a product.
template <int N>
__device__ void pin(float (&registers)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

/// Starts the products that `issue` names, as one batch.
template <int N, class Issue>
__device__ void startProducts(float (&result)[N], Issue issue) {
    pin(result);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    issue();
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for a batch, after which `Later` more have been started.
template <int Later, int N>
__device__ void awaitProducts(float (&result)[N]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Later) : "memory");
    pin(result);
}

#define KEEL_BIND_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define KEEL_BIND_8(i) KEEL_BIND_4(i), KEEL_BIND_4(i + 4)
#define KEEL_BIND_16 KEEL_BIND_8(0), KEEL_BIND_8(8)
#define KEEL_BIND_32 KEEL_BIND_16, KEEL_BIND_8(16), KEEL_BIND_8(24)
#define KEEL_BIND_40 KEEL_BIND_32, KEEL_BIND_8(32)
#define KEEL_BIND_48 KEEL_BIND_40, KEEL_BIND_8(40)
#define KEEL_BIND_64 KEEL_BIND_48, KEEL_BIND_8(48), KEEL_BIND_8(56)
#define KEEL_BIND_128                                                                                  \
    KEEL_BIND_64, KEEL_BIND_8(64), KEEL_BIND_8(72), KEEL_BIND_8(80), KEEL_BIND_8(88), KEEL_BIND_8(96), \
        KEEL_BIND_8(104), KEEL_BIND_8(112), KEEL_BIND_8(120)
#define KEEL_NAME_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KEEL_NAME_32 KEEL_NAME_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KEEL_NAME_40 KEEL_NAME_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KEEL_NAME_48 KEEL_NAME_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define KEEL_NAME_64 KEEL_NAME_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KEEL_NAME_128                                                                                              \
    KEEL_NAME_64                                                                                                   \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, "  \
    "%85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, "    \
    "%105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, " \
    "%123, %124, %125, %126, %127"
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

/// c[64 x 128] = a[64 x 16] * b[128 x 16]^T, plus c if it accumulates.
template <class T, bool Accumulates>
__device__ void multiplyTransposed(float (&c)[64], std::uint64_t a, std::uint64_t b) {
    KEEL_WGMMA("m64n128k16", 64, "%64, %65, %66, 1, 1, 0, 0;", "l"(a), "l"(b), "n"(int{Accumulates}))
}

/// c[64 x 64] = a[64 x 16] * b[64 x 16]^T, plus c if it accumulates.
template <class T, bool Accumulates>
__device__ void multiplyTransposed(float (&c)[32], std::uint64_t a, std::uint64_t b) {
    KEEL_WGMMA("m64n64k16", 32, "%32, %33, %34, 1, 1, 0, 0;", "l"(a), "l"(b), "n"(int{Accumulates}))
}

/// c[64 x 2N] += a[64 x 16] * b[16 x 2N].
template <class T, int N>
__device__ void multiplyAdd(float (&c)[N], const uint4& a, std::uint64_t b) {
    static_assert(N == 16 || N == 32 || N == 40 || N == 48 || N == 64 || N == 128);
#define KEEL_CASE(shape, count, operands)                                                                  \
    if constexpr (N == count) {                                                                            \
        KEEL_WGMMA(shape, count, operands ", 1, 1, 1, 1;", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)) \
    }
    KEEL_CASE("m64n32k16", 16, "{%16, %17, %18, %19}, %20");
    KEEL_CASE("m64n64k16", 32, "{%32, %33, %34, %35}, %36");
    KEEL_CASE("m64n80k16", 40, "{%40, %41, %42, %43}, %44");
    KEEL_CASE("m64n96k16", 48, "{%48, %49, %50, %51}, %52");
    KEEL_CASE("m64n128k16", 64, "{%64, %65, %66, %67}, %68");
    KEEL_CASE("m64n256k16", 128, "{%128, %129, %130, %131}, %132");
#undef KEEL_CASE
}

#undef KEEL_WGMMA
#undef KEEL_WGMMA_OF
#undef KEEL_NAME_128
#undef KEEL_NAME_64
#undef KEEL_NAME_48
#undef KEEL_NAME_40
#undef KEEL_NAME_32
#undef KEEL_NAME_16
#undef KEEL_BIND_128
#undef KEEL_BIND_64
#undef KEEL_BIND_48
#undef KEEL_BIND_40
#undef KEEL_BIND_32
#undef KEEL_BIND_16
#undef KEEL_BIND_8
#undef KEEL_BIND_4

/// The reverse of loadMatrices.
__device__ inline void storeMatrices(void* row, const uint4& m) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(sharedAddress(row)), "r"(m.x),
                 "r"(m.y), "r"(m.z), "r"(m.w)
                 : "memory");
}

}  // namespace keel::kernels
