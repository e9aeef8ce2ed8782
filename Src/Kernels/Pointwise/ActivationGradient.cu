#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Pointwise/ActivationGradient.h"

namespace keel::kernels {
namespace {

/// An activation at one point. The two share most of their work.
struct Tangent {
    float value;
    float slope;
};

/// Of x * sigmoid(u), where u has this slope in x.
__device__ Tangent timesSigmoid(float x, float u, float slope) {
    const float sigmoid = __fdividef(1, 1 + __expf(-u));
    return {x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * slope};
}

/// Calls body(tangentAt), so that a thread branches once for its whole pack.
template <class Body>
__device__ void withTangent(Activation activation, const Body& body) {
    switch (activation) {
        case Activation::Relu: return body([](float x) { return x <= 0 ? Tangent{0, 0} : Tangent{x, 1}; });
        case Activation::Gelu:
            return body([](float x) {
                const float below = 0.5F * (1 + erff(x * 0.70710678F));
                return Tangent{x * below, below + x * 0.39894228F * __expf(-0.5F * x * x)};
            });
        case Activation::GeluTanh:
            return body([](float x) {
                constexpr float linear = 1.59576912F;  // 2 * sqrt(2 / pi)
                constexpr float cubic = 0.044715F * linear;
                return timesSigmoid(x, x * (linear + cubic * (x * x)), linear + 3 * cubic * (x * x));
            });
        case Activation::Silu: return body([](float x) { return timesSigmoid(x, x, 1); });
        case Activation::Tanh:
            return body([](float x) {
                const float value = tanhf(x);
                return Tangent{value, 1 - value * value};
            });
        default: return body([](float x) { return Tangent{x, 1}; });
    }
}

template <class T, int N>
__global__ void activationGradientKernel(ActivationGradientProblem p) {
    pdlWaitAndTrigger();
    const std::int64_t at = gridThread() * N;
    if (at >= p.rows * p.width) return;
    Floats<N> pack = loadPack<T, N>(p.x, at);
    const Floats<N> dy = loadPack<T, N>(p.dy, at);
    withTangent(p.activation, [&](auto tangentAt) {
#pragma unroll
        for (int i = 0; i < N; ++i) pack[i] = dy[i] * tangentAt(pack[i]).slope;
    });
    storePack<T, N>(p.dx, at, pack);
}

template <class T, int N>
__global__ void gateGradientKernel(ActivationGradientProblem p) {
    pdlWaitAndTrigger();
    const auto [row, column] = placeOfThread<N>(p.width);
    if (row >= p.rows) return;
    const std::int64_t at = 2 * row * p.width + column;
    Floats<N> gate = loadPack<T, N>(p.x, at);
    Floats<N> factor = loadPack<T, N>(p.x, at + p.width);
    const Floats<N> dy = loadPack<T, N>(p.dy, row * p.width + column);
    withTangent(p.activation, [&](auto tangentAt) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const Tangent tangent = tangentAt(gate[i]);
            gate[i] = dy[i] * factor[i] * tangent.slope;
            factor[i] = dy[i] * tangent.value;
        }
    });
    storePack<T, N>(p.dx, at, gate);
    storePack<T, N>(p.dx, at + p.width, factor);
}

}  // namespace

void launch(const CudaQueue& queue, const ActivationGradientProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.width, p.x, p.dy, p.dx), [&]<class T, int N>() {
        launchKernel(queue, p.gated ? gateGradientKernel<T, N> : activationGradientKernel<T, N>,
                     threadPerPack(p.rows * p.width / N), p);
    });
}

}  // namespace keel::kernels
