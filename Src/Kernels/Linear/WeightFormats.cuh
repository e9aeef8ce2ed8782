#pragma once

#include "Kernels/Cuda/TensorCores.cuh"
#include "Kernels/Linear/Linear.h"

// Each format says how 16 bytes of a weight row become runs of eight 16-bit elements, exactly and in a few
// instructions, and where those runs lie in the 64 bytes that four lanes read together.
namespace keel::kernels {

template <class T>
struct Dense {
    using Element = T;
    static constexpr int runs = 1;
    static constexpr int runElements = widePack<T>;
    static constexpr int inputPadding = 64;  ///< Bytes that put a staged input's next row in other banks.
    static constexpr bool hasGroups = false;

    __device__ static int startOfRun(int quarter, int /*run*/) { return quarter * runElements; }
    __device__ static uint4 unpackRun(const uint4& pack, int /*run*/, Int4Group /*group*/) { return pack; }
};

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

__device__ inline std::uint32_t wordOf(const uint4& pack, int index) {
    return index == 0 ? pack.x : index == 1 ? pack.y : index == 2 ? pack.z : pack.w;
}

template <class T>
struct Fp8 {
    using Element = T;
    static constexpr int runs = 2;
    static constexpr int runElements = 8;
    static constexpr int inputPadding = 16;
    static constexpr bool hasGroups = false;

    __device__ static int startOfRun(int quarter, int run) { return quarter * 16 + run * 8; }

    __device__ static uint4 unpackRun(const uint4& pack, int run, Int4Group /*group*/) {
        const std::uint32_t first = wordOf(pack, 2 * run);
        const std::uint32_t second = wordOf(pack, 2 * run + 1);
        return {widen<0x9180>(first), widen<0xb3a2>(first), widen<0x9180>(second), widen<0xb3a2>(second)};
    }

private:
    /// Sign-extends two bytes, slides their bits under the wider type's exponent, and corrects its bias.
    template <int Selector>
    __device__ static std::uint32_t widen(std::uint32_t word) {
        constexpr bool isHalf = std::is_same_v<T, __half>;
        asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(Selector));
        const std::uint32_t slid = isHalf ? word << 7 & 0xbf80bf80U : word << 4 & 0x87f087f0U;
        const std::uint32_t bias = isHalf ? 0x5c005c00U : 0x7b807b80U;  // 2^8 and 2^120.
        return bitsAs<std::uint32_t>(__hmul2(bitsAs<PairOf<T>>(slid), bitsAs<PairOf<T>>(bias)));
    }
};

template <class T>
struct Int4 {
    using Element = T;
    static constexpr int runs = 4;
    static constexpr int runElements = 8;
    static constexpr int inputPadding = 64;
    static constexpr bool hasGroups = true;

    __device__ static int startOfRun(int quarter, int run) { return run * 32 + quarter * 8; }

    /// A code in the last bits of a power of two adds itself to that power, and so does the zero point.
    __device__ static uint4 unpackRun(const uint4& pack, int run, Int4Group group) {
        constexpr std::uint32_t power = std::is_same_v<T, __half> ? 0x64006400U : 0x43004300U;
        const auto zero = bitsAs<PairOf<T>>(power | group.zero() * 0x10001U);
        const auto pairAt = [&](int shift) {
            std::uint32_t raised;
            asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(raised) : "r"(wordOf(pack, run) >> shift), "r"(power));
            return bitsAs<std::uint32_t>(__hsub2(bitsAs<PairOf<T>>(raised), zero));
        };
        return {pairAt(0), pairAt(4), pairAt(8), pairAt(12)};
    }
};

/// Calls `body.template operator()<Format>()` for a quantized problem.
template <class Body>
void withQuantizedFormat(const LinearProblem& p, const Body& body) {
    const auto withType = [&]<class T>() {
        p.quantization == Quantization::Fp8 ? body.template operator()<Fp8<T>>() : body.template operator()<Int4<T>>();
    };
    p.type == DType::F16 ? withType.template operator()<__half>() : withType.template operator()<__nv_bfloat16>();
}

}  // namespace keel::kernels
