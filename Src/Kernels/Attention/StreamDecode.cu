// Attention for short spans, whose time is that of reading their cache: decoding rows, and checks of speculated tokens.
//
// Persistent blocks take equal shares of all the pages to be read (StreamSchedule.cuh), however uneven the sequences
// are. Each warp streams 16 keys of every page through a ring of its own by cp.async, which runs on from one unit into
// the next. Keys are the rows of the products and queries their columns, so few queries cost little. The warps merge
// through shared memory. The parts of a unit that spans blocks merge through scratch, by whichever block ends last.

#include <cfloat>

#include "Kernels/Attention/DecodeMerge.cuh"
#include "Kernels/Attention/StreamTile.cuh"

namespace keel::kernels {
namespace stream {
namespace {

/// A warp's online softmax for a unit, which it takes eight queries at a time. A lane has a share of two of the eight.
template <class T, int D, bool Fp8>
class WarpSoftmax {
public:
    static constexpr int columns = mostStreamQueries(D) / columnQueries;
    using KeyTile = Tile<T, D, Fp8>;
    using Element = typename KeyTile::Element;

    __device__ WarpSoftmax() {
#pragma unroll
        for (auto& pair : largest_) pair[0] = pair[1] = -FLT_MAX;
    }

    __device__ void attend(const AttentionProblem& p, const Step& step, const KeyTile& tile,
                           const StagedQueries<D>& queries) {
        if (KeyTile::tokensOf(step) <= 0) return;
        const auto takesPart = [&](int column) {
            return column * columnQueries < step.queriesEnd && (column + 1) * columnQueries > step.queriesBegin;
        };
        typename KeyTile::Fragments fragments;
        Weights weights[columns];
        // A test for the cap in each column would slow down a unit of many queries.
        const auto weighColumns = [&]<bool IsCapped>() {
            const KeyScales scales[]{{p, tile, 0, IsCapped}, {p, tile, 1, IsCapped}};
#pragma unroll
            for (int column = 0; column < columns; ++column) {
                if (takesPart(column)) weights[column] = weigh<IsCapped>(p, step, fragments, scales, queries, column);
            }
        };
        tile.loadKeys(fragments);
        if (p.tanhScale == 0) [[likely]] {
            weighColumns.template operator()<false>();
        } else {
            weighColumns.template operator()<true>();
        }
        tile.loadValues(fragments);
#pragma unroll
        for (int column = 0; column < columns; ++column) {
            if (takesPart(column)) sumValues(fragments, weights[column], column);
        }
    }

    __device__ void publish(int column, float (&partials)[columnQueries][partialWidth(D)]) const {
#pragma unroll
        for (int q = 0; q < 2; ++q) {
            float* const partial = partials[2 * fragmentPair() + q];
#pragma unroll
            for (int i = 0; i < D / 8; ++i) {
                partial[i / 2 * 16 + KeyTile::elementOf(i % 2)] = sums_[column][i / 2][i % 2 * 2 + q];
            }
            const float total = reduceLanes<4>(total_[column][q], Sum{});
            if (fragmentRow() == 0) *reinterpret_cast<float2*>(partial + D) = {largest_[column][q], total};
        }
    }

private:
    /// The scale of an FP8 value joins the exponent of its weight, where it cannot make an fp16 weight underflow.
    struct KeyScales {
        float ofScore;
        float ofTanh;                 ///< Under a soft cap, the key's scale goes inside.
        float valueExponent = -0.0F;  // Unlike plus zero, this costs no addition.
        float inverseOfValue = 1;

        __device__ KeyScales(const AttentionProblem& p, const KeyTile& tile, int half, bool isCapped)
            : ofScore(baseTwoScale(p)), ofTanh(p.tanhScale) {
            if constexpr (Fp8) {
                const Fp8HeadScale value = tile.scaleOf(valuePart, half);
                (isCapped ? ofTanh : ofScore) *= tile.scaleOf(keyPart, half).value();
                valueExponent = value.biasedExponent < value.infinite ? value.biasedExponent - value.bias : INFINITY;
                inverseOfValue = value.inverse();
            }
        }
    };

    struct Weights {
        std::uint32_t ofKeys[2];
        float decays[2];  ///< Negative for a query that has no part in the step.
    };

