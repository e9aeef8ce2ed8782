#pragma once

#include <stdexcept>
#include <string>

#include "Kernels/Cuda/TensorCores.cuh"
#include "Kernels/Linear/Linear.h"

// Dequantization. Each format says how 16 bytes of a weight row, a pack, become runs of eight 16-bit elements, exactly
// and in a few instructions, and which elements of x meet those runs, in the 64 bytes that four lanes read together.
//
// A weight is its element of unpackRun, times scaleOf its Group if the format `scalesSums`, times rowScale if it
// `hasRowScale`. The scales of a matrix are an array of Groups: groupsPerPack for each `blockBytes` of its codes, which
// a pack's runs share out in order.
//
// Where sums cannot be scaled as they grow, termsOf a Group lets scaledWord or scaledPair round its scale into the
// weights themselves. Only rowScale is then left.
namespace keel::kernels {

template <class T>
inline constexpr bool isFp16 = std::is_same_v<T, __half>;

template <class T>
using PairOf = std::conditional_t<isFp16<T>, __half2, __nv_bfloat162>;

template <class T>
__device__ std::uint32_t multiplyPair(std::uint32_t pair, PairOf<T> factors) {
    return bitsAs<std::uint32_t>(__hmul2(bitsAs<PairOf<T>>(pair), factors));
}

/// Multiplies a run's first two pairs by one factor, and its last two by another.
template <class T>
__device__ uint4 multiplyPairs(const uint4& run, T first, T last) {
    return {multiplyPair<T>(run.x, {first, first}), multiplyPair<T>(run.y, {first, first}),
            multiplyPair<T>(run.z, {last, last}), multiplyPair<T>(run.w, {last, last})};
}

/// Two to this power, twice.
template <class T>
__device__ PairOf<T> powerOfTwo(int exponent) {
    return bitsAs<PairOf<T>>((isFp16<T> ? (exponent + 15) << 10 : (exponent + 127) << 7) * 0x10001U);
}

__device__ inline std::uint32_t wordOf(const uint4& pack, int index) {
    return index == 0 ? pack.x : index == 1 ? pack.y : index == 2 ? pack.z : pack.w;
}

/// A run is eight neighbours, so a lane reads 16 bytes of its row of x to match.
template <int Runs, int RunElements>
struct NeighbourRuns {
    struct Group {};
    static constexpr int runs = Runs;
    static constexpr int runElements = RunElements;
    static constexpr int blockBytes = 128;
    static constexpr int groupsPerPack = 0;
    static constexpr bool scalesSums = false;
    static constexpr bool hasRowScale = false;

    __device__ static int inputRow() { return fragmentRow(); }
    __device__ static int inputColumn() { return fragmentPair() * runs * runElements; }
    __device__ static uint4 loadInput(const void* first, int run) { return static_cast<const uint4*>(first)[run]; }
};

template <class T>
struct Dense : NeighbourRuns<1, widePack<T>> {
    using Element = T;
    static constexpr int inputPadding = 64;  ///< Bytes after each staged row of x, to avoid bank conflicts.

    __device__ static uint4 unpackRun(const uint4& pack, int /*run*/, typename Dense::Group /*group*/) { return pack; }
};

template <class T>
struct Fp8 : NeighbourRuns<2, 8> {
    using Element = T;
    static constexpr int inputPadding = 16;
    static constexpr bool hasRowScale = true;

    __device__ static float rowScale(const QuantizedMatrix& layout, const void* weight, std::int64_t row) {
        return QuantizedMatrix{Quantization::Fp8, layout.rows, layout.columns}.scales<float>(weight)[row];
    }

    __device__ static uint4 unpackRun(const uint4& pack, int run, Group /*group*/) {
        const std::uint32_t first = wordOf(pack, 2 * run);
        const std::uint32_t second = wordOf(pack, 2 * run + 1);
        return {widen<0x9180>(first), widen<0xb3a2>(first), widen<0x9180>(second), widen<0xb3a2>(second)};
    }

    /// Sign-extends two bytes, and slides their bits under the wider type's exponent, whose bias is larger.
    template <int Selector = 0x9180>
    __device__ static std::uint32_t slide(std::uint32_t word) {
        asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(Selector));
        return isFp16<T> ? word << 7 & 0xbf80bf80U : word << 4 & 0x87f087f0U;
    }

