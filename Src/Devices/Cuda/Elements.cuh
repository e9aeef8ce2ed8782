#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "Compute/Tensor.h"

// Kernels compute in fp32, and move elements in packs: 16 bytes at a time where the data allows, else one.
namespace keel {

/// Calls `body.template operator()<T>()` with the CUDA type of a floating DType.
template <class Body>
void withElement(DType type, const Body& body) {
    switch (type) {
        case DType::F32: return body.template operator()<float>();
        case DType::BF16: return body.template operator()<__nv_bfloat16>();
        case DType::F16: return body.template operator()<__half>();
        default: throw std::invalid_argument("a kernel needs a floating type, not " + std::string{toString(type)});
    }
}

template <class T>
inline constexpr int widePack = 16 / sizeof(T);

/// Whether rows of this width, starting at each of these addresses, can be moved 16 bytes at a time.
template <class... Pointers>
bool allowsWidePacks(DType type, std::int64_t width, Pointers... pointers) {
    return ((static_cast<std::uintptr_t>(width) * sizeOf(type)) | ... | reinterpret_cast<std::uintptr_t>(pointers)) %
               16 ==
           0;
}

/// Calls `body.template operator()<T, N>()`, where N is the number of elements in a pack.
template <class Body>
void withPack(DType type, bool wide, const Body& body) {
    withElement(
        type, [&]<class T>() { wide ? body.template operator()<T, widePack<T>>() : body.template operator()<T, 1>(); });
}

template <int N>
struct Floats {
    float values[N];

    __device__ float& operator[](int i) { return values[i]; }
    __device__ float operator[](int i) const { return values[i]; }
};

/// Two 16-bit elements in one register, the first in the low half.
template <class T>
__device__ std::uint32_t packPair(float first, float second) {
    if constexpr (std::is_same_v<T, __half>) {
        const __half2 pair = __floats2half2_rn(first, second);
        return reinterpret_cast<const std::uint32_t&>(pair);
    } else {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
        return reinterpret_cast<const std::uint32_t&>(pair);
    }
}

template <class T>
__device__ Floats<widePack<T>> unpack(const uint4& bits) {
    const std::uint32_t words[]{bits.x, bits.y, bits.z, bits.w};
    Floats<widePack<T>> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        if constexpr (std::is_same_v<T, float>) {
            result[i] = __uint_as_float(words[i]);
        } else if constexpr (std::is_same_v<T, __half>) {
            const float2 pair = __half22float2(reinterpret_cast<const __half2&>(words[i]));
            result[2 * i] = pair.x;
            result[2 * i + 1] = pair.y;
        } else {
            result[2 * i] = __uint_as_float(words[i] << 16);
            result[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000U);
        }
    }
    return result;
}

/// Reads N elements of type T, starting `index` elements in.
template <class T, int N>
__device__ Floats<N> loadPack(const void* data, std::int64_t index) {
    const T* const first = static_cast<const T*>(data) + index;
    if constexpr (N == 1) {
        return {static_cast<float>(*first)};
    } else {
        const uint4 bits = *reinterpret_cast<const uint4*>(first);
        return unpack<T>(bits);
    }
}

/// The same for an operand that may be absent, which reads as zeros.
template <class T, int N>
__device__ Floats<N> loadPackOrZeros(const void* data, std::int64_t index) {
    return data != nullptr ? loadPack<T, N>(data, index) : Floats<N>{};
}

template <class T, int N>
__device__ void storePack(void* data, std::int64_t index, const Floats<N>& pack) {
    T* const first = static_cast<T*>(data) + index;
    if constexpr (N == 1) {
        *first = static_cast<T>(pack[0]);
    } else if constexpr (std::is_same_v<T, float>) {
        *reinterpret_cast<float4*>(first) = {pack[0], pack[1], pack[2], pack[3]};
    } else {
        *reinterpret_cast<uint4*>(first) = {packPair<T>(pack[0], pack[1]), packPair<T>(pack[2], pack[3]),
                                            packPair<T>(pack[4], pack[5]), packPair<T>(pack[6], pack[7])};
    }
}

template <class T>
__device__ float loadElement(const void* data, std::int64_t index) {
    return loadPack<T, 1>(data, index)[0];
}

template <class T>
__device__ void storeElement(void* data, std::int64_t index, float value) {
    storePack<T, 1>(data, index, {value});
}

}  // namespace keel
