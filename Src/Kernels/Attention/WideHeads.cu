// Attention for heads of 512, on mma.sync.
//
// The four warps of a team (Quarters.cuh) all take the same softmax. A step scores 16 keys and sums the last step's
// values, so that one barrier serves both the team's exchange and the cp.async.
//
// A block takes queries of one key head, numbered by row and then by head. In a prompt those are 64. A decoding row's
// keys are split among blocks, and a second kernel merges their results.

#include "Kernels/Attention/Quarters.cuh"
#include "Kernels/Attention/SplitKeys.cuh"

namespace keel::kernels {
namespace wide {
namespace {

/// Each team has some tiles of 16 queries.
template <int Teams, int Tiles>
struct Tiling {
    static constexpr int teams = Teams;
    static constexpr int tiles = Tiles;
    static constexpr int threads = teams * teamThreads;
    static constexpr int queries = teams * tiles * 16;
};

using ForPrompts = Tiling<2, 2>;
using ForDecoding = Tiling<1, wideDecodeHeads / 16>;

template <class T, class Tiling>
struct Shared {
    alignas(16) StepTile<T> heads[2][2];  ///< By step, and then by CachePart.
    typename OwnHeads<T, Tiling::tiles>::Parts scores[2][Tiling::teams];
};

template <class T, class Tiling>
class Block {
public:
    __device__ Block(const AttentionProblem& p, Shared<T, Tiling>& shared, const QueryBlock& block, int kvHead)
        : p_(p), shared_(shared), block_(block), kvHead_(kvHead) {
#pragma unroll
        for (int i = 0; i < 2 * tiles; ++i) {
            int position = -1;
            if (queryOf(i) < block.queries)
                position = hasCache(p) ? p.positions[rowOf(i)] : rowOf(i) - p.offsetOf(block.sequence);
            positions_[i] = p.isLive(position) ? position : -1;
        }
    }

    /// All that the block's queries see, from the start of a step.
    __device__ KeySpan keysSeen() const {
        int first = INT32_MAX;
        int last = -1;
#pragma unroll
        for (const int position : positions_) {
            first = position < 0 ? first : min(first, p_.windowStart(position));
            last = max(last, position);
        }
        return {-reduceBlock(-first, Max{}, -INT32_MAX) & -stepRows, reduceBlock(last, Max{}, -1) + 1};
    }

    __device__ void attend(KeySpan keys) {
        fetch(0, keyPart, keys);
#pragma unroll
        for (int i = 0; i < 2 * tiles; ++i)
            queries_.load(i, positions_[i] < 0 ? nullptr : readyQueries<T>(p_, rowOf(i), headOf(i)));
        for (int key = keys.begin, slot = 0; key - stepRows < keys.end; key += stepRows, slot ^= 1) {
            awaitSharedCopies();
            if (key + stepRows < keys.end) fetch(slot ^ 1, keyPart, {key + stepRows, keys.end});
            if (key < keys.end) fetch(slot ^ 1, valuePart, {key, keys.end});
            // The teams go in opposite orders, so that one multiplies while the other takes exponents.
            if (Tiling::teams > 1 && team() == 1 && key < keys.end) score(slot);
            if (key > keys.begin) sumValues(slot, key - stepRows);
            if (team() == 0 && key < keys.end) score(slot);
        }
    }

    __device__ void store(float* logSumExp) {
#pragma unroll
        for (int i = 0; i < 2 * tiles; ++i) {
            if (p_.sinks != nullptr) softmax_[i].template addSink<T>(p_.sinks, headOf(i));
            const float scale = softmax_[i].normalizer();
            if (positions_[i] < 0) continue;
            if (logSumExp != nullptr && quarter() == 0 && fragmentPair() == 0)
                logSumExp[headOf(i) * p_.rows + rowOf(i)] = softmax_[i].shift - __log2f(scale);
            sums_.store(i, static_cast<T*>(p_.y) + (std::int64_t{rowOf(i)} * p_.heads + headOf(i)) * D, scale);
        }
    }

    /// partialOf(head) says where.
    template <class PartialOf>
    __device__ void storePartials(PartialOf partialOf) const {
#pragma unroll
        for (int i = 0; i < 2 * tiles; ++i) {
            const float total = reduceLanes<1, 4>(softmax_[i].total, Sum{});
            if (positions_[i] < 0) continue;
            float* const partial = partialOf(headOf(i));
            sums_.store(i, partial);
            if (quarter() == 0 && fragmentPair() == 0)
                *reinterpret_cast<float2*>(partial + D) = {softmax_[i].shift, total};
        }
    }

private:
    static constexpr int tiles = Tiling::tiles;

