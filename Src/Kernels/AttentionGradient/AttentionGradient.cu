// The choice of a kernel, the pass ahead of all of them, and the plain one: for fp32, for a bias, and
// for the head sizes and addresses that the others refuse.

#include "Kernels/AttentionGradient/WarpRows.cuh"

namespace keel::kernels {
namespace gradient {
namespace {

using namespace bidirectional;

constexpr int threads = 128;
constexpr int warps = threads / warpLanes;
constexpr int teamLanes = 8;
constexpr int teams = threads / teamLanes;
constexpr int chunkWidth = 4 * teamLanes;

/// A team finds the delta of one head of one row. The grid also zeroes the padding rows and the tickets.
template <class T, int N>
__global__ __launch_bounds__(threads) void deltaKernel(const __grid_constant__ AttentionGradientProblem p) {
    const BidirectionalProblem& f = p.forward;
    const std::int64_t team = gridThread() / teamLanes;
    const bool isLive = team < std::int64_t{liveRows(f)} * f.heads;
    pdlWaitAndTrigger();
    float delta = 0;
    for (int e = threadIdx.x % teamLanes * N; isLive && e < f.headSize; e += teamLanes * N) {
        const Floats<N> y = loadPack<T, N>(f.y, team * f.headSize + e);
        const Floats<N> dy = loadPack<T, N>(p.dy, team * f.headSize + e);
#pragma unroll
        for (int i = 0; i < N; ++i) delta += y[i] * dy[i];
    }
    delta = reduceLanes<1, teamLanes>(delta, Sum{});
    if (isLive && threadIdx.x % teamLanes == 0) p.deltas[f.statisticIndex(team / f.heads, team % f.heads)] = delta;
    if (gridThread() < 2) p.tickets[gridThread()] = 0;
    zeroPadding<T, N>(f, p.dqkv, f.qkvWidth());
}

/// The type is a run-time value, since this kernel spends its time elsewhere.
__device__ float loadAs(DType type, const void* data, std::int64_t index) {
    if (type == DType::F32) return loadElement<float>(data, index);
    return type == DType::F16 ? loadElement<__half>(data, index) : loadElement<__nv_bfloat16>(data, index);
}

__device__ void storeAs(DType type, void* data, std::int64_t index, float value) {
    if (type == DType::F32) return storeElement<float>(data, index, value);
    type == DType::F16 ? storeElement<__half>(data, index, value) : storeElement<__nv_bfloat16>(data, index, value);
}

/// A block to each head.
__global__ __launch_bounds__(4 * threads) void sinkKernel(const __grid_constant__ AttentionGradientProblem p) {
    const BidirectionalProblem& f = p.forward;
    pdlWaitAndTrigger();
    const float sink = loadAs(f.type, f.sinks, blockIdx.x) * log2OfE;
    const unsigned live = liveRows(f);
    float sum = 0;
    for (unsigned row = threadIdx.x; row < live; row += blockDim.x) {
        const std::int64_t statistic = f.statisticIndex(row, blockIdx.x);
        sum -= powerOfTwo(sink - f.logSumExp[statistic]) * p.deltas[statistic];
    }
    sum = reduceBlock(sum, Sum{});
    if (threadIdx.x == 0) p.dSinks[blockIdx.x] = sum;
}

/// Floats from one row to the next in shared memory. The extra four avoid bank conflicts between rows.
KEEL_HOST_DEVICE constexpr int strideFor(int width) {
    return roundUp(width, chunkWidth) + 4;
}

/// A block's tile of its own side's rows. A team shares some of them. Each of its lanes meets a few of a step's other
/// rows, and sums four columns of each chunk.
template <Side Own, int WidestHead>
class PlainTile {
public:
    static constexpr int teamRows = WidestHead <= 128 ? 2 : 1;
    static constexpr int laneRows = WidestHead <= 128 ? 4 : 1;
    static constexpr int rows = teams * teamRows;
    static constexpr int stepRows = teamLanes * laneRows;

    static std::size_t sharedBytes(int headSize) {
        return 2 * ((rows + stepRows) * strideFor(headSize) + rows * productStride) * sizeof(float);
    }

    __device__ PlainTile(const AttentionGradientProblem& p, const Share& share, int head, float* memory)
        : p_(p), share_(share), head_(head), own_(memory) {}

    __device__ void run() {
        load(own_, rows, Own, head_, share_.firstQuery(), share_.queries());
        const KeyRange met = share_.keysInReach();
        for (int i = 0; i < p_.headsMet(Own); ++i) {
            const int otherHead = p_.firstHeadMet(Own, head_) + i;
            for (int done = 0; done < met.count; done += stepRows) {
                const KeyRange step{met.first + done, min(stepRows, met.count - done)};
                load(other_, stepRows, otherThan(Own), otherHead, step.first, step.count);
                __syncthreads();
                weigh(Own == Side::Queries ? head_ : otherHead, step);
                __syncthreads();
                accumulate(ofScores, productsOf(ofWeights, 0));
                if constexpr (Own == Side::Keys) accumulate(ofWeights, productsOf(ofScores, 0));
                if (Own == Side::Queries && p_.dBias != nullptr) addToBias(step.first - share_.firstQuery());
                __syncthreads();
            }
        }
        store(ofScores, p_.scoreFactor(Own, head_), p_.productScale());
        if constexpr (Own == Side::Keys) store(ofWeights, p_.weightFactor(Own, head_), 1);
    }

private:
    static constexpr int chunks = WidestHead / chunkWidth;
    static constexpr int productStride = stepRows + 4;

