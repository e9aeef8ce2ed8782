#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "Compute/Arithmetic.h"
#include "Compute/QuantizedMatrix.h"
#include "Compute/Tensor.h"

// The element types of pipelines, and DALI's rules for converting between them. Both devices give the same bits.
namespace keel::kernels {

/// fp16, whose ties round away from zero.
struct Half {
    std::uint16_t bits;

    KEEL_HOST_DEVICE static Half nearest(float value) {
        const auto wide = bitsAs<std::uint32_t>(value);
        const float magnitude = fabsf(value);
        const std::uint32_t rest = !(magnitude < 65520.F) ? (magnitude >= 65520.F ? 0x7c00 : 0x7e00)
                                   : magnitude < 0x1p-14F ? (static_cast<std::uint32_t>(magnitude * 0x1p25F) + 1) / 2
                                                          : ((wide & 0x7fffffff) - (112 << 23) + 0x1000) >> 13;
        return {static_cast<std::uint16_t>((wide >> 16 & 0x8000) | rest)};
    }

    KEEL_HOST_DEVICE float widened() const {
        const std::uint32_t rest = bits & 0x7fffU;
        const float magnitude = rest >= 0x7c00 ? bitsAs<float>(rest << 13 | 0x7f800000)
                                : rest < 0x400 ? static_cast<float>(rest) * 0x1p-24F
                                               : bitsAs<float>((rest << 13) + (112 << 23));
        return bits < 0x8000 ? magnitude : -magnitude;
    }
};

/// bf16, whose ties round to even as they do in networks.
struct BrainHalf {
    std::uint16_t bits;

    KEEL_HOST_DEVICE static BrainHalf nearest(float value) {
        const auto wide = bitsAs<std::uint32_t>(value);
        const bool isNan = (wide & 0x7fffffff) > 0x7f800000;
        return {static_cast<std::uint16_t>(isNan ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
    }

    KEEL_HOST_DEVICE float widened() const { return bitsAs<float>(std::uint32_t{bits} << 16); }
};

template <class T>
inline constexpr bool isHalf = std::is_same_v<T, Half> || std::is_same_v<T, BrainHalf>;

template <class T>
inline constexpr T largestOf = static_cast<T>(~std::uint64_t{0} >> (64 - 8 * sizeof(T) + std::is_signed_v<T>));
template <class T>
inline constexpr T smallestOf = std::is_signed_v<T> ? static_cast<T>(-largestOf<T> - 1) : T{0};

/// Rounds to a narrow integer without a call or a branch, so that the host's loops vectorise on any instruction set.
template <class To, class From>
To roundNarrow(From value) {
    constexpr auto belowHalf = static_cast<From>(sizeof(From) == 4 ? 0x1.fffffep-2 : 0x1.fffffffffffffp-2);
    constexpr From low = smallestOf<To>;
    constexpr From high = largestOf<To>;
    const From number = std::isnan(value) ? 0 : value;
    const From raised = number > low ? number : low;
    const From within = raised < high ? raised : high;
    return static_cast<To>(static_cast<int>(within + std::copysign(belowHalf, within)));
}

/// To an integer, halves round away from zero, the result saturates, and NaN is 0. To bool it rounds first.
template <class To, class From>
KEEL_HOST_DEVICE To convertElement(From value) {
    if constexpr (std::is_same_v<To, From>) {
        return value;
    } else if constexpr (isHalf<From>) {
        return convertElement<To>(value.widened());
    } else if constexpr (isHalf<To>) {
        return To::nearest(static_cast<float>(value));
    } else if constexpr (std::is_floating_point_v<To> || std::is_same_v<From, bool>) {
        return static_cast<To>(value);
    } else if constexpr (std::is_floating_point_v<From>) {
#ifndef __CUDA_ARCH__
        if constexpr (sizeof(To) <= 2 && !std::is_same_v<To, bool>) return roundNarrow<To>(value);
#endif
        const From whole = std::round(value);
        if constexpr (std::is_same_v<To, bool>) {
            return whole != 0;
        } else {
            if (whole >= static_cast<From>(largestOf<To>)) return largestOf<To>;
            if (whole > static_cast<From>(smallestOf<To>)) return static_cast<To>(whole);
            return whole < 0 ? smallestOf<To> : To{0};
        }
    } else if constexpr (std::is_same_v<To, bool>) {
        return value != 0;
    } else {
        if constexpr (std::is_signed_v<From>) {
            if (value < 0) return value < std::int64_t{smallestOf<To>} ? smallestOf<To> : static_cast<To>(value);
        }
        return static_cast<std::uint64_t>(value) > std::uint64_t{largestOf<To>} ? largestOf<To>
                                                                                : static_cast<To>(value);
    }
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
/// Returns body(T{}) for the type's T.
template <class Body>
KEEL_HOST_DEVICE auto withElementOf(DType type, const Body& body) {
    // NOLINTBEGIN(bugprone-branch-clone): each passes another type.
    switch (type) {
        case DType::BF16: return body(BrainHalf{});
        case DType::F16: return body(Half{});
        case DType::F64: return body(double{});
        case DType::I8: return body(std::int8_t{});
        case DType::I16: return body(std::int16_t{});
        case DType::I32: return body(std::int32_t{});
        case DType::I64: return body(std::int64_t{});
        case DType::U8: return body(std::uint8_t{});
        case DType::U16: return body(std::uint16_t{});
        case DType::U32: return body(std::uint32_t{});
        case DType::U64: return body(std::uint64_t{});
        case DType::Bool: return body(bool{});
        default: return body(float{});
    }
    // NOLINTEND(bugprone-branch-clone)
}

// For paths that are not worth an instantiation for each type.

template <class To>
KEEL_HOST_DEVICE To loadAs(DType type, const void* data, std::int64_t index) {
    return withElementOf(
        type, [&](auto stored) { return convertElement<To>(static_cast<const decltype(stored)*>(data)[index]); });
}

template <class From>
KEEL_HOST_DEVICE void storeAs(DType type, void* data, std::int64_t index, From value) {
    withElementOf(type, [&](auto stored) {
        static_cast<decltype(stored)*>(data)[index] = convertElement<decltype(stored)>(value);
    });
}

}  // namespace keel::kernels
