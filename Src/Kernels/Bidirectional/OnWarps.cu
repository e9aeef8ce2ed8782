// Flash attention on mma.sync, for any card from sm_80 on.
//
// An encoder's sequences are short: memory is the limit, and no tile lasts long enough to hide its own start. So a
// block takes several tiles, and its double-buffered cp.async runs a step ahead, from one sequence into the next.

#include <type_traits>

#include "Kernels/Bidirectional/WarpQueries.cuh"
#include "Kernels/Cuda/Fetch.cuh"

namespace keel::kernels::bidirectional {
namespace {

constexpr int threads = tileRows / warpRows * warpLanes;

template <class T, int D>
class WarpProducts {
public:
    static constexpr int heads = 1;
    static constexpr int headSize = D;
    using Operand = Tile<T, D>;

    __device__ void takeQueries(Operand& queries) {
#pragma unroll
        for (int e = 0; e < D; e += 16) queries_[e / 16] = loadMatrices(squareAt(queries, warpIndex() * warpRows, e));
    }

    template <int Keys>
    __device__ void score(float (&scores)[tileRows / 2], Operand& keys, int) const {
#pragma unroll
        for (int i = 0; i < Keys / 2; ++i) scores[i] = 0;
#pragma unroll
        for (int e = 0; e < D; e += 16) {
#pragma unroll
            for (int key = 0; key < Keys; key += 16) {
                multiplySquares<T>(scores + key / 2, queries_[e / 16], loadMatrices(squareAcrossAt(keys, key, e)));
            }
        }
    }

    template <int Keys>
    __device__ static void sumValues(float (&sums)[D / 2], const uint4 (&weights)[tileRows / 16], Operand& values,
                                     int) {
#pragma unroll
        for (int key = 0; key < Keys; key += 16) {
#pragma unroll
            for (int e = 0; e < D; e += 16) {
                multiplySquares<T>(sums + e / 2, weights[key / 16], loadMatrices<true>(squareAt(values, key, e)));
            }
        }
    }

private:
    uint4 queries_[D / 16];
};

/// Caps a warp's scores, and adds to them what their distances do.
struct DistanceTerms {
    /// The whole block copies its head's biases, in the units of unscaled scores.
    template <class T>
    __device__ static void loadBiases(const Problem& p, float* biases) {
        for (int row = threadIdx.x; p.distanceBias != nullptr && row <= 2 * p.biasReach; row += threads)
            biases[row] = loadElement<T>(p.distanceBias, row * std::int64_t{p.heads} + headOfBlock(p)) / p.scale;
    }

    template <int Keys>
    __device__ void apply(float (&scores)[tileRows / 2], int firstRow) const {
        const int ofWarp = distance - firstRow;
        const int ofLane = ofWarp + 2 * fragmentPair() - fragmentRow();
        const auto distanceOf = [&](int i) { return ofLane + i / 4 * 8 + i % 2 - i / 2 % 2 * 8; };
        applySoftCap(reinterpret_cast<float (&)[Keys / 2]>(scores), p.tanhScale);
        if (p.distanceBias != nullptr) {
#pragma unroll
            for (int i = 0; i < Keys / 2; ++i) scores[i] += biases[p.biasRow(distanceOf(i))];
        }
        if (p.reaches(ofWarp - (warpRows - 1)) && p.reaches(ofWarp + Keys - 1)) return;
#pragma unroll
        for (int i = 0; i < Keys / 2; ++i) {
            if (!p.reaches(distanceOf(i))) scores[i] = -INFINITY;
        }
    }

    const Problem& p;
    const float* biases;
    int distance;  ///< Of the step's first key from the tile's first query.
};

struct StepAtDistance : Step {
    int distance;
};

template <class T, int D, bool ByDistance>
struct Stage {
    Tile<T, D> queries;  ///< Filled for a tile's first step. The results of its last leave through here.
    Tile<T, D> keys;
    Tile<T, D> values;
    std::conditional_t<ByDistance, StepAtDistance, Step> step;
};

/// Walks through a block's steps, ahead of the arithmetic.
template <class T, int D, bool ByDistance>
class Feed {
public:
    __device__ explicit Feed(const Problem& p)
        : p_(p),
          share_(p, tileRows),
          from_(static_cast<const T*>(p.qkv) + p.qkvIndex(row(), Problem::Query, headOfBlock(p)) + column()) {
        keepInRegister(from_);
    }

    /// The whole block starts the next step's copies.
    __device__ void fetch(Stage<T, D, ByDistance>& stage) {
        const KeyRange seen = ByDistance ? share_.keysInReach() : KeyRange{share_.firstKey(), share_.keys()};
        const int keysLeft = seen.count - keysDone_;
        if (threadIdx.x == 0) {
            static_cast<Step&>(stage.step) = {share_.firstQuery(), share_.isDone() ? 0 : share_.queries(), keysDone_,
                                              keysLeft};
            if constexpr (ByDistance) stage.step.distance = seen.first + keysDone_ - share_.firstQuery();
        }
        if (!share_.isDone()) {
            const std::int64_t width = p_.qkvWidth();
            const T* const keys = from_ + (seen.first + keysDone_) * width + (ByDistance ? toKeys_ : p_.yWidth());
            if (keysDone_ == 0) copy(stage.queries, from_ + share_.firstQuery() * width, share_.queries());
            copy(stage.keys, keys, keysLeft);
            copy(stage.values, keys + (ByDistance ? p_.kvHeads * D : p_.yWidth()), keysLeft);
            keysDone_ = keysLeft > tileRows ? keysDone_ + tileRows : 0;
            if (keysDone_ == 0) share_.advance();
        }
    }

private:
    static constexpr int rowLanes = Tile<T, D>::rowLanes;
    static constexpr int rowsAtOnce = threads / rowLanes;

