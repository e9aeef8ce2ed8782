#include "Kernels/Cuda/GridWalk.cuh"
#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Pointwise/Binary.h"

namespace keel::kernels {
namespace {

struct Input {
    const void* data;
    float number;
    bool isDense;  ///< Along the last axis. Otherwise one element fills a pack.

    template <class T, int N>
    __device__ Floats<N> load(std::int64_t offset) const {
        if (isDense) return loadPack<T, N>(data, offset);
        const float element = data != nullptr ? loadElement<T>(data, offset) : number;
        Floats<N> pack;
#pragma unroll
        for (int i = 0; i < N; ++i) pack[i] = element;
        return pack;
    }
};

struct Arguments {
    Input a;
    Input b;
    Input condition;
    void* y;
    bool selects;
    Binary function;
};

/// It is long, and would otherwise be inlined for each element of each type.
__device__ __noinline__ float power(float base, float exponent) {
    return powf(base, exponent);
}

template <int N>
__device__ void apply(Binary function, Floats<N>& left, const Floats<N>& right) {
    const auto each = [&](auto of) {
#pragma unroll
        for (int i = 0; i < N; ++i) left[i] = static_cast<float>(of(left[i], right[i]));
    };
    switch (function) {
        case Binary::Add: return each([](float a, float b) { return a + b; });
        case Binary::Subtract: return each([](float a, float b) { return a - b; });
        case Binary::Multiply: return each([](float a, float b) { return a * b; });
        case Binary::Divide: return each([](float a, float b) { return a / b; });
        case Binary::Power: return each([](float a, float b) { return power(a, b); });
        case Binary::Min: return each([](float a, float b) { return a < b || isnan(a) ? a : b; });
        case Binary::Max: return each([](float a, float b) { return a > b || isnan(a) ? a : b; });
        case Binary::Equal: return each([](float a, float b) { return a == b; });
        case Binary::NotEqual: return each([](float a, float b) { return a != b; });
        case Binary::Less: return each([](float a, float b) { return a < b; });
        case Binary::LessOrEqual: return each([](float a, float b) { return a <= b; });
        case Binary::Greater: return each([](float a, float b) { return a > b; });
        case Binary::GreaterOrEqual: return each([](float a, float b) { return a >= b; });
    }
}

/// The walk has a step for each pack, through a, b, the condition and y.
template <class T, int N>
__global__ void binaryKernel(const __grid_constant__ GridWalk<4> walk, Arguments p) {
    pdlWaitAndTrigger();
    const int step = blockIdx.x * blockDim.x + threadIdx.x;
    if (step >= walk.steps()) return;
    const Offsets<4> at = walk[step];
    Floats<N> pack = p.a.load<T, N>(at[0]);
    const Floats<N> other = p.b.load<T, N>(at[1]);
    if (p.selects) {
        const Floats<N> condition = p.condition.load<T, N>(at[2]);
#pragma unroll
        for (int i = 0; i < N; ++i) pack[i] = condition[i] != 0 ? pack[i] : other[i];
    } else {
        apply(p.function, pack, other);
    }
    storePack<T, N>(p.y, at[3], pack);
}

void launchWalk(const CudaQueue& queue, const BinaryProblem& p, Walk<4> walk) {
    if (walk.steps() == 0) return;
    const auto [width, strides] = walk.last();
    const Arguments arguments{{p.a.data, p.a.number, strides[0] != 0},
                              {p.b.data, p.b.number, strides[1] != 0},
                              {p.condition.data, p.condition.number, strides[2] != 0},
                              p.y,
                              !p.function,
                              p.function.value_or(Binary{})};
    withPack(p.type, allowsWidePacks(p.type, width), [&]<class T, int N>() {
        walk.last().extent /= N;
        for (std::int64_t& stride : walk.last().strides.of) stride *= N;
        walk.forEachPiece(mostGridSteps, [&](const Walk<4>& piece) {
            launchKernel(queue, binaryKernel<T, N>, threadPerPack(piece.steps()), GridWalk<4>{piece}, arguments);
        });
    });
}

}  // namespace

void launch(const CudaQueue& queue, const BinaryProblem& p) {
    const int rank = p.shape.rank();
    const auto walk = Walk<4>::over(p.shape, {stridesOf(p.a.shape, rank), stridesOf(p.b.shape, rank),
                                              stridesOf(p.condition.shape, rank), stridesOf(p.shape, rank)});
    // One long run of an odd length repays a second launch, which leaves the first whole packs.
    constexpr std::int64_t longRun = 1 << 18;
    const std::int64_t length = walk.last().extent;
    const std::int64_t tail = walk.rank == 1 && length > longRun ? length % widePack<__half> : 0;
    launchWalk(queue, p, walk.narrowed(walk.rank - 1, 0, length - tail));
    launchWalk(queue, p, walk.narrowed(walk.rank - 1, length - tail, tail));
}

}  // namespace keel::kernels
