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

template <class T, int N>
__global__ void appendKernel(AttentionProblem p) {
    takeTurn();
    const int headsInRow = p.heads + 2 * p.kvHeads;
    const auto [headOfAll, pair] = placeOfThread<N>(ceilDiv(p.headSize, 2));
    const std::int64_t row = headOfAll / headsInRow;
    if (row >= p.rows) return;
    const int head = static_cast<int>(headOfAll % headsInRow);
    const int part = head < p.heads + p.kvHeads ? keyPart : valuePart;
    const bool isQuery = head < p.heads;
    const std::int64_t queryStart = (row * p.heads + head) * p.headSize;
    const int half = p.headSize / 2;

    const int sequence = sequenceOf(p, row);
    if (sequence < 0) {
        if (!isQuery) return;
        storePack<T, N>(p.y, queryStart + pair, {});
        storePack<T, N>(p.y, queryStart + p.headSize - N - pair, {});
        return;
    }
    const std::int32_t position = p.positions[row];
    const T* const from = static_cast<const T*>(p.qkv) + headOfAll * p.headSize;
    T* const to = isQuery ? static_cast<T*>(p.queries) + queryStart
                          : cached<T>(p, sequence, part, (head - p.heads) % p.kvHeads, position);
    if (pair == half) {
        to[2 * half] = from[2 * half];  // The last element of an odd head has no partner.
    } else {
        turnPairs<T, N>(from, to, p.headSize, static_cast<int>(pair), position,
                        part == keyPart ? p.frequencies : nullptr);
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
        const std::int64_t heads = p.rows * (p.heads + 2 * p.kvHeads);
        launchKernel(queue, appendKernel<T, N>, threadPerPack(heads * (ceilDiv(p.headSize, 2) / N)), p);
    });
}

}  // namespace keel::kernels