    __device__ static int row() { return threadIdx.x / rowLanes; }
    __device__ static int column() { return threadIdx.x % rowLanes * 8; }

    __device__ void copy(Tile<T, D>& tile, const T* from, int liveRows) const {
        if (column() >= D) return;
#pragma unroll
        for (int base = 0; base < tileRows; base += rowsAtOnce, from += std::int64_t{rowsAtOnce} * p_.qkvWidth()) {
            keepInRegister(from);
            copyToShared(tile.at(base / 8 * 8, base % 8 + row(), column()), from, base < liveRows - row());
        }
    }

    const Problem& p_;
    Share share_;
    const T* from_;  ///< This thread's first pack, were a tile of queries to begin at row zero.
    /// From a query to its key. Only causal attention has groups, so the other kernels spare this register.
    const int toKeys_ = p_.columnOf(Problem::Key, headOfBlock(p_)) - headOfBlock(p_) * D;
    int keysDone_ = 0;
};

template <class T, int D, int Blocks, bool ByDistance>
__global__ __launch_bounds__(threads, Blocks) void onWarpsKernel(const __grid_constant__ Problem p) {
    extern __shared__ uint4 memory[];
    auto* const stages = reinterpret_cast<Stage<T, D, ByDistance>*>(memory);
    auto* const biases = reinterpret_cast<float*>(stages + 2);
    Feed<T, D, ByDistance> feed{p};
    WarpQueries<T, WarpProducts<T, D>> queries{p};
    pdlWaitAndTrigger();

    feed.fetch(stages[0]);
    if constexpr (ByDistance) DistanceTerms::loadBiases<T>(p, biases);
    for (int slot = 0;; slot ^= 1) {
        awaitSharedCopies();
        Stage<T, D, ByDistance>& stage = stages[slot];
        const auto step = stage.step;
        if (step.queries == 0) break;
        feed.fetch(stages[slot ^ 1]);
        if (!queries.hasAnyOf(step.queries)) continue;
        if (step.isFirst()) queries.begin(stage.queries);
        if constexpr (ByDistance) {
            queries.attend(stage.keys, stage.values, step.queries, step.keysLeft,
                           DistanceTerms{p, biases, step.distance});
        } else {
            queries.attend(stage.keys, stage.values, step.queries, step.keysLeft);
        }
        if (!step.isLast()) continue;
        if (ByDistance && p.sinks != nullptr) queries.addSink();
        queries.store(stage.queries, step.firstQuery, step.queries);
    }
    zeroPadding<T, 8>(p);
}

/// `Blocks` share a multiprocessor, if its shared memory allows. Returns false if that does not hold even one.
template <int D, int Blocks, bool ByDistance = false>
bool launchStaged(const CudaQueue& queue, const Problem& p) {
    const std::size_t biasBytes = p.distanceBias != nullptr ? (2 * p.biasReach + 1) * sizeof(float) : 0;
    const std::size_t sharedBytes = 2 * sizeof(Stage<__half, D, ByDistance>) + biasBytes;
    constexpr std::size_t spareBytes = 1 << 10;  // What launchKernel keeps for static arrays.
    if (sharedBytes + spareBytes > queue.sharedBytesLimit) return false;
    // Every tile reads all its sequence's keys. With longer shares, more sequences would be under way than L2 holds.
    constexpr int longestShare = 3 * tileRows;
    const std::int64_t shares = std::max(sharesFor(p, Blocks * queue.multiprocessors), ceilDiv(p.rows, longestShare));
    withNarrowElement(p.type, [&]<class T>() {
        launchKernel(queue, onWarpsKernel<T, D, Blocks, ByDistance>, {shares * p.heads, threads, sharedBytes}, p);
    });
    return true;
}

}  // namespace

bool launchOnWarps(const CudaQueue& queue, const Problem& p) {
    const bool isPlain = !p.dependsOnDistance();
    switch (p.headSize) {
        case 32: return isPlain && launchStaged<32, 5>(queue, p);
        case 64: return isPlain ? launchStaged<64, 3>(queue, p) : launchStaged<64, 3, true>(queue, p);
        case 80: return isPlain && launchStaged<80, 3>(queue, p);
        case 96: return isPlain ? launchStaged<96, 3>(queue, p) : launchStaged<96, 2, true>(queue, p);
        case 128: return isPlain ? launchStaged<128, 2>(queue, p) : launchStaged<128, 2, true>(queue, p);
        case 256: return launchStaged<256, 1, true>(queue, p);
        default: return false;
    }
}

}  // namespace keel::kernels::bidirectional
