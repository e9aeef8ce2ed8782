#include <algorithm>
#include <bit>

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Teams.cuh"
#include "Kernels/Reduce/Reduce.h"

namespace keel::kernels {
namespace {

constexpr int threads = 256;

/// Calls body(combine, identity).
template <class Body>
__device__ void withCombine(const ReduceProblem& p, const Body& body) {
    p.sums() ? body(Sum{}, 0.0F) : body(MaxOrNan{}, -INFINITY);
}

/// Combines the packs at first, first + step and so on up to `end`, element by element.
template <class T, int N, class Combine>
__device__ Floats<N> foldPacks(const ReduceProblem& p, std::int64_t first, std::int64_t step, std::int64_t end,
                               Combine combine, float identity) {
    constexpr int inFlight = 4;
    const float sign = p.sign();
    Floats<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = identity;
    const auto take = [&](const Floats<N>& pack) {
#pragma unroll
        for (int i = 0; i < N; ++i) result[i] = combine(result[i], pack[i] * sign);
    };
    for (; first + (inFlight - 1) * step < end; first += inFlight * step) {
#pragma unroll
        for (int i = 0; i < inFlight; ++i) take(loadPack<T, N>(p.x, first + i * step));
    }
#pragma unroll 1
    for (; first < end; first += step) take(loadPack<T, N>(p.x, first));
    return result;
}

__device__ void finish(const ReduceProblem& p, std::int64_t index, float result) {
    const float value = result * p.sign() / p.divisor;
    switch (p.outputType) {
        case DType::BF16: return storeElement<__nv_bfloat16>(p.y, index, value);
        case DType::F16: return storeElement<__half>(p.y, index, value);
        default: return storeElement<float>(p.y, index, value);
    }
}

/// Which places along the length a split has, counted from the start of x. A surplus split has none.
struct Stretch {
    std::int64_t begin = 0;
    std::int64_t end = 0;
    bool exists;

    __device__ Stretch(const ReduceProblem& p, std::int64_t splitLength, std::int64_t split)
        : exists(split < p.outer * p.splits) {
        if (!exists) return;
        const std::int64_t outer = p.splits == 1 ? split : split / p.splits;
        begin = outer * p.length + (split - outer * p.splits) * splitLength;
        end = min(begin + splitLength, (outer + 1) * p.length);
    }
};

/// For an `inner` of one. A team takes a split.
template <class T, int N>
__global__ __launch_bounds__(threads) void rowsKernel(ReduceProblem p, std::int64_t splitLength, int team) {
    pdlWaitAndTrigger();
    const std::int64_t split = gridThread() >> (__ffs(team) - 1);
    const int member = threadIdx.x & (team - 1);
    const Stretch stretch{p, splitLength, split};
    withCombine(p, [&](auto combine, float identity) {
        const Floats<N> pack = foldPacks<T, N>(p, stretch.begin + member * N, team * N, stretch.end, combine, identity);
        float result = pack[0];
#pragma unroll
        for (int i = 1; i < N; ++i) result = combine(result, pack[i]);
        result = reduceTeam(result, team, combine, identity);
        if (member == 0 && stretch.exists) finish(p, split, result);
    });
}

/// A block takes neighbouring packs of y. Each has a team, whose members are `across` threads apart.
template <class T, int N>
__global__ __launch_bounds__(threads) void columnsKernel(ReduceProblem p, std::int64_t splitLength, int team) {
    __shared__ float partial[N][threads];
    pdlWaitAndTrigger();
    const int across = threads / team;
    const int member = threadIdx.x / across;
    const std::int64_t output = (std::int64_t{blockIdx.x} * across + threadIdx.x % across) * N;
    const Stretch stretch{p, splitLength, output / p.inner};
    withCombine(p, [&](auto combine, float identity) {
        Floats<N> pack = foldPacks<T, N>(p, (stretch.begin + member) * p.inner + output % p.inner, team * p.inner,
                                         stretch.end * p.inner, combine, identity);
        // In each round the upper half of a team writes, and the lower half reads. No place is written twice.
        for (int half = team / 2; half > 0; half /= 2) {
            if (member >= half && member < 2 * half) {
#pragma unroll
                for (int i = 0; i < N; ++i) partial[i][threadIdx.x] = pack[i];
            }
            __syncthreads();
            if (member < half) {
#pragma unroll
                for (int i = 0; i < N; ++i) pack[i] = combine(pack[i], partial[i][threadIdx.x + half * across]);
            }
        }
        if (member != 0 || !stretch.exists) return;
#pragma unroll
        for (int i = 0; i < N; ++i) finish(p, output + i, pack[i]);
    });
}

}  // namespace

void launch(const CudaQueue& queue, const ReduceProblem& p) {
    const std::int64_t splitLength = p.splitLength();
    withPack(p.type, allowsWidePacks(p.type, p.inner == 1 ? p.length : p.inner, p.x), [&]<class T, int N>() {
        if (p.inner == 1) {
            const int team = teamFor(splitLength / N, threads);
            return launchKernel(queue, rowsKernel<T, N>, teamPerRow(p.outer * p.splits, team), p, splitLength, team);
        }
        // Half a warp side by side reads whole cache lines.
        const std::int64_t packs = p.inner / N;
        const auto across = static_cast<int>(std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(packs, 16)));
        const int team = teamFor(splitLength / 2, threads / across);
        launchKernel(queue, columnsKernel<T, N>, {ceilDiv(p.outer * p.splits * packs, threads / team), threads}, p,
                     splitLength, team);
    });
}

}  // namespace keel::kernels
