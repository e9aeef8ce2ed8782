#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "Pipeline/Kernels/Arithmetic/Chain.h"
#include "Pipeline/Kernels/Batch/Elements.h"

// What a chain's steps do to values of its working type V, on either device.
namespace keel::kernels {

template <class T>
inline constexpr bool isReal = std::is_floating_point_v<T> || isHalf<T>;

/// Whether a chain that works in V can meet an operand or an output of T.
template <class V, class T>
inline constexpr bool canMeet = isReal<V> || (!isReal<T> && sizeof(T) <= sizeof(V));

template <class V>
KEEL_HOST_DEVICE V valueOf(const ChainConstant& constant) {
    return isReal<V> ? static_cast<V>(constant.real) : static_cast<V>(constant.whole);
}

template <class V, class T>
KEEL_HOST_DEVICE V widen(T element) {
    if constexpr (isHalf<T>) {
        return element.widened();
    } else {
        return static_cast<V>(element);
    }
}

template <class T, class V>
KEEL_HOST_DEVICE T narrow(V value) {
    if constexpr (!isReal<V> || std::is_same_v<T, bool>) {
        return static_cast<T>(value);
    } else if constexpr (std::is_same_v<V, float> && std::is_same_v<T, std::uint8_t>) {
        // As convertElement, but without branches. With a whole half, the last float below one half would round up.
        const float positive = value > 0 ? value : 0;
        return static_cast<T>(static_cast<int>((positive < 255 ? positive : 255) + 0x1.fffffep-2F));
    } else {
        return convertElement<T>(value);
    }
}

/// The value in a type whose arithmetic cannot overflow.
template <class V>
KEEL_HOST_DEVICE auto wrapping(V value) {
    if constexpr (isReal<V>) {
        return value;
    } else {
        return static_cast<std::make_unsigned_t<V>>(value);
    }
}

template <class V>
KEEL_HOST_DEVICE bool isNegative(V value) {
    return std::is_signed_v<V> && static_cast<std::make_signed_t<V>>(value) < 0;
}

/// The processor would trap on dividing the smallest integer by this.
template <class V>
KEEL_HOST_DEVICE bool isMinusOne(V value) {
    return std::is_signed_v<V> && value == static_cast<V>(-1);
}

template <class V>
KEEL_HOST_DEVICE V integerPower(V base, V exponent) {
    if (isNegative(exponent)) return 0;
    auto power = wrapping(V{1});
    for (auto square = wrapping(base); exponent != 0; exponent >>= 1, square *= square) {
        if (exponent & 1) power *= square;
    }
    return static_cast<V>(power);
}

constexpr bool isCheap(Function function) {
    return function < Function::Remainder;
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
/// Calls use(f), where f(running, operand) computes a cheap function.
template <class V, class Use>
KEEL_HOST_DEVICE void withCheapFunction(Function function, const Use& use) {
    using enum Function;
    switch (function) {
        case Take: return use([](V, V b) { return b; });
        case Add: return use([](V a, V b) -> V { return wrapping(a) + wrapping(b); });
        case Subtract: return use([](V a, V b) -> V { return wrapping(a) - wrapping(b); });
        case Multiply: return use([](V a, V b) -> V { return wrapping(a) * wrapping(b); });
        case Negate: return use([](V a, V) -> V { return -wrapping(a); });
        case Min: return use([](V a, V b) { return a < b ? a : b; });
        case Max: return use([](V a, V b) { return a > b ? a : b; });
        case AtLeast: return use([](V a, V b) { return a < b ? b : a; });
        case AtMost: return use([](V a, V b) { return a > b ? b : a; });
        case Equal: return use([](V a, V b) -> V { return a == b; });
        case NotEqual: return use([](V a, V b) -> V { return a != b; });
        case Less: return use([](V a, V b) -> V { return a < b; });
        case LessOrEqual: return use([](V a, V b) -> V { return a <= b; });
        case Greater: return use([](V a, V b) -> V { return a > b; });
        case GreaterOrEqual: return use([](V a, V b) -> V { return a >= b; });
        default: break;
    }
    if constexpr (isReal<V>) {
        switch (function) {
            case Divide: return use([](V a, V b) { return a / b; });
            case Abs: return use([](V a, V) { return std::fabs(a); });
            case Floor: return use([](V a, V) { return std::floor(a); });
            case Ceil: return use([](V a, V) { return std::ceil(a); });
            case Sqrt: return use([](V a, V) { return std::sqrt(a); });
            case Rsqrt: return use([](V a, V) { return 1 / std::sqrt(a); });
            default: break;
        }
    } else {
        switch (function) {
            case Divide: return use([](V a, V b) -> V { return b == 0 ? 0 : isMinusOne(b) ? -wrapping(a) : a / b; });
            case Abs: return use([](V a, V) -> V { return isNegative(a) ? -wrapping(a) : a; });
            case BitAnd: return use([](V a, V b) { return a & b; });
            case BitOr: return use([](V a, V b) { return a | b; });
            case BitXor: return use([](V a, V b) { return a ^ b; });
            default: break;
        }
    }
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
/// The same for any function.
template <class V, class Use>
KEEL_HOST_DEVICE void withFunction(Function function, const Use& use) {
    using enum Function;
    if constexpr (isReal<V>) {
        switch (function) {
            case Remainder: return use([](V a, V b) { return std::remainder(a, b); });
            case Power: return use([](V a, V b) { return std::pow(a, b); });
            case Atan2: return use([](V a, V b) { return std::atan2(a, b); });
            case Cbrt: return use([](V a, V) { return std::cbrt(a); });
            case Exp: return use([](V a, V) { return std::exp(a); });
            case Log: return use([](V a, V) { return std::log(a); });
            case Log2: return use([](V a, V) { return std::log2(a); });
            case Log10: return use([](V a, V) { return std::log10(a); });
            case Sin: return use([](V a, V) { return std::sin(a); });
            case Cos: return use([](V a, V) { return std::cos(a); });
            case Tan: return use([](V a, V) { return std::tan(a); });
            case Asin: return use([](V a, V) { return std::asin(a); });
            case Acos: return use([](V a, V) { return std::acos(a); });
            case Atan: return use([](V a, V) { return std::atan(a); });
            case Sinh: return use([](V a, V) { return std::sinh(a); });
            case Cosh: return use([](V a, V) { return std::cosh(a); });
            case Tanh: return use([](V a, V) { return std::tanh(a); });
            case Asinh: return use([](V a, V) { return std::asinh(a); });
            case Acosh: return use([](V a, V) { return std::acosh(a); });
            case Atanh: return use([](V a, V) { return std::atanh(a); });
            default: break;
        }
    } else {
        switch (function) {
            case Remainder: return use([](V a, V b) -> V { return b == 0 || isMinusOne(b) ? 0 : a % b; });
            case Power: return use([](V a, V b) { return integerPower(a, b); });
            case CompareWithUnsigned:
                return use([](V a, V b) -> V { return isNegative(a | b) ? -1 : (a > b) - (a < b); });
            default: break;
        }
    }
    withCheapFunction<V>(function, use);
}

/// Calls body(V{}) for a chain's working type.
template <class Body>
void withWorkingType(DType type, const Body& body) {
    // NOLINTBEGIN(bugprone-branch-clone): each passes another type.
    switch (type) {
        case DType::F32: return body(float{});
        case DType::F64: return body(double{});
        case DType::I32: return body(std::int32_t{});
        case DType::I64: return body(std::int64_t{});
        default: return body(std::uint64_t{});
    }
    // NOLINTEND(bugprone-branch-clone)
}

}  // namespace keel::kernels