    template <bool IsCapped>
    __device__ Weights weigh(const AttentionProblem& p, const Step& step, const typename KeyTile::Fragments& keys,
                             const KeyScales (&scales)[2], const StagedQueries<D>& queries, int column) {
        const auto* const row = &queries.heads[column * columnQueries + laneIndex() % 8][laneIndex() / 8 * 8];
        const int2 pair = reinterpret_cast<const int2*>(queries.positions + column * columnQueries)[fragmentPair()];
        const int positions[]{pair.x, pair.y};
        float scores[2][4]{};  // Two chains of products take half as long as one.
#pragma unroll
        for (int i = 0; i < D / 16; i += 2) {
            const uint4 query = loadMatrices(row + 16 * i);
            multiplyAdd<Element>(scores[0], keys[i], query.x, query.y);
            multiplyAdd<Element>(scores[1], keys[i + 1], query.z, query.w);
        }
        Weights result;
        float weights[2][2];
#pragma unroll
        for (int q = 0; q < 2; ++q) {
            const int query = column * columnQueries + 2 * fragmentPair() + q;
            const int position = query >= step.queriesBegin && query < step.queriesEnd ? positions[q] : -1;
            float scaled[2];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const unsigned age = position - (KeyTile::firstKeyOf(step) + 8 * half + fragmentRow());
                const float product = scores[0][2 * half + q] + scores[1][2 * half + q];
                const float score = IsCapped ? fastTanh(product * scales[half].ofTanh) : product;
                scaled[half] =
                    age < p.window ? fmaf(score, scales[half].ofScore, scales[half].valueExponent) : -INFINITY;
            }
            const float top = reduceLanes<4>(max(largest_[column][q], max(scaled[0], scaled[1])), Max{});
            const float decay = powerOfTwo(largest_[column][q] - top);
            largest_[column][q] = top;
            weights[0][q] = powerOfTwo(scaled[0] - top);
            weights[1][q] = powerOfTwo(scaled[1] - top);
            total_[column][q] = total_[column][q] * decay +
                                (weights[0][q] * scales[0].inverseOfValue + weights[1][q] * scales[1].inverseOfValue);
            result.decays[q] = position < 0 ? -1 : decay;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half)
            result.ofKeys[half] = transposed(packPair<Element>(weights[half][0], weights[half][1]));
        return result;
    }

    /// A query that has no part is left alone, since a zero weight would not hide another sequence's NaN.
    __device__ void sumValues(const typename KeyTile::Fragments& values, const Weights& weights, int column) {
#pragma unroll
        for (int i = 0; i < D / 16; ++i) {
            float added[4]{};
            multiplyAdd<Element>(added, values[i], weights.ofKeys[0], weights.ofKeys[1]);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                float& sum = sums_[column][i][j];
                if (!(weights.decays[j % 2] < 0)) sum = fmaf(sum, weights.decays[j % 2], added[j]);
            }
        }
    }

    float sums_[columns][D / 16][4]{};
    float largest_[columns][2];
    float total_[columns][2]{};
};

template <class T, int D, bool Fp8>
struct Shared {
    /// Once a unit's last tile is used, its room holds the warp's results.
    union Slot {
        Tile<T, D, Fp8> tile;
        float partials[columnQueries][partialWidth(D)];
    };
    /// With these, two blocks fit on one of Hopper's multiprocessors, and one on any card's.
    static constexpr int stages = std::min<int>((18 * 1024 + 128) / sizeof(Slot), 4);
    /// The steps are described this many at a time.
    static constexpr int batchSteps = 32;

