// One kernel serves every function and pair of types: a thread branches three times for eight elements, and all
// threads agree.

#include <type_traits>

#include "Devices/Cuda/Elements.cuh"
#include "Devices/Cuda/Launch.cuh"
#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Pointwise/Unary.h"

namespace keel::kernels {
namespace {

constexpr int threads = 256;
/// A thread has two packs of four elements, a block's width apart, which is coalesced in any type.
constexpr int packLength = 4;
constexpr int held = 2 * packLength;
constexpr int blockElements = threads * held;

using Held = Floats<held>;

template <class T>
struct alignas(packLength * sizeof(T)) Pack {
    T elements[packLength];
};

/// Where in its block the thread's element i is.
__device__ int placeOf(int i) {
    return (i / packLength * threads + threadIdx.x) * packLength + i % packLength;
}

template <class Body>
__device__ void withType(DType type, const Body& body) {
    switch (type) {
        case DType::BF16: return body(__nv_bfloat16{});
        case DType::F16: return body(__half{});
        case DType::I32: return body(std::int32_t{});
        case DType::U8: return body(std::uint8_t{});
        default: return body(float{});
    }
}

template <class T>
__device__ void load(const T* block, int count, Held& values) {
    if (count < blockElements) {
#pragma unroll
        for (int i = 0; i < held; ++i) values[i] = placeOf(i) < count ? static_cast<float>(block[placeOf(i)]) : 0;
        return;
    }
    const Pack<T> packs[]{*reinterpret_cast<const Pack<T>*>(block + placeOf(0)),
                          *reinterpret_cast<const Pack<T>*>(block + placeOf(packLength))};
#pragma unroll
    for (int i = 0; i < held; ++i) values[i] = static_cast<float>(packs[i / packLength].elements[i % packLength]);
}

template <class T>
__device__ void store(T* block, int count, const Held& values) {
    Pack<T> packs[held / packLength];
#pragma unroll
    for (int i = 0; i < held; ++i) {
        T& element = packs[i / packLength].elements[i % packLength];
        if constexpr (std::is_integral_v<T>) {
            element = truncatedTo<T>(values[i]);
        } else {
            element = static_cast<T>(values[i]);
        }
    }
    if (count < blockElements) {
#pragma unroll
        for (int i = 0; i < held; ++i) {
            if (placeOf(i) < count) block[placeOf(i)] = packs[i / packLength].elements[i % packLength];
        }
        return;
    }
    *reinterpret_cast<Pack<T>*>(block + placeOf(0)) = packs[0];
    *reinterpret_cast<Pack<T>*>(block + placeOf(packLength)) = packs[1];
}

__device__ void apply(Unary function, float scale, Held& values) {
    const float inverse = __frcp_rn(scale);
    const auto each = [&](auto of) {
#pragma unroll
        for (int i = 0; i < held; ++i) values[i] = scale * of(values[i] * inverse);
    };
    switch (function) {
        case Unary::Negate: return each([](float x) { return -x; });
        case Unary::Abs: return each([](float x) { return fabsf(x); });
        case Unary::Sign: return each([](float x) { return x > 0 ? 1 : x < 0 ? -1 : x; });
        case Unary::Floor: return each([](float x) { return floorf(x); });
        case Unary::Round: return each([](float x) { return rintf(x); });
        case Unary::Sqrt: return each([](float x) { return sqrtf(x); });
        case Unary::Rsqrt: return each([](float x) { return rsqrtf(x); });
        case Unary::Exp: return each([](float x) { return expf(x); });
        case Unary::Log: return each([](float x) { return logf(x); });
        case Unary::Sin: return each([](float x) { return sinf(x); });
        case Unary::Cos: return each([](float x) { return cosf(x); });
        case Unary::Erf: return each([](float x) { return erff(x); });
        case Unary::Sigmoid: return each([](float x) { return __fdividef(1, 1 + expf(-x)); });
        case Unary::Tanh: return each([](float x) { return activate(Activation::Tanh, x); });
        case Unary::Relu: return each([](float x) { return activate(Activation::Relu, x); });
        case Unary::Gelu: return each([](float x) { return activate(Activation::Gelu, x); });
        case Unary::GeluTanh: return each([](float x) { return activate(Activation::GeluTanh, x); });
        case Unary::Silu: return each([](float x) { return activate(Activation::Silu, x); });
    }
}

__global__ __launch_bounds__(threads) void unaryKernel(DType type, const void* x, DType outputType, void* y,
                                                       std::int64_t elements, bool applies, Unary function,
                                                       float scale) {
    pdlWaitAndTrigger();
    const std::int64_t first = std::int64_t{blockIdx.x} * blockElements;
    const auto count = static_cast<int>(min(elements - first, std::int64_t{blockElements}));
    Held values;
    withType(type, [&]<class T>(T) { load(static_cast<const T*>(x) + first, count, values); });
    if (applies) apply(function, scale, values);
    withType(outputType, [&]<class T>(T) { store(static_cast<T*>(y) + first, count, values); });
}

}  // namespace

void launch(const CudaQueue& queue, const UnaryProblem& p) {
    const LaunchShape shape{.blocks = ceilDiv(p.elements, blockElements),
                            .threads = threads,
                            .feedsEarlyReads = p.outputType == DType::I32};
    launchKernel(queue, unaryKernel, shape, p.type, p.x, p.outputType, p.y, p.elements, p.function.has_value(),
                 p.function.value_or(Unary{}), p.scale);
}

}  // namespace keel::kernels
