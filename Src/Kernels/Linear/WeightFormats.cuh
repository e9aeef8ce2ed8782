#pragma once

#include <stdexcept>
#include <string>

#include "Kernels/Cuda/TensorCores.cuh"
#include "Kernels/Linear/Linear.h"

// Dequantization. Each format says how 16 bytes of a weight row become runs of eight 16-bit elements, exactly and in a
// few instructions, and which elements of x meet those runs, in the 64 bytes that four lanes read together.
namespace keel::kernels {

/// A run is eight neighbours, so a lane reads 16 bytes of its row of x to match.
template <int Runs, int RunElements>
struct NeighbourRuns {
    static constexpr int runs = Runs;
    static constexpr int runElements = RunElements;
    static constexpr int groupsPerPack = 0;

    __device__ static int inputRow() { return fragmentRow(); }
    __device__ static int inputColumn() { return fragmentPair() * runs * runElements; }
    __device__ static uint4 loadInput(const void* first, int run) { return static_cast<const uint4*>(first)[run]; }
};

template <class T>
struct Dense : NeighbourRuns<1, widePack<T>> {
    using Element = T;
    static constexpr int inputPadding = 64;  ///< Bytes after each staged row of x, to avoid bank conflicts.
    static constexpr bool hasRowScale = false;

    __device__ static uint4 unpackRun(const uint4& pack, int /*run*/, Int4Group /*group*/) { return pack; }
};

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

__device__ inline std::uint32_t wordOf(const uint4& pack, int index) {
    return index == 0 ? pack.x : index == 1 ? pack.y : index == 2 ? pack.z : pack.w;
}

template <class T>
struct Fp8 : NeighbourRuns<2, 8> {
    using Element = T;
    static constexpr int inputPadding = 16;
    static constexpr bool hasRowScale = true;

    __device__ static uint4 unpackRun(const uint4& pack, int run, Int4Group /*group*/) {
        const std::uint32_t first = wordOf(pack, 2 * run);
        const std::uint32_t second = wordOf(pack, 2 * run + 1);
        return {widen<0x9180>(first), widen<0xb3a2>(first), widen<0x9180>(second), widen<0xb3a2>(second)};
    }

    /// Sign-extends two bytes, slides their bits under the wider type's exponent, and corrects its bias.
    template <int Selector = 0x9180>
    __device__ static std::uint32_t widen(std::uint32_t word) {
        constexpr bool isHalf = std::is_same_v<T, __half>;
        asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(Selector));
        const std::uint32_t slid = isHalf ? word << 7 & 0xbf80bf80U : word << 4 & 0x87f087f0U;
        const std::uint32_t bias = isHalf ? 0x5c005c00U : 0x7b807b80U;  // 2^8 and 2^120.
        return bitsAs<std::uint32_t>(__hmul2(bitsAs<PairOf<T>>(slid), bitsAs<PairOf<T>>(bias)));
    }
};

/// A run is four pairs, eight columns apart, which is the tensor cores' own order.
template <class T, int GroupSize = Int4Group::size>
struct Int4 {
    using Element = T;
    static constexpr int runs = 4;
    static constexpr int runElements = 8;
    static constexpr int groupsPerPack = Int4Group::size / GroupSize;
    static constexpr int inputPadding = 16;
    static constexpr bool hasRowScale = false;

    __device__ static int inputRow() { return laneIndex() % 8; }
    __device__ static int inputColumn() { return laneIndex() & 8; }
    __device__ static uint4 loadInput(const T* first, int run) {
        // In two halves, which the few-row kernel has registers for.
        const uint2 front = loadTwoMatrices(first + run * 32);
        const uint2 back = loadTwoMatrices(first + run * 32 + 16);
        return {front.x, front.y, back.x, back.y};
    }

    /// What a run must be multiplied by. In bf16 it comes out a power of two smaller than its codes.
    __device__ static float scaleOf(Int4Group group) { return group.scale() * (isHalf ? 1 : 0x1p6F); }

    /// What takes the zero point off.
    __device__ static PairOf<T> offsetOf(Int4Group group) {
        const std::uint32_t zeros = group.zero() * 0x10001U;
        return isHalf ? pairOf(zeros | 0xe400e400U) : __hmul2(pairOf(zeros), pairOf(0xff00ff00U));
    }

    /// A masked code, in either half of its byte, is already a subnormal bf16, or the fraction of an fp16 from 1,024
    /// up. One multiply-add then brings it into range and takes the zero point off.
    __device__ static uint4 unpackWord(std::uint32_t word, PairOf<T> offset) {
        constexpr std::uint32_t forLow = isHalf ? 0x3c003c00U : 0x7f007f00U;                  // 1 and 2^127.
        constexpr std::uint32_t forHigh = isHalf ? 0x2c002c00U : 0x7d007d00U;                 // A sixteenth of those.
        const PairOf<T> highOffset = isHalf ? __hadd2(offset, pairOf(0x63806380U)) : offset;  // 1,024 - 64.
        const auto widen = [](std::uint32_t codes, std::uint32_t mask, std::uint32_t factor, PairOf<T> addend) {
            if constexpr (isHalf) {
                asm("lop3.b32 %0, %0, %1, 0x64006400, 0xea;" : "+r"(codes) : "r"(mask));  // The compiler takes two.
            } else {
                codes &= mask;
            }
            return bitsAs<std::uint32_t>(__hfma2(pairOf(codes), pairOf(factor), addend));
        };
        return {widen(word, 0x000f000fU, forLow, offset), widen(word, 0x00f000f0U, forHigh, highOffset),
                widen(word >> 8, 0x000f000fU, forLow, offset), widen(word >> 8, 0x00f000f0U, forHigh, highOffset)};
    }

    __device__ static uint4 unpackRun(const uint4& pack, int run, Int4Group group) {
        return unpackWord(wordOf(pack, run), offsetOf(group));
    }

private:
    static constexpr bool isHalf = std::is_same_v<T, __half>;

    __device__ static PairOf<T> pairOf(std::uint32_t bits) { return bitsAs<PairOf<T>>(bits); }
};

/// Calls `body.template operator()<Format>()` for a quantized problem.
template <class Body>
void withQuantizedFormat(const LinearProblem& p, const Body& body) {
    withNarrowElement(p.type, [&]<class T>() {
        switch (p.quantization) {
            case Quantization::Fp8: return body.template operator()<Fp8<T>>();
            case Quantization::Int4: return body.template operator()<Int4<T>>();
            case Quantization::Int4Group64: return body.template operator()<Int4<T, 64>>();
            case Quantization::Int4Group32: return body.template operator()<Int4<T, 32>>();
            default: throw std::invalid_argument("CUDA has no kernel for " + std::string{toString(p.quantization)});
        }
    });
}

}  // namespace keel::kernels