    Slot slots[stages][warps];
    StagedQueries<D> queries;
    Step steps[2 * batchSteps];
    Schedule schedule;
    bool endsLast;
};

template <class T, int D, bool Fp8>
class Block {
public:
    /// Finds the block's steps, and starts to warm L2 with them.
    __device__ Block(const AttentionProblem& p, const Slice& slice, Shared<T, D, Fp8>& shared)
        : p_(p), slice_(slice), shared_(shared) {
        const int total = shared.schedule.plan(p, slice);
        stepsPerBlock_ = ceilDiv<unsigned>(total, gridDim.x);
        origin_ = blockIdx.x * stepsPerBlock_;
        const int left = total - origin_;
        if (left <= 0) return;

        // One more thread describes the next block's origin.
        if (const int step = threadIdx.x < batchSteps ? threadIdx.x : stepsPerBlock_;
            threadIdx.x <= batchSteps && step < left) {
            stepAt(threadIdx.x) = describe(step);
        }
        __syncthreads();
        // Merging the parts of a short unit would cost more than leaving the shares uneven.
        const auto edgeAt = [&](int step, const Unit& unit) {
            constexpr int fewProducts = 10;
            const bool isShort = (unit.endStep - unit.firstStep) * ceilDiv(unit.queries, columnQueries) <= fewProducts;
            return isShort && origin_ + step > unit.firstStep ? unit.endStep - origin_ : step;
        };
        begin_ = edgeAt(0, stepAt(0).unit);
        end_ = stepsPerBlock_ < left ? edgeAt(stepsPerBlock_, stepAt(batchSteps).unit) : left;

        constexpr int stepsThatFitL2 = (16 << 20) / sizeof shared.slots[0];
        const int warmed = total <= stepsThatFitL2 ? batchSteps - begin_ : stages;
        const int step = begin_ + warpIndex() + laneIndex() * warps;
        if (step < min(begin_ + warmed, end_)) KeyTile::prefetch(p, stepAt(step));
    }

    __device__ bool hasWork() const { return begin_ < end_; }

    __device__ void run() {
        Queries<T, D, Fp8> queries;
        queries.load(p_, stepAt(begin_).unit);
#pragma unroll 1
        for (int step = begin_; step < begin_ + stages; ++step) fetch(step);

        for (int step = begin_; step < end_; fetch(step++ + stages)) {
            queries.stage(p_, shared_.queries);
            const int lastStep = min(stepAt(step).unit.endStep - origin_, end_) - 1;
            WarpSoftmax<T, D, Fp8> softmax;
            for (;; fetch(step++ + stages)) {
                if ((step + stages) % batchSteps == 0) describeFrom(step + stages);
                const Step current = stepAt(step);
                awaitCopyGroups<stages - 1>(stages - 1);
                __syncwarp();
                softmax.attend(p_, current, slotsOf(step)[warpIndex()].tile, shared_.queries);
                __syncwarp();
                if (step == lastStep) break;
            }
            queries = {};
            if (step + 1 < end_) queries.load(p_, stepAt(step + 1).unit);
            finish(softmax, step);
        }
    }

private:
    static constexpr int stages = Shared<T, D, Fp8>::stages;
    static constexpr int batchSteps = Shared<T, D, Fp8>::batchSteps;
    using KeyTile = Tile<T, D, Fp8>;
    using Result = decode::Merged<D, 4>;

    __device__ Step& stepAt(unsigned step) const { return shared_.steps[step % (2 * batchSteps)]; }
    __device__ auto& slotsOf(unsigned step) const { return shared_.slots[step % stages]; }

    __device__ Step describe(int step) const {
        return shared_.schedule.stepAt(p_, slice_, origin_ + step, sizeof(typename KeyTile::Stored));
    }

    __device__ void describeFrom(int first) {
        if (first >= end_) return;
        __syncthreads();
        if (const int step = first + threadIdx.x; threadIdx.x < batchSteps && step < end_)
            stepAt(step) = describe(step);
        __syncthreads();
    }

    __device__ void fetch(int step) {
        if (step < end_) slotsOf(step)[warpIndex()].tile.fetch(p_, Step{stepAt(step)});
        closeCopyGroup();
    }

    /// Calls visit(query, element) for the thread's part of each of these queries that is live.
    template <class Visit>
    __device__ void forEachResult(int begin, int end, Visit visit) const {
#pragma unroll 1
        for (unsigned item = begin * Result::step + 2 * threadIdx.x; item < end * Result::step; item += 2 * threads) {
            if (shared_.queries.positions[item / Result::step] >= 0) visit(item / Result::step, item % Result::step);
        }
    }

    __device__ void store(Result result, const Unit& unit, int query, int element) const {
        if (p_.sinks != nullptr) result.template addSink<T>(p_.sinks, unit.headOf(p_, query));
        result.storeTo(static_cast<T*>(p_.y) + shared_.queries.places[query] + element);
    }