    template <int Selector = 0x9180>
    __device__ static std::uint32_t widen(std::uint32_t word) {
        return multiplyPair<T>(slide<Selector>(word), powerOfTwo<T>(isFp16<T> ? 8 : 120));
    }
};

template <class T>
struct Fp8Block : NeighbourRuns<2, 8> {
    using Element = T;
    using Group = float;
    static constexpr int inputPadding = 16;
    static constexpr int groupsPerPack = 1;
    static constexpr bool scalesSums = true;

    __device__ static float scaleOf(Group group) { return group; }
    __device__ static uint4 unpackRun(const uint4& pack, int run, Group /*group*/) {
        return Fp8<T>::unpackRun(pack, run, {});
    }

    /// A usual scale is too small for fp16 by itself, so there it corrects the codes' bias too.
    __device__ static PairOf<T> termsOf(Group group) {
        const T scale{isFp16<T> ? group * 0x1p8F : group};
        return {scale, scale};
    }
    __device__ static std::uint32_t scaledPair(std::uint16_t codes, PairOf<T> terms) {
        return multiplyPair<T>(isFp16<T> ? Fp8<T>::slide(codes) : Fp8<T>::widen(codes), terms);
    }
};

/// Codes of four bits. A run is one word: four pairs, eight columns apart, which is the tensor cores' own order.
template <class T>
struct SpacedRuns {
    using Element = T;
    static constexpr int runs = 4;
    static constexpr int runElements = 8;
    static constexpr int blockBytes = Int4Group::size / 2;
    static constexpr int inputPadding = 16;
    static constexpr bool scalesSums = true;
    static constexpr bool hasRowScale = false;

    __device__ static int inputRow() { return laneIndex() % 8; }
    __device__ static int inputColumn() { return laneIndex() & 8; }
    __device__ static uint4 loadInput(const T* first, int run) {
        // In two halves, which the few-row kernel has registers for.
        const uint2 front = loadTwoMatrices(first + run * 32);
        const uint2 back = loadTwoMatrices(first + run * 32 + 16);
        return {front.x, front.y, back.x, back.y};
    }
};

template <class T, int GroupSize = Int4Group::size>
struct Int4 : SpacedRuns<T> {
    using Group = Int4Group;
    static constexpr int groupsPerPack = Int4Group::size / GroupSize;

    /// In bf16 a run comes out a power of two smaller than its codes.
    __device__ static float scaleOf(Group group) { return group.scale() * (isHalf ? 1 : 0x1p6F); }

    /// What takes the zero point off.
    __device__ static PairOf<T> offsetOf(Group group) {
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

    __device__ static uint4 unpackRun(const uint4& pack, int run, Group group) {
        return unpackWord(wordOf(pack, run), offsetOf(group));
    }

    __device__ static PairOf<T> termsOf(Group group) { return {offsetOf(group).x, T{scaleOf(group)}}; }
    __device__ static uint4 scaledWord(std::uint32_t word, PairOf<T> terms) {
        return multiplyPairs(unpackWord(word, {terms.x, terms.x}), terms.y, terms.y);
    }

private:
    static constexpr bool isHalf = isFp16<T>;

    __device__ static PairOf<T> pairOf(std::uint32_t bits) { return bitsAs<PairOf<T>>(bits); }
};

/// Codes of E2M1, with a Group for each run.
template <class T>
struct Fp4 : SpacedRuns<T> {
    static constexpr int groupsPerPack = 4;
    /// What `slide` gives is too small by two to this power.
    static constexpr int extraBias = isFp16<T> ? 14 : 126;