    __device__ static int rowOf(int i) { return threadIdx.x / teamLanes * teamRows + i; }
    __device__ static int member() { return threadIdx.x % teamLanes; }
    __device__ static Floats<4> fourAt(const float* from) { return loadPack<float, 4>(from, 0); }

    /// Weights, and the gradients of the scores.
    __device__ float* productsOf(Factor factor, int row) const {
        return other_ + 2 * stepRows * stride_ + (factor * rows + row) * productStride;
    }

    /// Both factors of a side. Zeros follow the live rows and the head's last column.
    __device__ void load(float* to, int count, Side side, int head, std::int64_t firstRow, int live) const {
#pragma unroll
        for (const Factor factor : {ofScores, ofWeights}) {
            const HeadColumns from = columnsOf(p_, factor, side, head);
            for (int column = laneIndex(); column < roundUp(f_.headSize, chunkWidth); column += warpLanes) {
#pragma unroll 4
                for (int row = warpIndex(); row < count; row += warps) {
                    const bool exists = row < live && column < f_.headSize;
                    to[(factor * count + row) * stride_ + column] =
                        exists ? loadAs(f_.type, from.matrix, from.indexOf(firstRow + row) + column) : 0;
                }
            }
        }
    }

    __device__ void multiply(Factor factor, float (&products)[teamRows][laneRows]) const {
        for (int e = 0; e < f_.headSize; e += 4) {
            Floats<4> other[laneRows];
#pragma unroll
            for (int k = 0; k < laneRows; ++k)
                other[k] = fourAt(other_ + (factor * stepRows + k * teamLanes + member()) * stride_ + e);
#pragma unroll
            for (int i = 0; i < teamRows; ++i) {
                const Floats<4> own = fourAt(own_ + (factor * rows + rowOf(i)) * stride_ + e);
#pragma unroll
                for (int n = 0; n < 4 * laneRows; ++n)
                    products[i][n % laneRows] += own[n / laneRows] * other[n % laneRows][n / laneRows];
            }
        }
    }

    __device__ void weigh(int queryHead, KeyRange step) const {
        float scores[teamRows][laneRows]{};
        float dWeights[teamRows][laneRows]{};
        multiply(ofScores, scores);
        multiply(ofWeights, dWeights);
#pragma unroll
        for (int n = 0; n < teamRows * laneRows; ++n) {
            const int row = rowOf(n / laneRows);
            const int column = n % laneRows * teamLanes + member();
            const int query = Own == Side::Queries ? share_.firstQuery() + row : step.first + column;
            const int key = Own == Side::Queries ? step.first + column : share_.firstQuery() + row;
            float weight = 0;
            float dScore = 0;
            if (row < share_.queries() && column < step.count && f_.reaches(key - query)) {
                const std::int64_t biasIndex = f_.biasRow(key - query) * std::int64_t{f_.heads} + queryHead;
                const float bias = f_.distanceBias != nullptr ? loadAs(f_.type, f_.distanceBias, biasIndex) : 0;
                const std::int64_t statistic = f_.statisticIndex(query, queryHead);
                const float product = scores[n / laneRows][n % laneRows];
                const float squashed = f_.tanhScale != 0 ? tanhf(product * f_.tanhScale) : 0;
                const float score = (f_.tanhScale != 0 ? squashed : product) * f_.scale + bias;
                weight = powerOfTwo(score * log2OfE - f_.logSumExp[statistic]);
                dScore =
                    weight * (dWeights[n / laneRows][n % laneRows] - p_.deltas[statistic]) * (1 - squashed * squashed);
            }
            productsOf(ofScores, row)[column] = weight;
            productsOf(ofWeights, row)[column] = dScore;
        }
    }

    __device__ void accumulate(Factor factor, const float* products) {
        for (int first = 0; first < stepRows; first += 4) {
            Floats<4> left[teamRows];
#pragma unroll
            for (int i = 0; i < teamRows; ++i) left[i] = fourAt(products + rowOf(i) * productStride + first);
#pragma unroll
            for (int chunk = 0; chunk < chunks; ++chunk) {
                if (chunk * chunkWidth >= f_.headSize) break;
#pragma unroll
                for (int k = 0; k < 4; ++k) {
                    const Floats<4> right =
                        fourAt(other_ + (factor * stepRows + first + k) * stride_ + chunk * chunkWidth + 4 * member());
#pragma unroll
                    for (int n = 0; n < 4 * teamRows; ++n)
                        sums_[factor][n / 4][4 * chunk + n % 4] += left[n / 4][k] * right[n % 4];
                }
            }
        }
    }

