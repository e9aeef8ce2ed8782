// The gradient of attention on mma.sync, for any card from sm_80 on. A block holds a tile of its own side's rows, and
// double-buffered cp.async brings the other side's.

#include "Kernels/AttentionGradient/WarpRows.cuh"

namespace keel::kernels::gradient {
namespace {

using namespace bidirectional;

constexpr int threads = tileRows / warpRows * warpLanes;

template <class T, int D>
struct Operands {
    Tile<T, D> factors[2];
};

template <class T, int D>
struct Shared {
    Operands<T, D> own;
    Operands<T, D> others[2];
    Statistics<tileRows> statistics[2];  ///< Of the others, or in the first those of the block's own queries.
};

template <class T, int D, Side Own>
class BlockTile {
public:
    /// Two gradients of the widest heads would not fit in registers, so keys make them in two parts.
    static constexpr int partWidth = Own == Side::Keys && D > 128 ? 128 : D;

    __device__ BlockTile(const AttentionGradientProblem& p, const BidirectionalProblem& walk, const Share& share,
                         Shared<T, D>& shared, int firstColumn)
        : p_(p), share_(share), shared_(shared), rows_(walk), head_(headOfBlock(walk)), firstColumn_(firstColumn) {}

    __device__ void run() {
        __syncthreads();  // The last tile's results may still be leaving.
        fetch(shared_.own, shared_.statistics[0], Own, head_, {share_.firstQuery(), share_.queries()});
        const int steps = ceilDiv(met_.count, tileRows) * p_.headsMet(Own);
        fetchStep(0);
        for (int step = 0; step < steps; ++step) {
            awaitSharedCopies();
            if (step == 0) rows_.take(shared_.statistics[0], 0);
            if (step + 1 < steps) fetchStep(step + 1);
            const KeyRange others = rowsOf(step);
#pragma unroll 1
            for (int done = 0; done < min(others.count, tileRows); done += halfRows)
                meet(step % 2, done, others.first + done - share_.firstQuery(), others.count - done);
        }
#pragma unroll
        for (int factor = 0; factor < gradients; ++factor) {
            const HeadColumns to = columnsOf(p_, Factor{factor}, Own, head_);
            rows_.store(sums_[factor], factor == ofScores ? p_.productScale() : 1, shared_.own.factors[factor],
                        static_cast<T*>(p_.dqkv) + to.indexOf(share_.firstQuery()) + firstColumn_, to.width,
                        share_.queries());
        }
    }

private:
    static constexpr int gradients = Own == Side::Keys ? 2 : 1;
    static constexpr int halfRows = tileRows / 2;

    /// The count goes on past the step.
    __device__ KeyRange rowsOf(int step) const {
        const int done = step / p_.headsMet(Own) * tileRows;
        return {met_.first + done, met_.count - done};
    }

    __device__ void fetchStep(int step) const {
        fetch(shared_.others[step % 2], shared_.statistics[step % 2], otherThan(Own),
              p_.firstHeadMet(Own, head_) + step % p_.headsMet(Own), rowsOf(step));
    }

    __device__ void fetch(Operands<T, D>& to, Statistics<tileRows>& statistics, Side side, int head,
                          KeyRange rows) const {
        constexpr int rowLanes = Tile<T, D>::rowLanes;
        const int column = threadIdx.x % rowLanes * 8;
#pragma unroll
        for (const Factor factor : {ofScores, ofWeights}) {
            const HeadColumns from = columnsOf(p_, factor, side, head);
#pragma unroll 4
            for (int row = threadIdx.x / rowLanes; column < D && row < tileRows; row += threads / rowLanes) {
                copyToShared(to.factors[factor].at(0, row, column),
                             static_cast<const T*>(from.matrix) + from.indexOf(rows.first + row) + column,
                             row < rows.count);
            }
        }
        if (side == Side::Queries) statistics.fetch<threads>(p_, head, rows.first, rows.count);
    }

