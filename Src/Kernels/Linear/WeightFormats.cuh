#pragma once

#include "Kernels/Cuda/TensorCores.cuh"
#include "Kernels/Linear/Linear.h"

// Dequantization. Each format says how 16 bytes of a weight row become runs of eight 16-bit elements, exactly and in a
// few instructions, and where those runs lie in the 64 bytes that four lanes read together.
namespace keel::kernels {

template <class T>
struct Dense {
    using Element = T;
    static constexpr int runs = 1;
    static constexpr int runElements = widePack<T>;
    static constexpr int inputPadding = 64;  ///< Bytes after each staged row of x, to avoid bank conflicts.
    static constexpr bool hasRowScale = false;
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
    static constexpr bool hasRowScale = true;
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
    static constexpr bool hasRowScale = false;
    static constexpr bool hasGroups = true;

    __device__ static int startOfRun(int quarter, int run) { return run * 32 + quarter * 8; }

    /// What a run must be multiplied by. It comes out a power of two smaller than its codes.
    __device__ static float scaleOf(Int4Group group) {
        return group.scale() * (std::is_same_v<T, __half> ? 0x1p9F : 0x1p6F);
    }

    /// A masked code is already a subnormal number, in either half of its byte. One multiply-add then brings it into
    /// range and takes the zero point off.
    __device__ static uint4 unpackRun(const uint4& pack, int run, Int4Group group) {
        constexpr bool isHalf = std::is_same_v<T, __half>;
        constexpr std::uint32_t forLow = isHalf ? 0x78007800U : 0x7f007f00U;   // 2^15 and 2^127.
        constexpr std::uint32_t forHigh = isHalf ? 0x68006800U : 0x7d007d00U;  // A sixteenth of those.
        const auto pairOf = [](std::uint32_t bits) { return bitsAs<PairOf<T>>(bits); };
        const PairOf<T> offset = __hmul2(pairOf(group.zero() * 0x10001U), pairOf(forLow | 0x80008000U));
        const auto widen = [&](std::uint32_t masked, std::uint32_t factor) {
            return bitsAs<std::uint32_t>(__hfma2(pairOf(masked), pairOf(factor), offset));
        };
        const std::uint32_t word = wordOf(pack, run);
        return {widen(word & 0x000f000fU, forLow), widen(word & 0x00f000f0U, forHigh),
                widen(word >> 8 & 0x000f000fU, forLow), widen(word >> 8 & 0x00f000f0U, forHigh)};
    }
};

/// Calls `body.template operator()<Format>()` for a quantized problem.
template <class Body>
void withQuantizedFormat(const LinearProblem& p, const Body& body) {
    withNarrowElement(p.type, [&]<class T>() {
        p.quantization == Quantization::Fp8 ? body.template operator()<Fp8<T>>() : body.template operator()<Int4<T>>();
    });
}

}  // namespace keel::kernels
