// Flash attention for Hopper, after FlashAttention-3: TMA loads, and warpgroups multiply with wgmma.
//
// The kernel is persistent and warp-specialized: one block on each multiprocessor works through jobs. Its first
// warpgroup is the producer (HopperFeed.cuh). Each of the others, the consumers, takes 64 queries of one head and walks
// their windows a tile at a time, with an online softmax. A consumer alternates between two products, for this tile's
// scores and the last tile's weighted values, and turning the scores into weights. That runs on from one job into the
// next, and the consumers start their products in turn (ping-pong scheduling), so that one keeps the tensor cores busy
// while the others take exponents. With an FP8 cache, one more warpgroup widens each tile before the consumers see it.
// The kernel also serves causal attention with no cache, which differs only in where the producer finds the keys.

#include <cfloat>

#include "Kernels/Attention/HopperFeed.cuh"
#include "Kernels/Cuda/WarpgroupProduct.cuh"

namespace keel::kernels {
namespace hopper {
namespace {

enum class Edge { First, Last };

/// A thread has a share of two rows. Element i of a product belongs to row i / 2 % 2.
template <class T, int D, bool Fp8>
class Consumer {
public:
    __device__ Consumer(const AttentionProblem& p, float* logSumExp, Shared<T, D, Fp8>& shared, int index)
        : p_(p), logSumExp_(logSumExp), shared_(shared), index_(index) {}

    __device__ void run() {
        if (!beginJob()) return;
        if (index_ == consumers - 1) passTurn();
        clearSums();
        multiply<false>();
        weighFirstTile();
        while (true) {
            while (keys_.begin < keys_.end) {
                multiply<true>();
                weighLaterTile();
            }
            ++job_;
            if (!beginJob()) break;
            multiply<true>();
            finishJob(job_ - 1);
            weighFirstTile();
        }
        if (index_ == 0) awaitTurn();  // Takes back the turn that was passed last.
        shared_.tileRings[valuePart].await(tile_ - 1);
        startSums();
        awaitProducts<0>(sums_);
        finishJob(job_ - 1);
    }

private:
    static constexpr int consumers = Tiling<D, Fp8>::consumers;
    static constexpr int tileKeys = Tiling<D, Fp8>::tileKeys;
    static constexpr int slices = Tiling<D, Fp8>::slices;
    static constexpr int sumWidth = D / slices;

    __device__ int ownSubtile() const { return slices > 1 ? 0 : index_; }
    __device__ int firstSum() const { return slices > 1 ? index_ * sumWidth : 0; }
    __device__ static int firstRowOfWarp() { return warpIndex() % warpgroupWarps * warpRows; }
    __device__ const Subtile& subtileOf(unsigned job) const {
        return shared_.jobs[shared_.jobRing.slotOf(job)].subtiles[ownSubtile()];
    }

    /// Returns false if no job is left.
    __device__ bool beginJob() {
        const KeySpan keys = shared_.awaitJob(job_).keys;
        keys_ = {uniform(keys.begin), uniform(keys.end)};
        if (keys_.end == 0) return false;
        const int position = subtileOf(job_).positions[firstRowOfWarp() + laneIndex() % warpRows];
        seenByWholeWarp_ = {p_.windowStart(__reduce_max_sync(wholeWarp, position)),
                            __reduce_min_sync(wholeWarp, position) + 1};
        shared_.queryRings[ownSubtile()].await(job_);
        return true;
    }

    /// Scores the next tile, and adds the last one's weighted values to the sums.
    template <bool SumsLastTile>
    __device__ void multiply() {
        const int firstKey = keys_.begin;
        keys_.begin += tileKeys;
        auto& [keyRing, valueRing] = shared_.tileRings;
        keyRing.await(tile_);
        if constexpr (SumsLastTile && slices == 1) valueRing.await(tile_ - 1);
        awaitTurn();
        startScores();
        // With one slot, the values could start to load only a moment ago.
        if constexpr (SumsLastTile && slices > 1) valueRing.await(tile_ - 1);
        if constexpr (SumsLastTile) startSums();
        passTurn();

        awaitProducts<SumsLastTile ? 1 : 0>(scores_);
        if (laneIndex() == 0) keyRing.release(tile_);
        if (keys_.begin >= keys_.end && laneIndex() == 0) shared_.queryRings[ownSubtile()].release(job_);
        applySoftCap(scores_, p_.tanhScale);
        if (firstKey < seenByWholeWarp_.begin) mask<Edge::First>(firstKey);
        if (firstKey + tileKeys > seenByWholeWarp_.end) mask<Edge::Last>(firstKey);
        if constexpr (SumsLastTile) {
            awaitProducts<0>(sums_);
            if (laneIndex() == 0) valueRing.release(tile_ - 1);
        }
        ++tile_;
    }

