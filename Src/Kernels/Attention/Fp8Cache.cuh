#pragma once

#include <type_traits>

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Attention/Fp8Cache.h"

// Exact conversion of the FP8 KV cache to fp16 or bf16, on any card. With zeros put ahead of its exponent, a code is
// its value over a power of two, even when it is subnormal. One product undoes that and applies the scale.
namespace keel::kernels {

template <class T>
inline constexpr int fractionBits = std::is_same_v<T, __half> ? 10 : 7;

/// The bits of the T that widenPair multiplies by. A token that is not live gets zero, whatever its scale holds.
template <class T>
__device__ std::uint32_t fp8Multiplier(std::uint8_t scale, bool live = true) {
    constexpr int exponentOfInfinity = 0x7fff >> fractionBits<T>;
    return live ? (scale + exponentOfInfinity - Fp8HeadScale::infinite) << fractionBits<T> : 0;
}

/// The low or the high half of four codes, times a pair of multipliers.
template <class T, int Half>
__device__ std::uint32_t widenPair(std::uint32_t codes, std::uint32_t multipliers) {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    constexpr int shift = fractionBits<T> - 3;
    std::uint32_t signExtended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(signExtended) : "r"(codes), "n"(0x9180 + Half * 0x2222));
    const std::uint32_t small = signExtended << shift & (0x8000U | 0x7f << shift) * 0x10001;
    const Pair values = __hmul2(reinterpret_cast<const Pair&>(small), reinterpret_cast<const Pair&>(multipliers));
    return reinterpret_cast<const std::uint32_t&>(values);
}

/// The unscaled values of four codes, as two pairs of fp16.
__device__ inline uint2 halvesOfCodes(std::uint32_t codes) {
#if __CUDA_ARCH__ >= 890
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(codes));
    return pairs;
#else
    const std::uint32_t multipliers = fp8Multiplier<__half>(Fp8HeadScale::bias) * 0x10001;
    return {widenPair<__half, 0>(codes, multipliers), widenPair<__half, 1>(codes, multipliers)};
#endif
}

/// Eight adjacent codes of one token.
template <class T>
__device__ uint4 widenPack(uint2 codes, std::uint32_t multiplier) {
    const std::uint32_t both = multiplier * 0x10001;
    return {widenPair<T, 0>(codes.x, both), widenPair<T, 1>(codes.x, both), widenPair<T, 0>(codes.y, both),
            widenPair<T, 1>(codes.y, both)};
}

}  // namespace keel::kernels