    // Of the lane's queries.
    __device__ static int queryOf(int i) { return team() * tiles * 16 + 8 * i + fragmentRow(); }
    __device__ int rowOf(int i) const { return (block_.first + queryOf(i)) / groupOf(p_); }
    __device__ int headOf(int i) const { return kvHead_ * groupOf(p_) + (block_.first + queryOf(i)) % groupOf(p_); }

    __device__ void fetch(int slot, int part, KeySpan keys) const {
        auto& tile = shared_.heads[slot][part];
        if (hasCache(p_)) return fetchCached<Tiling::threads>(tile, p_, block_.sequence, part, kvHead_, keys);
        const T* const first =
            readyQueries<T>(p_, p_.offsetOf(block_.sequence) + keys.begin, p_.heads + part * p_.kvHeads + kvHead_);
        fetchTile<Tiling::threads>(tile, first, queryStride(p_), keys.end - keys.begin);
    }

    __device__ void score(int slot) const {
        queries_.multiply(shared_.heads[slot][keyPart], shared_.scores[slot][team()]);
    }

    /// Turns a tile's products into weights.
    __device__ void weigh(float (&scores)[8], int tile, int firstKey) {
        applySoftCap(scores, p_.tanhScale);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const unsigned age = positions_[2 * tile + i / 2 % 2] - (firstKey + i / 4 * 8 + 2 * fragmentPair() + i % 2);
            if (age >= p_.window) scores[i] = -INFINITY;
        }
        float decays[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float* const own = scores + 2 * half;
            decays[half] =
                softmax_[2 * tile + half].raise(max(max(own[0], own[1]), max(own[4], own[5])) * baseTwoScale(p_));
        }
        if (__any_sync(wholeWarp, decays[0] != 1 || decays[1] != 1)) sums_.rescale(tile, decays);
#pragma unroll
        for (int i = 0; i < 8; ++i) scores[i] = softmax_[2 * tile + i / 2 % 2].weigh(scores[i], baseTwoScale(p_));
    }

    __device__ void sumValues(int slot, int firstKey) {
        float weights[tiles][8];
#pragma unroll
        for (int tile = 0; tile < tiles; ++tile) {
            shared_.scores[slot ^ 1][team()].addUp(tile, weights[tile]);
            weigh(weights[tile], tile, firstKey);
        }
        sums_.add(weights, shared_.heads[slot][valuePart]);
    }

    const AttentionProblem& p_;
    Shared<T, Tiling>& shared_;
    const QueryBlock block_;
    const int kvHead_;
    int positions_[2 * tiles];  ///< -1 for padding, and past the block's end.
    OwnHeads<T, tiles> queries_;
    RunningRow<4> softmax_[2 * tiles];
    OwnSums<T, tiles> sums_;
};

template <class T>
__global__ __launch_bounds__(ForPrompts::threads, 1) void prefillKernel(const __grid_constant__ AttentionProblem p,
                                                                        float* logSumExp) {
    extern __shared__ uint4 memory[];
    pdlWaitAndTrigger();
    if (!hasCache(p)) zeroPaddingRows<T, D>(p, gridThread(), std::int64_t{gridDim.x} * blockDim.x);

    // Late queries see the most keys, so they start first.
    const auto index = static_cast<int>((gridDim.x - 1 - blockIdx.x) / p.kvHeads);
    const QueryBlock queries = findQueryBlock(p, index, ForPrompts::queries, groupOf(p));
    if (queries.sequence < 0) return;
    Block<T, ForPrompts> block{p, reinterpret_cast<Shared<T, ForPrompts>&>(*memory), queries,
                               static_cast<int>(blockIdx.x % p.kvHeads)};
    const KeySpan keys = block.keysSeen();
    if (keys.end == 0) return;
    block.attend(keys);
    block.store(logSumExp);
}

/// One of wideDecodeRows. A whole block finds it.
struct DecodingRow {
    int row;
    int sequence;  ///< Negative if the row is padding, or another kernel's.

    __device__ DecodingRow(const AttentionProblem& p, int index) : row(index), sequence(index) {
        if (p.rows <= rowsWithoutPrefill) {
            sequence = sequenceOf(p, row);
        } else if (row = p.offsetOf(index); p.offsetOf(index + 1) != row + 1 || !p.isLive(p.positions[row])) {
            sequence = -1;
        }
    }

