// A thread to each pack in the first half of a head, which also takes the matching pack in the second half.

#include "Kernels/Attention/AttentionCuda.cuh"

namespace keel::kernels {
namespace {

template <class T, int N>
__global__ void rotaryKernel(RotaryProblem p) {
    takeTurn();
    const auto [head, pair] = placeOfThread<N>(p.headSize / 2);
    if (head >= p.rows * p.heads) return;
    turnPairs<T, N>(static_cast<const T*>(p.x) + head * p.headSize, static_cast<T*>(p.y) + head * p.headSize,
                    p.headSize, static_cast<int>(pair), p.positions[head / p.heads], p.frequencies);
}

KEEL_HOST_DEVICE int appendedHeads(const AttentionProblem& p) {
    return (copiesQueries(p) ? p.heads : 0) + 2 * p.kvHeads;
}

/// A block to each row. A thread keeps its place in the head and goes through several heads, which share its angles.
template <class T, int N>
__global__ void appendKernel(AttentionProblem p) {
    takeTurn();
    const std::int64_t row = blockIdx.x;
    const int queryWidth = p.heads * p.headSize;
    const int sequence = sequenceOf(p, row);
    if (sequence < 0) {
        for (int e = threadIdx.x * N; e < queryWidth; e += blockDim.x * N)
            storePack<T, N>(p.y, row * queryWidth + e, {});
        return;
    }

    const int packs = ceilDiv(p.headSize, 2) / N;
    const int pair = threadIdx.x % packs * N;
    const bool unpaired = pair == p.headSize / 2;  // The last element of an odd head, which is never turned.
    const std::int32_t position = p.positions[row];
    const Turn<N> turn{p.headSize, pair, position, p.frequencies};
    T* const token = cached<T>(p, sequence, keyPart, 0, position);
    const int headsInRow = p.heads + 2 * p.kvHeads;
    for (int head = headsInRow - appendedHeads(p) + threadIdx.x / packs; head < headsInRow;
         head += blockDim.x / packs) {
        const T* const from = static_cast<const T*>(p.qkv) + (row * headsInRow + head) * p.headSize;
        // In a page, as in a row, the value heads follow the key heads.
        T* const to = head < p.heads ? static_cast<T*>(p.queries) + row * queryWidth + head * p.headSize
                                     : token + p.cacheIndex(0, keyPart, head - p.heads, 0);
        if (unpaired) {
            to[2 * pair] = from[2 * pair];
        } else {
            turn.copy(from, to, head < p.heads + p.kvHeads);
        }
    }
}

}  // namespace

void launch(const CudaQueue& queue, const RotaryProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.headSize / 2, p.x, p.y), [&]<class T, int N>() {
        launchKernel(queue, rotaryKernel<T, N>, threadPerPack(p.rows * p.heads * (p.headSize / 2 / N)), p);
    });
}

void launchAppend(const CudaQueue& queue, const AttentionProblem& p) {
    const bool wide = p.headSize % 2 == 0 && allowsWidePacks(p.type, p.headSize / 2, p.qkv, p.queries, p.cache, p.y);
    withPack(p.type, wide, [&]<class T, int N>() {
        constexpr int wantedThreads = 128;
        const int packs = ceilDiv(p.headSize, 2) / N;
        const int headsAtOnce = std::clamp(wantedThreads / packs, 1, appendedHeads(p));
        launchKernel(queue, appendKernel<T, N>, {p.rows, headsAtOnce * packs}, p);
    });
}

}  // namespace keel::kernels
