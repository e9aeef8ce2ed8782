// A block takes a row, and passes over it twice: for the sum of its exponentials, and to write its gradient. A language
// model's row is too long for registers, so between the passes it waits in shared memory. L2 still has what does not
// fit.

#include <algorithm>
#include <cfloat>
#include <type_traits>

#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/Cuda/Rows.cuh"
#include "Kernels/Loss/CrossEntropy.h"

namespace keel::kernels {
namespace {

constexpr int loadsInFlight = 4;

template <class T, int N>
using PackBits = std::conditional_t<N == 1, T, uint4>;

/// The sum of the exponentials so far is total * exp(largest).
struct RunningTotal {
    template <int N>
    __device__ void add(const Floats<N>& pack) {
        float raised = largest;
#pragma unroll
        for (int i = 0; i < N; ++i) raised = fmaxf(raised, pack[i]);
        total *= __expf(largest - raised);
#pragma unroll
        for (int i = 0; i < N; ++i) total += __expf(pack[i] - raised);
        largest = raised;
    }

    __device__ RunningTotal ofBlock() const {
        const float raised = reduceBlock(largest, Max{}, -FLT_MAX);
        return {raised, reduceBlock(total * __expf(largest - raised), Sum{})};
    }

    float largest = -FLT_MAX;  ///< Finite, so that logits of minus infinity add nothing.
    float total = 0;
};

__device__ float capped(float logit, float cap) {
    return cap * tanhf(logit / cap);
}

/// A pack of logits with their bias and their cap, and minus infinity past the row's end.
template <class T, int N, bool IsCapped>
__device__ Floats<N> logitsOf(const CrossEntropyProblem& p, const PackBits<T, N>& bits, int pack) {
    Floats<N> logits = loadPack<T, N>(&bits, 0);
    const int live = static_cast<int>(p.width) - pack * N;
    if (!IsCapped && live >= N && p.bias == nullptr) return logits;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        if (i >= live) {
            logits[i] = -INFINITY;
        } else {
            if (p.bias != nullptr) logits[i] += loadElement<T>(p.bias, pack * N + i);
            if constexpr (IsCapped) logits[i] = capped(logits[i], p.softCap);
        }
    }
    return logits;
}

template <class G, int N>
__device__ void storeGradient(G* row, int pack, const Floats<N>& values) {
    if constexpr (N == 1 || N == widePack<G>) {
        storePack<G, N>(row, pack * N, values);
    } else {
        reinterpret_cast<uint2*>(row)[pack] = {packPair<G>(values[0], values[1]), packPair<G>(values[2], values[3])};
    }
}

/// A thread reads back only the packs that it has held itself, and overwrites only those that it has read.
template <class T, class G, int N, bool IsCapped>
__global__ __launch_bounds__(maxRowThreads) void crossEntropyKernel(const __grid_constant__ CrossEntropyProblem p,
                                                                    int heldCount) {
    using Bits = PackBits<T, N>;
    extern __shared__ uint4 memory[];
    pdlWaitAndTrigger();
    Bits* const held = reinterpret_cast<Bits*>(memory);
    const auto* const row = reinterpret_cast<const Bits*>(static_cast<const T*>(p.logits) + blockIdx.x * p.pitch);
    G* const gradient = p.gradient != nullptr ? static_cast<G*>(p.gradient) + blockIdx.x * p.pitch : nullptr;
    const int packs = static_cast<int>(p.pitch / N);
    const int threads = static_cast<int>(blockDim.x);
    const int target = p.targets[blockIdx.x];
    const float divisor = *p.divisor;

    if (target < 0 || divisor == 0) {
        if (threadIdx.x == 0) p.losses[blockIdx.x] = 0;
        if (gradient == nullptr) return;
        for (int pack = threadIdx.x; pack < packs; pack += threads) storeGradient(gradient, pack, Floats<N>{});
        return;
    }

    // It is read now, since the gradient may take its place once the block has met.
    float wanted = NAN;
    if (threadIdx.x == 0 && target < p.width) {
        wanted = loadElement<T>(row, target) + loadPackOrZeros<T, 1>(p.bias, target)[0];
        if constexpr (IsCapped) wanted = capped(wanted, p.softCap);
    }
    RunningTotal own;
    for (int first = threadIdx.x; first < packs; first += loadsInFlight * threads) {
        Bits bits[loadsInFlight];
#pragma unroll
        for (int i = 0; i < loadsInFlight; ++i) {
            if (first + i * threads < packs) bits[i] = row[first + i * threads];
        }
#pragma unroll
        for (int i = 0; i < loadsInFlight; ++i) {
            const int pack = first + i * threads;
            if (pack < heldCount) held[pack] = bits[i];
            if (pack < packs) own.add(logitsOf<T, N, IsCapped>(p, bits[i], pack));
        }
    }
    const RunningTotal whole = own.ofBlock();
    if (threadIdx.x == 0) p.losses[blockIdx.x] = (whole.largest - wanted + logf(whole.total)) / divisor;
    if (gradient == nullptr) return;

    const float scale = target < p.width ? 1 / divisor : NAN;
    const float perWeight = scale / whole.total;
    const int targetPack = target / N;
#pragma unroll 2
    for (int pack = threadIdx.x; pack < packs; pack += threads) {
        const Bits bits = pack < heldCount ? held[pack] : row[pack];
        const Floats<N> logits = logitsOf<T, N, IsCapped>(p, bits, pack);
        Floats<N> values;
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = __expf(logits[i] - whole.largest) * perWeight;
        if (pack == targetPack) {
#pragma unroll
            for (int i = 0; i < N; ++i) values[i] -= i == target % N ? scale : 0;
        }
        if constexpr (IsCapped) {
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const float squashed = logits[i] / p.softCap;
                values[i] *= fmaxf(1 - squashed * squashed, 0);  // Past the row's end it is infinite.
            }
        }
        storeGradient(gradient, pack, values);
    }
}

template <class T, class G, int N>
void launchRows(const CudaQueue& queue, const CrossEntropyProblem& p) {
    constexpr std::int64_t packBytes = sizeof(PackBits<T, N>);
    constexpr std::int64_t otherSharedBytes = 2 << 10;
    // Two blocks of this size share one of Hopper's multiprocessors, so that one reads while the other writes.
    constexpr std::int64_t mostPairedBytes = 110 << 10;

    const std::int64_t packs = p.pitch / N;
    const std::int64_t room = (static_cast<std::int64_t>(queue.sharedBytesLimit) - otherSharedBytes) / packBytes;
    const std::int64_t held = p.gradient != nullptr ? std::min(packs, room) : 0;
    LaunchShape shape = blockPerRow(p.rows, packs);
    if (packs * packBytes <= mostPairedBytes) shape.threads = std::min(shape.threads, maxRowThreads / 2);
    shape.sharedBytes = held * packBytes;
    const auto kernel = p.softCap != 0 ? crossEntropyKernel<T, G, N, true> : crossEntropyKernel<T, G, N, false>;
    launchKernel(queue, kernel, shape, p, static_cast<int>(held));
}

}  // namespace

void launch(const CudaQueue& queue, const CrossEntropyProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.pitch, p.logits, p.gradient), [&]<class T, int N>() {
        if constexpr (std::is_same_v<T, float>) {
            withElement(p.gradientType, [&]<class G>() { launchRows<T, G, N>(queue, p); });
        } else {
            launchRows<T, T, N>(queue, p);
        }
    });
}

}  // namespace keel::kernels
