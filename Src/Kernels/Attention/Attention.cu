#include "Kernels/Attention/AttentionCuda.cuh"
#include "Kernels/Attention/Fp8Cache.h"
#include "Kernels/Cuda/Reduce.cuh"

namespace keel::kernels {
namespace {

constexpr int threads = 128;

/// A token's key or value in a cache of either format.
template <class T>
struct CachedHead {
    const void* data;  ///< Null if the cache lacks the page.
    float fp8Scale;

    __device__ static CachedHead of(const AttentionProblem& p, int sequence, int part, int kvHead, int position) {
        if (!p.cachesFp8()) return {cached<T>(p, sequence, part, kvHead, position)};
        const auto* const codes = cached<std::uint8_t>(p, sequence, part, kvHead, position);
        if (codes == nullptr) return {};
        return {codes, Fp8HeadScale{codes[p.codesToScale(part, kvHead, position % pageTokens)]}.value()};
    }

    __device__ float at(const AttentionProblem& p, int e) const {
        if (data == nullptr) return 0;
        return p.cachesFp8() ? decodeFp8(static_cast<const std::uint8_t*>(data)[e]) * fp8Scale
                             : loadElement<T>(data, e);
    }
};

/// For fp32, and head sizes that the tensor-core kernels lack. A block serves one head of one row. Each thread scores
/// a key of the tile, and then sums the tile's values for its own elements.
template <class T>
__global__ __launch_bounds__(threads) void plainAttentionKernel(AttentionProblem p) {
    __shared__ float query[maxHeadSize];
    __shared__ float sums[maxHeadSize];
    __shared__ float weights[threads];
    __shared__ CachedHead<T> values[threads];
    pdlWaitAndTrigger();
    const std::int64_t row = blockIdx.x / p.heads;
    const int sequence = sequenceOf(p, row);
    if (sequence < 0) return;
    const int head = blockIdx.x % p.heads;
    const int kvHead = head / (p.heads / p.kvHeads);
    const int length = p.positions[row] + 1;
    const std::int64_t start = std::int64_t{blockIdx.x} * p.headSize;

    for (int e = threadIdx.x; e < p.headSize; e += threads) {
        query[e] = loadElement<T>(readyQueries<T>(p, row, head), e);
        sums[e] = 0;
    }
    __syncthreads();

    float largest = -INFINITY;
    float total = 0;
    for (int first = p.windowStart(length - 1); first < length; first += threads) {
        float score = -INFINITY;
        CachedHead<T> value{};
        if (const int position = first + threadIdx.x; position < length) {
            const auto key = CachedHead<T>::of(p, sequence, keyPart, kvHead, position);
            value = CachedHead<T>::of(p, sequence, valuePart, kvHead, position);
            score = 0;
            for (int e = 0; e < p.headSize; ++e) score += query[e] * key.at(p, e);
            score = (p.tanhScale != 0 ? tanhf(score * p.tanhScale) : score) * baseTwoScale(p);
        }
        const float newLargest = max(largest, reduceBlock(score, Max{}, -INFINITY));
        const float decay = powerOfTwo(largest - newLargest);
        largest = newLargest;
        values[threadIdx.x] = value;
        weights[threadIdx.x] = powerOfTwo(score - largest);
        total = total * decay + reduceBlock(weights[threadIdx.x], Sum{});

        const int keys = min(threads, length - first);
        for (int e = threadIdx.x; e < p.headSize; e += threads) {
            float sum = sums[e] * decay;
            for (int key = 0; key < keys; ++key) sum += weights[key] * values[key].at(p, e);
            sums[e] = sum;
        }
    }
    if (p.sinks != nullptr) total += sinkWeight<T>(p.sinks, head, largest);
    for (int e = threadIdx.x; e < p.headSize; e += threads) storeElement<T>(p.y, start + e, sums[e] / total);
}

}  // namespace

void launch(const CudaQueue& queue, const AttentionProblem& p) {
    if (p.rows == 0) return;
    if (p.splits > 0)
        return p.offsets == nullptr && !p.cachesFp8() ? launchSplitDecode(queue, p) : launchSplitSpans(queue, p);
    const bool prefills = p.offsets != nullptr && p.rows > p.shortRows;
    launchAppend(queue, p, (p.streamBlocks > 0 || p.wideSplits > 0) && !prefills);
    if (hasWideHeads(p)) {
        if (prefills) suitsHopperPrefill(queue, p) ? launchHopperPrefill(queue, p) : launchWidePrefill(queue, p);
        if (p.wideSplits > 0) launchWideDecode(queue, p);
        return;
    }
    if (!usesTensorCores(p)) {
        return withElement(
            p.type, [&]<class T>() { launchKernel(queue, plainAttentionKernel<T>, {p.rows * p.heads, threads}, p); });
    }
    if (prefills) suitsHopperPrefill(queue, p) ? launchHopperPrefill(queue, p) : launchFlashPrefill(queue, p);
    if (p.streamBlocks > 0) launchStreamDecode(queue, p, prefills);
}

}  // namespace keel::kernels