    /// Moves each code's sign to the top, and its other bits under the wider type's exponent. One bitwise select opens
    /// that gap in two pairs at once: the two whose bits do not then collide.
    __device__ static uint4 slide(std::uint32_t word) {
        constexpr int gap = isFp16<T> ? 3 : 6;
        constexpr int apart = isFp16<T> ? 8 : 4;
        constexpr std::uint32_t signs = 0x80008000U | 0x80008000U >> apart;
        constexpr std::uint32_t kept = 0x80008000U | 0x70007000U >> gap;
        const auto spread = [](std::uint32_t withSigns, std::uint32_t withRest) {
            asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(withSigns) : "r"(withRest), "n"(signs));
            return withSigns;
        };
        const std::uint32_t early = spread(word << (12 - apart), word << (12 - apart - gap));
        const std::uint32_t late = spread(word, word >> gap);
        return {early << apart & kept, (isFp16<T> ? late << apart : early) & kept,
                (isFp16<T> ? early : late << apart) & kept, late & kept};
    }
};

template <class T>
struct Mxfp4 : Fp4<T> {
    using Group = std::uint8_t;

    __device__ static float scaleOf(Group group) { return bitsAs<float>(max(unsigned{group} << 23, 1U << 22)); }
    __device__ static float2 scalesOfHalves(Group group) { return {scaleOf(group), scaleOf(group)}; }

    __device__ static uint4 unpackWord(std::uint32_t word) {
        const T bias = powerOfTwo<T>(Fp4<T>::extraBias).x;
        return multiplyPairs(Fp4<T>::slide(word), bias, bias);
    }
    __device__ static uint4 unpackRun(const uint4& pack, int run, Group /*group*/) {
        return unpackWord(wordOf(pack, run));
    }

    __device__ static PairOf<T> termsOf(Group group) {
        const T scale{scaleOf(group)};
        return {scale, scale};
    }
    __device__ static uint4 scaledWord(std::uint32_t word, PairOf<T> terms) {
        return multiplyPairs(unpackWord(word), terms.x, terms.y);
    }
};

/// A code times its scale has six bits, so the multiplication that corrects the bias applies the scale too, exactly.
template <class T>
struct Nvfp4 : Fp4<T> {
    using Group = std::uint16_t;  ///< The scales of both halves of a run.
    static constexpr bool scalesSums = false;
    static constexpr bool hasRowScale = true;

    __device__ static float rowScale(const QuantizedMatrix& layout, const void* weight, std::int64_t row) {
        const QuantizedMatrix known{Quantization::Nvfp4, layout.rows, layout.columns};
        return known.rowFactors(weight)[row] * (1 << headroom);
    }
    __device__ static float2 scalesOfHalves(Group group) {
        const std::uint32_t scales = multiplyPair<__half>(Fp8<__half>::slide(group), powerOfTwo<__half>(8 - headroom));
        return __half22float2(bitsAs<__half2>(scales));
    }

    __device__ static uint4 unpackRun(const uint4& pack, int run, Group group) {
        return scaledWord(wordOf(pack, run), termsOf(group));
    }

    __device__ static PairOf<T> termsOf(Group group) {
        return __hmul2(bitsAs<PairOf<T>>(Fp8<T>::widen(group)), powerOfTwo<T>(Fp4<T>::extraBias - headroom));
    }
    __device__ static uint4 scaledWord(std::uint32_t word, PairOf<T> terms) {
        return multiplyPairs(Fp4<T>::slide(word), terms.x, terms.y);
    }

private:
    static constexpr int headroom = 7;  ///< Bits of the bias that are left to the row, so that the largest terms fit.
};

/// Calls `body.template operator()<Format>()` for a quantized problem.
template <class Body>
void withQuantizedFormat(const LinearProblem& p, const Body& body) {
    withNarrowElement(p.type, [&]<class T>() {
        switch (p.quantization) {
            case Quantization::Fp8: return body.template operator()<Fp8<T>>();
            case Quantization::Fp8Block: return body.template operator()<Fp8Block<T>>();
            case Quantization::Int4: return body.template operator()<Int4<T>>();
            case Quantization::Int4Group64: return body.template operator()<Int4<T, 64>>();
            case Quantization::Int4Group32: return body.template operator()<Int4<T, 32>>();
            case Quantization::Mxfp4: return body.template operator()<Mxfp4<T>>();
            case Quantization::Nvfp4: return body.template operator()<Nvfp4<T>>();
            default: throw std::invalid_argument("CUDA has no kernel for " + std::string{toString(p.quantization)});
        }
    });
}

}  // namespace keel::kernels