    /// A thread sums one diagonal of the step. Those at the bias's reach or beyond share its first row or its last.
    __device__ void addToBias(int distanceOfStep) const {
        const int diagonal = static_cast<int>(threadIdx.x) - (rows - 1);
        float sum = 0;
        for (int row = max(0, -diagonal); row < min(rows, stepRows - diagonal); ++row)
            sum += productsOf(ofWeights, row)[row + diagonal];
        const int biasRow = f_.biasRow(distanceOfStep + diagonal);
        const int lastRow = 2 * f_.biasReach;
        const auto total = [&](int row) -> float& {
            return p_.dBias[p_.dBiasIndex(blockIdx.x / f_.heads, row, head_)];
        };
        const float ofFirst = reduceBlock(biasRow == 0 ? sum : 0, Sum{});
        const float ofLast = reduceBlock(biasRow == lastRow && lastRow > 0 ? sum : 0, Sum{});
        if (biasRow > 0 && biasRow < lastRow) total(biasRow) += sum;
        if (threadIdx.x != 0) return;
        total(0) += ofFirst;
        total(lastRow) += ofLast;
    }

    __device__ void store(Factor factor, HeadColumns to, float scale) const {
#pragma unroll
        for (int i = 0; i < teamRows; ++i) {
            if (rowOf(i) >= share_.queries()) continue;
            const std::int64_t start = to.indexOf(share_.firstQuery() + rowOf(i));
#pragma unroll
            for (int n = 0; n < 4 * chunks; ++n) {
                const int column = n / 4 * chunkWidth + 4 * member() + n % 4;
                if (column < f_.headSize) storeAs(f_.type, p_.dqkv, start + column, sums_[factor][i][n] * scale);
            }
        }
    }

    const AttentionGradientProblem& p_;
    const BidirectionalProblem& f_ = p_.forward;
    const Share& share_;
    const int head_;
    const int stride_ = strideFor(f_.headSize);
    float* const own_;
    float* const other_ = own_ + 2 * rows * stride_;  ///< The products follow.
    float sums_[Own == Side::Keys ? 2 : 1][teamRows][4 * chunks]{};
};

template <Side Own, int WidestHead>
__global__ __launch_bounds__(threads) void plainKernel(const __grid_constant__ AttentionGradientProblem p,
                                                       const __grid_constant__ BidirectionalProblem walk) {
    extern __shared__ float4 memory[];
    using Tile = PlainTile<Own, WidestHead>;
    const int head = headOfBlock(walk);
    Share share{walk, Tile::rows};
    pdlWaitAndTrigger();
    if (Own == Side::Queries && p.dBias != nullptr) {
        for (int row = threadIdx.x; row <= 2 * walk.biasReach; row += threads)
            p.dBias[p.dBiasIndex(blockIdx.x / walk.heads, row, head)] = 0;
    }
    for (; !share.isDone(); share.advance()) Tile{p, share, head, &memory->x}.run();
}

template <Side Own, int WidestHead>
void launchTiles(const CudaQueue& queue, const AttentionGradientProblem& p) {
    using Tile = PlainTile<Own, WidestHead>;
    const BidirectionalProblem walk = p.walkOf(Own);
    const bool sumsBias = Own == Side::Queries && p.dBias != nullptr;
    const std::int64_t shares = sumsBias ? p.biasShares : std::max<std::int64_t>(ceilDiv(walk.rows, Tile::rows), 1);
    launchKernel(queue, plainKernel<Own, WidestHead>, {shares * walk.heads, threads, Tile::sharedBytes(walk.headSize)},
                 p, walk);
}

template <Side Own>
void launchPlain(const CudaQueue& queue, const AttentionGradientProblem& p) {
    p.forward.headSize <= 128 ? launchTiles<Own, 128>(queue, p) : launchTiles<Own, maxHeadSize>(queue, p);
}

}  // namespace
}  // namespace gradient

void launch(const CudaQueue& queue, const AttentionGradientProblem& p) {
    using namespace gradient;
    const BidirectionalProblem& f = p.forward;
    const bool wide = allowsWidePacks(f.type, f.headSize, f.qkv, f.y, p.dy, p.dqkv);
    withPack(f.type, wide, [&]<class T, int N>() {
        launchKernel(queue, deltaKernel<T, N>, {ceilDiv(f.rows * f.heads, teams), threads}, p);
    });
    if (p.dSinks != nullptr) launchKernel(queue, sinkKernel, {f.heads, 4 * threads}, p);
    const bool suitsTensorCores = f.type != DType::F32 && wide && f.distanceBias == nullptr && f.rows > 0;
    if (suitsTensorCores && (launchOnWarpgroups(queue, p) || launchOnWarps(queue, p) || launchOnWideHeads(queue, p)))
        return;
    launchPlain<Side::Queries>(queue, p);
    launchPlain<Side::Keys>(queue, p);
}

}  // namespace keel::kernels