    // Named barriers order the consumers' turns. Barrier 0 is the whole block's.
    __device__ void awaitTurn() const {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + index_), "n"(2 * warpgroupThreads) : "memory");
    }
    __device__ void passTurn() const {
        const int next = index_ + 1 == consumers ? 0 : index_ + 1;
        asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * warpgroupThreads) : "memory");
    }

    /// Zero, but the compiler cannot tell. With one slot in each ring no descriptor changes, and it would keep all 70.
    __device__ int hiddenZero() const { return slices > 1 ? min(keys_.begin, 0) : 0; }

    __device__ SharedMatrix tileOf(int part, unsigned tile, int firstColumn = 0) const {
        return SharedMatrix{shared_.tiles[part][shared_.tileRings[part].slotOf(tile)] + firstColumn / panelWidth +
                            hiddenZero()};
    }

    __device__ void startScores() {
        const SharedMatrix queries{shared_.queries[shared_.queryRings[ownSubtile()].slotOf(job_)][ownSubtile()] +
                                   hiddenZero()};
        const SharedMatrix keys = tileOf(keyPart, tile_);
        startProducts(scores_, [&] {
            multiplyTransposed<T, false>(scores_, queries.at(0, 0), keys.at(0, 0));
#pragma unroll
            for (int e = 16; e < D; e += 16) multiplyTransposed<T, true>(scores_, queries.at(0, e), keys.at(0, e));
        });
    }

    __device__ void startSums() {
        const SharedMatrix values = tileOf(valuePart, tile_ - 1, firstSum());
        // One instruction may not name more registers than a thread starts with, which a fourth warpgroup makes 128.
        constexpr int width = Fp8 && D > 128 ? 128 : sumWidth;
        startProducts(sums_, [&] {
#pragma unroll
            for (int key = 0; key < tileKeys; key += 16) {
#pragma unroll
                for (int e = 0; e < sumWidth; e += width) {
                    multiplyAdd<T>(reinterpret_cast<float (&)[width / 2]>(sums_[e / 2]), weights_[key / 16],
                                   values.at(key, e));
                }
            }
        });
    }

    /// Hides the keys that lie beyond one edge of each row's window.
    template <Edge Side>
    __device__ void mask(int firstKey) {
        const int* const positions = subtileOf(job_).positions + firstRowOfWarp() + fragmentRow();
        const auto edgeOf = [&](int position) {
            return (Side == Edge::First ? p_.windowStart(position) : position) - firstKey - 2 * fragmentPair();
        };
        const int edges[2]{edgeOf(positions[0]), edgeOf(positions[8])};
#pragma unroll
        for (int i = 0; i < tileKeys / 2; ++i) {
            const int column = i / 4 * 8 + i % 2;
            if (Side == Edge::First ? column < edges[i / 2 % 2] : column > edges[i / 2 % 2]) scores_[i] = -INFINITY;
        }
    }

    __device__ void clearSums() {
#pragma unroll
        for (int i = 0; i < sumWidth / 2; ++i) sums_[i] = 0;
    }

    /// Scaled, and finite even for a row that is masked whole.
    __device__ float largestScore(int row) const {
        float2 top{-FLT_MAX, -FLT_MAX};
#pragma unroll
        for (int i = 2 * row; i < tileKeys / 2; i += 4) top = {max(top.x, scores_[i]), max(top.y, scores_[i + 1])};
        return max(reduceLanes<1, 4>(max(top.x, top.y), Max{}) * baseTwoScale(p_), -FLT_MAX);
    }

    /// Makes the tile's weights, and gives this thread's total of them in each row.
    __device__ Floats<2> exponentiate() {
        Floats<2> added{-0.0F, -0.0F};  // Unlike plus zero, this costs no addition.
#pragma unroll
        for (int first = 0; first < tileKeys / 2; first += 8) {
            float weights[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int row = i / 2 % 2;
                weights[i] = powerOfTwo(fmaf(scores_[first + i], baseTwoScale(p_), -shift_[row]));
                added[row] += weights[i];
            }
            weights_[first / 8] = packColumns(weights);
        }
        return added;
    }

    __device__ void weighFirstTile() {
        shift_ = {largestScore(0), largestScore(1)};
        total_ = exponentiate();
    }

    /// The shift need not be the largest score, only near enough that no weight overflows. So bf16 tries the old one
    /// first, which nearly always saves finding the largest and rescaling the sums. That leaves the largest weight
    /// rounded instead of exactly one, so fp16, which is chosen for its precision, takes the longer way.
    __device__ void weighLaterTile() {
        constexpr bool triesOldShift = std::is_same_v<T, __nv_bfloat16>;
        constexpr float largestWeight = 0x1p15F;
        Floats<2> added{};
        if constexpr (triesOldShift) added = exponentiate();
        if (!triesOldShift || __any_sync(wholeWarp, max(added[0], added[1]) > largestWeight)) {
            raiseShift();
            added = exponentiate();
        }
        total_ = {total_[0] + added[0], total_[1] + added[1]};
    }

    __device__ void raiseShift() {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const float shift = max(shift_[row], largestScore(row));
            const float decay = powerOfTwo(shift_[row] - shift);
            shift_[row] = shift;
            total_[row] *= decay;
#pragma unroll
            for (int i = 0; i < sumWidth / 4; ++i) sums_[i / 2 * 4 + 2 * row + i % 2] *= decay;
        }
    }

    /// Rounds 16 columns of a product.
    __device__ static uint4 packColumns(const float* c, float upperScale = 1, float lowerScale = 1) {
        return {packPair<T>(c[0] * upperScale, c[1] * upperScale), packPair<T>(c[2] * lowerScale, c[3] * lowerScale),
                packPair<T>(c[4] * upperScale, c[5] * upperScale), packPair<T>(c[6] * lowerScale, c[7] * lowerScale)};
    }

    /// Two of the four lanes that share a pair of rows write one each.
    __device__ void storeLogSumExp(const Subtile& subtile, float upperScale, float lowerScale) const {
        const bool isLower = fragmentPair() % 2 == 1;
        const int row = firstRowOfWarp() + fragmentRow() + (isLower ? 8 : 0);
        if (fragmentPair() >= 2 || subtile.positions[row] < 0) return;
        logSumExp_[subtile.head * p_.rows + subtile.firstRow + row] =
            (isLower ? shift_[1] : shift_[0]) - __log2f(isLower ? lowerScale : upperScale);
    }

    /// The epilogue: writes the job's live rows, and clears the sums for the next.
    __device__ void finishJob(unsigned job) {
        const Subtile& subtile = subtileOf(job);
        if (p_.sinks != nullptr && fragmentPair() == 0) {
#pragma unroll
            for (int row = 0; row < 2; ++row) total_[row] += sinkWeight<T>(p_.sinks, subtile.head, shift_[row]);
        }
        const float upperScale = __fdividef(1, reduceLanes<1, 4>(total_[0], Sum{}));
        const float lowerScale = __fdividef(1, reduceLanes<1, 4>(total_[1], Sum{}));
        if (!Fp8 && logSumExp_ != nullptr && firstSum() == 0) storeLogSumExp(subtile, upperScale, lowerScale);
        const int lane = laneIndex();
        const int firstRow = firstRowOfWarp() + lane / 8;
        T* const y = static_cast<T*>(p_.y) + (std::int64_t{subtile.firstRow + firstRow} * p_.heads + subtile.head) * D +
                     firstSum();
        auto& leaving = shared_.leaving[warpIndex() - warpgroupWarps];
#pragma unroll
        for (int first = 0; first < sumWidth; first += panelWidth) {
#pragma unroll
            for (int e = 0; e < panelWidth && first + e < D; e += 16) {
                storeMatrices(&leaving[lane % 16][e + lane / 16 * 8],
                              packColumns(sums_ + (first + e) / 2, upperScale, lowerScale));
            }
            __syncwarp();
#pragma unroll
            for (int row = 0; row < warpRows; row += 4) {
                const uint4 bits = reinterpret_cast<const uint4*>(leaving[row + lane / 8])[lane % 8];
                if (subtile.positions[firstRow + row] >= 0 && (D - first >= panelWidth || lane % 8 * 8 < D - first)) {
                    reinterpret_cast<uint4*>(y + row * p_.heads * D + first)[lane % 8] = bits;
                }
            }
            __syncwarp();
        }
        shared_.jobRing.release(job);
        clearSums();
    }

    const AttentionProblem& p_;
    float* const logSumExp_;  ///< As BidirectionalProblem has it.
    Shared<T, D, Fp8>& shared_;
    const int index_;
    unsigned job_ = 0;   ///< Counts the jobs that have passed through their ring.
    unsigned tile_ = 0;  ///< The same for the tiles of keys.
    KeySpan keys_;       ///< Those of the job that are still to be scored.
    KeySpan seenByWholeWarp_;
    Floats<2> shift_;  ///< A weight is two to the power of its scaled score less this.
    Floats<2> total_;
    float scores_[tileKeys / 2];
    uint4 weights_[tileKeys / 16];
    float sums_[sumWidth / 2];
};

