// The gradient of attention for heads of 512, on mma.sync. Each team of warps (Quarters.cuh) keeps 16 rows of its own
// side in registers, and double-buffered cp.async brings the other side's.

#include "Kernels/Attention/Quarters.cuh"
#include "Kernels/AttentionGradient/WarpRows.cuh"

namespace keel::kernels::gradient {
namespace {

using namespace bidirectional;
using namespace wide;

constexpr int teams = 2;
constexpr int threads = teams * teamThreads;
constexpr int blockRows = teams * warpRows;

template <class T>
struct Shared {
    alignas(16) StepTile<T> others[2][2];               ///< By step, and then by Factor.
    typename OwnHeads<T, 1>::Parts products[teams][2];  ///< By Factor.
    Statistics<blockRows> ownStatistics;
    Statistics<stepRows> statistics[2];
};

template <class T, Side Own>
class BlockTile {
public:
    __device__ BlockTile(const AttentionGradientProblem& p, const BidirectionalProblem& walk, const Share& share,
                         Shared<T>& shared)
        : p_(p), share_(share), shared_(shared), rows_(walk, team() * warpRows), head_(headOfBlock(walk)) {}

    __device__ void run() {
        __syncthreads();  // The last tile's last step may still be being read.
        if (Own == Side::Queries)
            shared_.ownStatistics.template fetch<threads>(p_, head_, share_.firstQuery(), share_.queries());
        fetchStep(0);
        forEachOwnRow(2, [&](int i, Factor factor, std::int64_t index, bool isLive) {
            const auto* const matrix = static_cast<const T*>(columnsOf(p_, factor, Own, head_).matrix);
            own_[factor].load(i, isLive ? matrix + index : nullptr);
        });
        const int steps = ceilDiv(met_.count, stepRows) * p_.headsMet(Own);
        for (int step = 0; step < steps; ++step) {
            awaitSharedCopies();
            if (step == 0) rows_.take(shared_.ownStatistics, 0);
            if (step + 1 < steps) fetchStep(step + 1);
            meet(step % 2, rowsOf(step));
        }
        forEachOwnRow(gradients, [&](int i, Factor factor, std::int64_t index, bool isLive) {
            if (isLive)
                sums_[factor].store(i, static_cast<T*>(p_.dqkv) + index, factor == ofScores ? p_.productScale() : 1);
        });
    }

private:
    static constexpr int gradients = Own == Side::Keys ? 2 : 1;

    /// Calls visit(i, factor, index, isLive) for the lane's two rows of the first so many factors.
    template <class Visit>
    __device__ void forEachOwnRow(int factors, Visit visit) const {
#pragma unroll
        for (int i = 0; i < 2 * factors; ++i) {
            const int row = rows_.firstRow() + i % 2 * 8 + fragmentRow();
            const Factor factor{i / 2};
            visit(i % 2, factor, columnsOf(p_, factor, Own, head_).indexOf(share_.firstQuery() + row),
                  row < share_.queries());
        }
    }

    /// The count goes on past the step.
    __device__ KeyRange rowsOf(int step) const {
        const int done = step / p_.headsMet(Own) * stepRows;
        return {met_.first + done, met_.count - done};
    }

    __device__ void fetchStep(int step) const {
        const KeyRange rows = rowsOf(step);
        const int head = p_.firstHeadMet(Own, head_) + step % p_.headsMet(Own);
#pragma unroll
        for (const Factor factor : {ofScores, ofWeights}) {
            const HeadColumns from = columnsOf(p_, factor, otherThan(Own), head);
            fetchTile<threads>(shared_.others[step % 2][factor],
                               static_cast<const T*>(from.matrix) + from.indexOf(rows.first), from.width, rows.count);
        }
        if (Own == Side::Keys) shared_.statistics[step % 2].template fetch<threads>(p_, head, rows.first, rows.count);
    }

    __device__ void meet(int slot, KeyRange rows) {
        const auto& others = shared_.others[slot];
        const auto& statistics = shared_.statistics[slot];
        auto& products = shared_.products[team()];
#pragma unroll
        for (const Factor factor : {ofScores, ofWeights}) own_[factor].multiply(others[factor], products[factor]);
        __syncthreads();
        float weights[1][8];
        float dScores[1][8];
        products[ofScores].addUp(0, weights[0]);
        products[ofWeights].addUp(0, dScores[0]);
        if (p_.forward.tanhScale != 0) rows_.applySoftCap(weights[0], dScores[0], statistics.deltas);
        rows_.weigh(weights[0], rows.first - share_.firstQuery(), rows.count, statistics.logSumExp);
        rows_.differentiate(dScores[0], weights[0], statistics.deltas);
        sums_[ofScores].add(dScores, others[ofScores]);
        if constexpr (Own == Side::Keys) sums_[ofWeights].add(weights, others[ofWeights]);
    }

    const AttentionGradientProblem& p_;
    const Share& share_;
    Shared<T>& shared_;
    WarpRows<T, Own> rows_;
    const int head_;
    const KeyRange met_ = share_.keysInReach();
    OwnHeads<T, 1> own_[2];
    OwnSums<T, 1> sums_[gradients];
};

template <class T, Side Own>
__global__ __launch_bounds__(threads, 1) void wideKernel(const __grid_constant__ AttentionGradientProblem p,
                                                         const __grid_constant__ BidirectionalProblem walk) {
    extern __shared__ uint4 memory[];
    Share share{walk, blockRows};
    pdlWaitAndTrigger();
    for (; !share.isDone(); share.advance())
        BlockTile<T, Own>{p, walk, share, reinterpret_cast<Shared<T>&>(*memory)}.run();
}

}  // namespace

bool launchOnWideHeads(const CudaQueue& queue, const AttentionGradientProblem& p) {
    if (p.forward.headSize != wideHeadSize) return false;
    withNarrowElement(p.forward.type, [&]<class T>() {
        for (const Side side : {Side::Queries, Side::Keys}) {
            const BidirectionalProblem walk = p.walkOf(side);
            launchKernel(queue, side == Side::Queries ? wideKernel<T, Side::Queries> : wideKernel<T, Side::Keys>,
                         {ceilDiv(walk.rows, blockRows) * walk.heads, threads, sizeof(Shared<T>)}, p, walk);
        }
    });
    return true;
}

}  // namespace keel::kernels::gradient
