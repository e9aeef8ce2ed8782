// The choice of a kernel, and the plain one: for fp32, and for the head sizes and addresses that the others refuse.

#include "Kernels/Attention/AttentionCuda.cuh"
#include "Kernels/Bidirectional/Share.cuh"

namespace keel::kernels {
namespace bidirectional {
namespace {

constexpr int threads = 128;
constexpr int warps = threads / warpLanes;
/// A team of eight lanes shares its queries. Each lane scores four keys of a step, and sums four columns of a chunk.
constexpr int teamLanes = 8;
constexpr int teams = threads / teamLanes;
constexpr int stepKeys = 4 * teamLanes;
constexpr int chunkWidth = 4 * teamLanes;

/// Floats from one row to the next in shared memory. The extra four avoid bank conflicts between rows.
KEEL_HOST_DEVICE constexpr int strideFor(int width) {
    return roundUp(width, chunkWidth) + 4;
}

/// A block's tile of queries, of which each team has `Rows`. It has registers for heads up to maxHeadSize / Rows.
template <class T, int Rows, bool ByDistance>
class PlainTile {
public:
    static constexpr int rows = teams * Rows;
    static constexpr int chunks = maxHeadSize / chunkWidth / Rows;

    static std::size_t sharedBytes(int headSize) {
        return ((rows + stepKeys) * strideFor(headSize) + rows * strideFor(stepKeys)) * sizeof(float);
    }

    __device__ PlainTile(const Problem& p, const Share& share, float* memory)
        : p_(p), share_(share), queries_(memory) {}

    __device__ void attend() {
        load<rows>(queries_, Problem::Query, share_.firstQuery(), share_.queries());
        const bool works = warpIndex() * (rows / warps) < share_.queries();
        const KeyRange seen = ByDistance ? share_.keysInReach() : KeyRange{share_.firstKey(), share_.keys()};
        for (int done = 0, keys = 0; done < seen.count; done += keys) {
            keys = min(stepKeys, seen.count - done);
            load<stepKeys>(operand_, Problem::Key, seen.first + done, keys);
            __syncthreads();
            if (works) weigh(keys, seen.first + done - share_.firstQuery());
            __syncthreads();
            load<stepKeys>(operand_, Problem::Value, seen.first + done, keys);
            __syncthreads();
            if (works) sumValues(keys);
            __syncthreads();
        }
        if (ByDistance && p_.sinks != nullptr) {
#pragma unroll
            for (auto& softmax : softmax_) softmax.template addSink<T>(p_.sinks, headOfBlock(p_));
        }
        store();
    }

private:
    __device__ static int rowOf(int i) { return threadIdx.x / teamLanes * Rows + i; }
    __device__ static int member() { return threadIdx.x % teamLanes; }
    __device__ static Floats<4> fourAt(const float* from) { return loadPack<float, 4>(from, 0); }

    /// Zeros follow the live rows and the head's last column.
    template <int Count>
    __device__ void load(float* to, Problem::Part part, std::int64_t firstRow, int live) const {
        const std::int64_t start = firstRow * p_.qkvWidth() + columns_[part];
        for (int column = laneIndex(); column < roundUp(p_.headSize, chunkWidth); column += warpLanes) {
            float elements[Count / warps];
#pragma unroll
            for (int i = 0; i < Count / warps; ++i) {
                const std::int64_t row = i * warps + warpIndex();
                const bool exists = row < live && column < p_.headSize;
                elements[i] = exists ? loadElement<T>(p_.qkv, start + row * p_.qkvWidth() + column) : 0;
            }
#pragma unroll
            for (int i = 0; i < Count / warps; ++i) to[(i * warps + warpIndex()) * stride_ + column] = elements[i];
        }
    }

    /// What a key's distance adds to its unscaled score.
    __device__ float termOf(int distance) const {
        if (!p_.reaches(distance)) return -INFINITY;
        if (p_.distanceBias == nullptr) return 0;
        return loadElement<T>(p_.distanceBias, p_.biasRow(distance) * std::int64_t{p_.heads} + headOfBlock(p_)) /
               p_.scale;
    }

    /// `distance` is that of the step's first key from the tile's first query.
    __device__ void weigh(int keys, int distance) {
        float scores[Rows][4]{};
        for (int e = 0; e < p_.headSize; e += 4) {
            Floats<4> key[4];
#pragma unroll
            for (int k = 0; k < 4; ++k) key[k] = fourAt(operand_ + (k * teamLanes + member()) * stride_ + e);
#pragma unroll
            for (int i = 0; i < Rows; ++i) {
                const Floats<4> query = fourAt(queries_ + rowOf(i) * stride_ + e);
#pragma unroll
                for (int n = 0; n < 16; ++n) scores[i][n % 4] += query[n / 4] * key[n % 4][n / 4];
            }
        }
        const float scale = p_.scale * log2OfE;
#pragma unroll
        for (int i = 0; i < Rows; ++i) {
            float largest = -INFINITY;
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                if (ByDistance && p_.tanhScale != 0) scores[i][k] = tanhf(scores[i][k] * p_.tanhScale);
                if (ByDistance) scores[i][k] += termOf(distance + k * teamLanes + member() - rowOf(i));
                if (k * teamLanes + member() >= keys) scores[i][k] = -INFINITY;
                largest = max(largest, scores[i][k]);
            }
            const float decay = softmax_[i].raise(largest * scale);
#pragma unroll
            for (int k = 0; k < 4; ++k) weightsOf(i)[k * teamLanes + member()] = softmax_[i].weigh(scores[i][k], scale);
#pragma unroll
            for (float& sum : sums_[i]) sum *= decay;
        }
    }