template <class T, int D, bool Fp8>
__global__ __launch_bounds__(Tiling<D, Fp8>::threads,
                             1) void hopperPrefillKernel(const __grid_constant__ AttentionProblem p,
                                                         const __grid_constant__ TensorMaps maps, float* logSumExp) {
    extern __shared__ __align__(1024) uint4 memory[];
    auto& shared = reinterpret_cast<Shared<T, D, Fp8>&>(*memory);
    if (threadIdx.x == 0) shared.initialise();
    __syncthreads();

    constexpr int poster = warpgroupWarps - 1;
    const int warp = uniform(warpIndex());
    if (warp != poster) pdlWaitAndTrigger();  // That one first finds a job.
    if (warp < warpgroupWarps) {
        yieldRegisters<Tiling<D, Fp8>::feedRegisters>();
        if (warp == keyPart || warp == valuePart) {
            if (laneIndex() == 0) loadTiles(p, maps, shared, warp);
        } else if (warp == poster) {
            postJobs(p, maps, shared);
        } else if (!Fp8 && !hasCache(p)) {
            zeroPaddingRows<T, D>(p, blockIdx.x * warpLanes + laneIndex(), gridDim.x * warpLanes);
        }
    } else if (Fp8 && warp / warpgroupWarps > Tiling<D, Fp8>::consumers) {
        yieldRegisters<Tiling<D, Fp8>::widenerRegisters>();
        if constexpr (Fp8) widenTiles(shared);
    } else {
        claimRegisters<Tiling<D, Fp8>::consumerRegisters>();
        Consumer<T, D, Fp8>{p, logSumExp, shared, warp / warpgroupWarps - 1}.run();
    }
}