    /// Only a block's first unit and its last can be split, so each block has two places.
    __device__ float* partialOf(int block, int firstBlock, int query) const {
        return p_.partials + ((2 * block + (block == firstBlock ? 1 : 0)) * p_.streamQueries + query) * partialWidth(D);
    }

    __device__ void finish(const WarpSoftmax<T, D, Fp8>& softmax, int step) {
        const Unit unit = stepAt(step).unit;
        const bool isSplit = unit.firstStep < origin_ + begin_ || unit.endStep > origin_ + end_;
        const int firstBlock = isSplit ? unit.firstStep / stepsPerBlock_ : 0;
        auto& slots = slotsOf(step);
#pragma unroll
        for (int column = 0; column < softmax.columns; ++column) {
            if (column * columnQueries >= unit.queries) break;
            softmax.publish(column, slots[warpIndex()].partials);
            __syncthreads();
            forEachResult(column * columnQueries, (column + 1) * columnQueries, [&](int query, int e) {
                const auto ofWarp = [&](int warp) { return slots[warp].partials[query % columnQueries]; };
                const auto result =
                    decode::merge<Result, warps>(ofWarp, warps, e, [](const float2* at) { return *at; });
                isSplit ? result.storePartial(partialOf(blockIdx.x, firstBlock, query), e)
                        : store(result, unit, query, e);
            });
            __syncthreads();
        }
        if (!isSplit) return;

        const int blocks = (unit.endStep - 1) / stepsPerBlock_ + 1 - firstBlock;
        if (!decode::arrivesLast(p_.arrivals + firstBlock, blocks, shared_.endsLast)) return;
        forEachResult(0, unit.queries, [&](int query, int e) {
            const auto ofBlock = [&](int i) { return partialOf(firstBlock + i, firstBlock, query); };
            store(decode::merge<Result, 12>(ofBlock, blocks, e, [](const float2* at) { return __ldcg(at); }), unit,
                  query, e);
        });
        __syncthreads();
    }

    const AttentionProblem& p_;
    const Slice& slice_;
    Shared<T, D, Fp8>& shared_;
    unsigned stepsPerBlock_;
    int origin_;  ///< Where an equal share would start. The block counts its steps from here.
    int begin_ = 0;
    int end_ = 0;
};

/// After a prefill kernel, which starts this one only once the rows are stored, there is nothing to wait for, and
/// blocks start as multiprocessors come free. The first block always calls pdlWait, which orders the whole grid.
template <class T, int D, bool Fp8>
__global__ __launch_bounds__(threads, 2) void streamDecodeKernel(const __grid_constant__ AttentionProblem p,
                                                                 const __grid_constant__ Slice slice,
                                                                 bool followsPrefill) {
    extern __shared__ uint4 memory[];
    static_assert(sizeof(Shared<T, D, Fp8>) <= 98 << 10);
    if (followsPrefill) pdlTrigger();
    Block<T, D, Fp8> block{p, slice, reinterpret_cast<Shared<T, D, Fp8>&>(*memory)};
    if (block.hasWork()) {
        if (!followsPrefill) pdlWaitAndTrigger();
        block.run();
    }
    if (blockIdx.x == 0) pdlWait();
}

template <class T, int D, bool Fp8>
void launchSlices(const CudaQueue& queue, const AttentionProblem& p, bool followsPrefill) {
    const LaunchShape shape{p.streamBlocks, threads, sizeof(Shared<T, D, Fp8>), true};
    for (int first = 0; first < p.sequences; first += Slice::mostSequences) {
        const Slice slice{first, std::min(p.sequences - first, Slice::mostSequences)};
        launchKernel(queue, streamDecodeKernel<T, D, Fp8>, shape, p, slice, followsPrefill && first == 0);
    }
}

}  // namespace
}  // namespace stream

void launchStreamDecode(const CudaQueue& queue, const AttentionProblem& p, bool followsPrefill) {
    withTensorCoreHead(p, [&]<class T, int D>() {
        const auto launchSlices = p.cachesFp8() ? stream::launchSlices<T, D, true> : stream::launchSlices<T, D, false>;
        launchSlices(queue, p, followsPrefill);
    });
}

}  // namespace keel::kernels