    __device__ void sumValues(int keys) {
        for (int first = 0; first < keys; first += 4) {
            Floats<4> weights[Rows];
#pragma unroll
            for (int i = 0; i < Rows; ++i) weights[i] = fourAt(weightsOf(i) + first);
#pragma unroll
            for (int chunk = 0; chunk < chunks; ++chunk) {
                if (chunk * chunkWidth >= p_.headSize) break;
#pragma unroll
                for (int k = 0; k < 4; ++k) {
                    const Floats<4> value =
                        fourAt(operand_ + (first + k) * stride_ + chunk * chunkWidth + 4 * member());
#pragma unroll
                    for (int n = 0; n < 4 * Rows; ++n)
                        sums_[n / 4][4 * chunk + n % 4] += weights[n / 4][k] * value[n % 4];
                }
            }
        }
    }

    __device__ void store() const {
#pragma unroll
        for (int i = 0; i < Rows; ++i) {
            const float scale = softmax_[i].normalizer();
            if (rowOf(i) >= share_.queries()) continue;
            if (p_.logSumExp != nullptr && member() == 0) {
                p_.logSumExp[p_.statisticIndex(share_.firstQuery() + rowOf(i), headOfBlock(p_))] =
                    softmax_[i].shift - log2f(scale);
            }
            const std::int64_t start = p_.yIndex(share_.firstQuery() + rowOf(i), headOfBlock(p_));
#pragma unroll
            for (int n = 0; n < 4 * chunks; ++n) {
                const int column = n / 4 * chunkWidth + 4 * member() + n % 4;
                if (column < p_.headSize) storeElement<T>(p_.y, start + column, sums_[i][n] * scale);
            }
        }
    }

    __device__ float* weightsOf(int i) const { return operand_ + stepKeys * stride_ + rowOf(i) * strideFor(stepKeys); }

    const Problem& p_;
    const Share& share_;
    const int stride_ = strideFor(p_.headSize);
    const int columns_[3]{p_.columnOf(Problem::Query, headOfBlock(p_)), p_.columnOf(Problem::Key, headOfBlock(p_)),
                          p_.columnOf(Problem::Value, headOfBlock(p_))};
    float* const queries_;
    float* const operand_ = queries_ + rows * stride_;  ///< A step's keys, and then its values. The weights follow.
    RunningRow<teamLanes> softmax_[Rows];
    float sums_[Rows][4 * chunks]{};
};

template <class T, int Rows, bool ByDistance>
__global__ __launch_bounds__(threads, 3) void plainKernel(const __grid_constant__ Problem p) {
    extern __shared__ float4 memory[];
    using Tile = PlainTile<T, Rows, ByDistance>;
    Share share{p, Tile::rows};
    pdlWaitAndTrigger();
    for (; !share.isDone(); share.advance()) Tile{p, share, &memory->x}.attend();
    zeroPadding<T, 1>(p);
}

template <class T, int Rows>
void launchPlain(const CudaQueue& queue, const Problem& p) {
    using Tile = PlainTile<T, Rows, false>;
    launchKernel(queue, p.dependsOnDistance() ? plainKernel<T, Rows, true> : plainKernel<T, Rows, false>,
                 {ceilDiv(p.rows, Tile::rows) * p.heads, threads, Tile::sharedBytes(p.headSize)}, p);
}

/// Causal attention with no bias can run on a kernel that prefills a cache. Returns false if none suits it.
bool launchAsPrefill(const CudaQueue& queue, const Problem& p) {
    const AttentionProblem prefill{.type = p.type,
                                   .rows = p.rows,
                                   .sequences = p.sequences,
                                   .heads = p.heads,
                                   .kvHeads = p.kvHeads,
                                   .headSize = p.headSize,
                                   .pagesPerSequence = INT32_MAX,
                                   .window = std::min(p.keysBefore, INT32_MAX - 1) + 1,
                                   .scale = p.scale,
                                   .tanhScale = p.tanhScale,
                                   .qkv = p.qkv,
                                   .offsets = p.offsets,
                                   .sinks = p.sinks,
                                   .y = p.y};
    // Hopper's tiles are too large for a batch of short texts. A training batch has room for more than it holds.
    const bool isLong = p.logSumExp != nullptr || p.rows >= std::int64_t{128} * p.sequences;
    if (isLong && suitsHopperPrefill(queue, prefill)) {
        launchHopperPrefill(queue, prefill, p.logSumExp);
    } else if (hasWideHeads(prefill)) {
        launchWidePrefill(queue, prefill, p.logSumExp);
    } else {
        return false;
    }
    return true;
}

}  // namespace
}  // namespace bidirectional

void launch(const CudaQueue& queue, const BidirectionalProblem& p) {
    using namespace bidirectional;
    if (p.rows == 0) return;
    if (p.type != DType::F32 && allowsWidePacks(p.type, p.headSize, p.qkv, p.y)) {
        if (p.keysAfter == 0 && p.distanceBias == nullptr && launchAsPrefill(queue, p)) return;
        if ((!p.dependsOnDistance() && launchOnWarpgroups(queue, p)) || launchOnWarps(queue, p)) return;
    }
    withElement(p.type, [&]<class T>() {
        // Small tiles also spread a small batch over more multiprocessors.
        const bool fillsCard = p.rows * p.heads >= PlainTile<T, 4, false>::rows * queue.multiprocessors;
        const bool takesFour = fillsCard && p.headSize <= maxHeadSize / 4;
        takesFour ? launchPlain<T, 4>(queue, p) : launchPlain<T, 1>(queue, p);
    });
}

}  // namespace keel::kernels