    /// Half a step, from row `first` of it on.
    __device__ void meet(int slot, int first, int distance, int liveRows) {
        Operands<T, D>& other = shared_.others[slot];
        float weights[halfRows / 2]{};
        float dScores[halfRows / 2]{};
        multiply(weights, shared_.own.factors[ofScores], other.factors[ofScores], first);
        multiply(dScores, shared_.own.factors[ofWeights], other.factors[ofWeights], first);
        if (p_.forward.tanhScale != 0) rows_.applySoftCap(weights, dScores, shared_.statistics[slot].deltas + first);
        rows_.weigh(weights, distance, liveRows, shared_.statistics[slot].logSumExp + first);
        rows_.differentiate(dScores, weights, shared_.statistics[slot].deltas + first);
        accumulate(sums_[ofScores], dScores, other.factors[ofScores], first);
        if constexpr (Own == Side::Keys) accumulate(sums_[ofWeights], weights, other.factors[ofWeights], first);
    }

    __device__ void multiply(float (&product)[halfRows / 2], Tile<T, D>& own, Tile<T, D>& other, int first) const {
#pragma unroll
        for (int e = 0; e < D; e += 16) {
            const uint4 left = loadMatrices(squareAt(own, rows_.firstRow(), e));
#pragma unroll
            for (int row = 0; row < halfRows; row += 16)
                multiplySquares<T>(product + row / 2, left, loadMatrices(squareAcrossAt(other, first + row, e)));
        }
    }

    __device__ void accumulate(float (&sums)[partWidth / 2], const float (&product)[halfRows / 2], Tile<T, D>& other,
                               int first) const {
        uint4 left[halfRows / 16];
        rows_.round(product, left);
#pragma unroll
        for (int row = 0; row < halfRows; row += 16) {
#pragma unroll
            for (int e = 0; e < partWidth; e += 16) {
                multiplySquares<T>(sums + e / 2, left[row / 16],
                                   loadMatrices<true>(squareAt(other, first + row, firstColumn_ + e)));
            }
        }
    }

    const AttentionGradientProblem& p_;
    const Share& share_;
    Shared<T, D>& shared_;
    WarpRows<T, Own> rows_;
    const int head_;
    const int firstColumn_;
    const KeyRange met_ = share_.keysInReach();
    float sums_[gradients][partWidth / 2]{};
};

template <class T, int D, Side Own>
__global__ __launch_bounds__(threads) void onWarpsKernel(const __grid_constant__ AttentionGradientProblem p,
                                                         const __grid_constant__ BidirectionalProblem walk) {
    extern __shared__ uint4 memory[];
    using Work = BlockTile<T, D, Own>;
    Share share{walk, tileRows};
    pdlWaitAndTrigger();
    for (; !share.isDone(); share.advance()) {
#pragma unroll 1
        for (int column = 0; column < D; column += Work::partWidth)
            Work{p, walk, share, reinterpret_cast<Shared<T, D>&>(*memory), column}.run();
    }
}

template <int D>
bool launchSides(const CudaQueue& queue, const AttentionGradientProblem& p) {
    constexpr std::size_t sharedBytes = sizeof(Shared<__half, D>);
    constexpr std::size_t spareBytes = 1 << 10;  // What launchKernel keeps for static arrays.
    if (sharedBytes + spareBytes > queue.sharedBytesLimit) return false;
    withNarrowElement(p.forward.type, [&]<class T>() {
        for (const Side side : {Side::Queries, Side::Keys}) {
            const BidirectionalProblem walk = p.walkOf(side);
            launchKernel(queue,
                         side == Side::Queries ? onWarpsKernel<T, D, Side::Queries> : onWarpsKernel<T, D, Side::Keys>,
                         {ceilDiv(walk.rows, tileRows) * walk.heads, threads, sharedBytes}, p, walk);
        }
    });
    return true;
}

}  // namespace

bool launchOnWarps(const CudaQueue& queue, const AttentionGradientProblem& p) {
    switch (p.forward.headSize) {
        case 32: return launchSides<32>(queue, p);
        case 64: return launchSides<64>(queue, p);
        case 80: return launchSides<80>(queue, p);
        case 96: return launchSides<96>(queue, p);
        case 128: return launchSides<128>(queue, p);
        case 256: return launchSides<256>(queue, p);
        default: return false;
    }
}

}  // namespace keel::kernels::gradient
