#pragma once

#include <cstdint>

#include "Compute/Quantize.h"

// The FP8 KV cache. Each head of a token's key or value is E4M3 codes, and one byte for a scale that is a power of two.
// A floating format loses no precision to such a scale, and every product of a code and a scale is exact in both bf16
// and fp16, so all kernels see the same keys and values.
namespace keel::kernels {

struct Fp8HeadScale {
    static constexpr int bias = 15;
    /// Of a head that holds NaN, or a magnitude above 57,344. None of its elements reads as finite.
    static constexpr int infinite = bias + 8;

    int biasedExponent;

    /// The smallest scale under which a head fits. It takes the largest magnitude as bits, among which NaN is greatest.
    KEEL_HOST_DEVICE static Fp8HeadScale fitting(std::uint32_t largestBits) {
        // The largest code is 1.75 * 2^8, so a greater fraction carries into the exponent.
        const int exponent = static_cast<int>((largestBits + 0x1fffff) >> 23) - 127 - 8 + bias;
        return {exponent < 0 ? 0 : exponent < infinite ? exponent : infinite};
    }

    KEEL_HOST_DEVICE float value() const {
        return bitsAs<float>((biasedExponent < infinite ? 127 + biasedExponent - bias : 255) << 23);
    }
    KEEL_HOST_DEVICE float inverse() const { return bitsAs<float>((127 - biasedExponent + bias) << 23); }
};

KEEL_HOST_DEVICE inline std::uint32_t magnitudeBits(float value) {
    return bitsAs<std::uint32_t>(value) & 0x7fffffff;
}

}  // namespace keel::kernels