template <class T, int D, bool Fp8>
void launchTiled(const CudaQueue& queue, const AttentionProblem& p, float* logSumExp) {
    const TensorMaps maps{
        mapPanels(readyQueries<T>(p, 0, 0), D, {p.heads, D, 1}, {p.rows, queryStride(p), subtileRows}),
        !Fp8 && hasCache(p) ? mapPanels(p.cache, D, {pageTokens, D, pageTokens}, {INT32_MAX, D, 1}) : CUtensorMap{},
        hasCache(p) ? RowMap{} : mapRows(p.qkv, p.rows, queryStride(p))};
    const std::int64_t subtiles = mostQueryBlocks(p, subtileRows) * p.heads;  // There are no more jobs than these.
    const std::int64_t blocks = std::min<std::int64_t>(subtiles, queue.multiprocessors);
    launchKernel(queue, hopperPrefillKernel<T, D, Fp8>, {blocks, Tiling<D, Fp8>::threads, sizeof(Shared<T, D, Fp8>)}, p,
                 maps, logSumExp);
}

void launchForHead(const CudaQueue& queue, const AttentionProblem& p, float* logSumExp) {
    if (hasWideHeads(p))
        return withNarrowElement(p.type, [&]<class T>() { launchTiled<T, wideHeadSize, false>(queue, p, logSumExp); });
    withTensorCoreHead(p, [&]<class T, int D>() {
        if constexpr (D % panelWidth == 0) {
            if (p.cachesFp8()) return launchTiled<T, D, true>(queue, p, logSumExp);
        }
        if constexpr (D >= panelWidth) launchTiled<T, D, false>(queue, p, logSumExp);
    });
}

}  // namespace
}  // namespace hopper

bool suitsHopperPrefill(const CudaQueue& queue, const AttentionProblem& p) {
    const bool hasKernel = p.cachesFp8() ? usesTensorCores(p) && p.headSize % panelWidth == 0
                                         : (usesTensorCores(p) && p.headSize >= panelWidth) || hasWideHeads(p);
    return hasKernel && allowsWidePacks(p.type, p.headSize, p.y) && hasWarpgroups(queue);
}

void launchHopperPrefill(const CudaQueue& queue, const AttentionProblem& p, float* logSumExp) {
    hopper::launchForHead(queue, p, logSumExp);
}

}  // namespace keel::kernels