    __device__ decode::KeyRange<D> keysOf(const AttentionProblem& p, int split) const {
        return {p, split, p.wideSplits, p.positions[row], p.positions[row]};
    }
};

__device__ float* partialOf(const AttentionProblem& p, std::int64_t index, int head, int split) {
    return p.partials + ((index * p.heads + head) * p.wideSplits + split) * partialWidth(D);
}

/// Warms L2 with the first of a split's keys and values, while the kernels before still run.
template <class T>
__device__ void prefetch(const AttentionProblem& p, int sequence, int kvHead, KeySpan keys) {
    const int key = keys.begin + threadIdx.x / 2;
    if (key >= keys.end || !p.hasPage(pageOf(p, sequence, key))) return;
    const int bytes = p.cachesFp8() ? 1 : sizeof(T);
    const std::int64_t index = p.cacheIndex(pageOf(p, sequence, key), threadIdx.x % 2, kvHead, key % pageTokens);
    for (int offset = 0; offset < D * bytes; offset += cacheLineBytes)
        prefetchToL2(static_cast<const char*>(p.cache) + index * bytes + offset);
}

template <class T>
__global__ __launch_bounds__(ForDecoding::threads, 2) void decodeKernel(const __grid_constant__ AttentionProblem p) {
    extern __shared__ uint4 memory[];
    const unsigned headBlocks = ceilDiv(groupOf(p), ForDecoding::queries);
    const int firstHead = blockIdx.x % headBlocks * ForDecoding::queries;
    const int kvHead = blockIdx.x / headBlocks % p.kvHeads;
    const int split = blockIdx.x / headBlocks / p.kvHeads % p.wideSplits;
    const int index = blockIdx.x / headBlocks / p.kvHeads / p.wideSplits;
    const DecodingRow row{p, index};
    if (row.sequence < 0) return pdlWait();
    const auto keys = row.keysOf(p, split);
    if (split >= keys.splits) return;  // The first split's wait orders the whole grid.

    const QueryBlock queries{row.sequence, row.row * groupOf(p) + firstHead,
                             min(groupOf(p) - firstHead, ForDecoding::queries)};
    Block<T, ForDecoding> block{p, reinterpret_cast<Shared<T, ForDecoding>&>(*memory), queries, kvHead};
    if (p.rows <= mostSplitRows) prefetch<T>(p, row.sequence, kvHead, {keys.begin, keys.end});
    pdlWaitAndTrigger();
    block.attend({keys.begin, keys.end});
    if (p.wideSplits == 1) return block.store(nullptr);
    block.storePartials([&](int head) { return partialOf(p, index, head, split); });
}

/// A block to each head of a row.
template <class T>
__global__ __launch_bounds__(D / 2) void mergeKernel(const __grid_constant__ AttentionProblem p) {
    const int index = blockIdx.x / p.heads;
    const int head = blockIdx.x % p.heads;
    const DecodingRow row{p, index};
    const int splits = row.sequence < 0 ? 0 : row.keysOf(p, 0).splits;
    pdlWaitAndTrigger();
    if (splits == 0) return;
    const auto ofSplit = [&](int split) { return partialOf(p, index, head, split); };
    auto result = decode::merge<decode::Merged<D, 1>, 16>(ofSplit, splits, 2 * threadIdx.x,
                                                          [](const float2* at) { return __ldcg(at); });
    if (p.sinks != nullptr) result.template addSink<T>(p.sinks, head);
    result.storeTo(static_cast<T*>(p.y) + (std::int64_t{row.row} * p.heads + head) * D + 2 * threadIdx.x);
}

}  // namespace
}  // namespace wide

void launchWidePrefill(const CudaQueue& queue, const AttentionProblem& p, float* logSumExp) {
    using namespace wide;
    static_assert(sizeof(Shared<__half, ForPrompts>) <= 98 << 10);
    const std::int64_t blocks = mostQueryBlocks(p, ForPrompts::queries, groupOf(p)) * p.kvHeads;
    withNarrowElement(p.type, [&]<class T>() {
        launchKernel(queue, prefillKernel<T>, {blocks, ForPrompts::threads, sizeof(Shared<T, ForPrompts>)}, p,
                     logSumExp);
    });
}

void launchWideDecode(const CudaQueue& queue, const AttentionProblem& p) {
    using namespace wide;
    const std::int64_t blocks =
        wideDecodeRows(p) * p.wideSplits * p.kvHeads * ceilDiv(groupOf(p), ForDecoding::queries);
    withNarrowElement(p.type, [&]<class T>() {
        launchKernel(queue, decodeKernel<T>, {blocks, ForDecoding::threads, sizeof(Shared<T, ForDecoding>), true}, p);
        if (p.wideSplits > 1) launchKernel(queue, mergeKernel<T>, {wideDecodeRows(p) * p.heads, D / 2, 0, true}, p);
    });
}

}  // namespace keel::kernels
