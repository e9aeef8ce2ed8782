// The gradient of attention for Hopper: TMA loads, and warpgroups multiply with wgmma.
//
// The kernel is persistent and warp-specialized, and runs once for each side. A producer warp (WarpgroupFeed.cuh) takes
// jobs and loads them. Each of the other warpgroups, the consumers, keeps the gradients of 64 of a job's rows in
// registers while the other side's rows pass by in steps. While one takes exponents, another keeps the tensor cores
// busy.

#include "Kernels/AttentionGradient/WarpgroupFeed.cuh"
#include "Kernels/Cuda/WarpgroupProduct.cuh"

namespace keel::kernels::gradient {
namespace {

template <class T, int D, Side Own>
class Consumer {
public:
    __device__ Consumer(const AttentionGradientProblem& p, const BidirectionalProblem& walk, Shared<T, D, Own>& shared,
                        int index)
        : p_(p), walk_(walk), shared_(shared), rows_(walk), index_(index) {}

    __device__ void run() {
        for (;; ++job_) {
            shared_.jobRing.await(job_);
            const int rows = uniform(job().rows);
            if (rows == 0) return;
            const int rowsMet = uniform(job().rowsMet);
            const unsigned end = step_ + runsFor(rowsMet) * headsMet_;
            const int liveRows = min(rows - index_ * tileRows, tileRows);
            if (liveRows > 0) meetRowsInReach(liveRows, rowsMet);
            passUntil(end);
            if (liveRows > 0) store(liveRows);
            fenceAsyncProxy();
            shared_.jobRing.release(job_);
        }
    }

private:
    static constexpr int stepRows = Tiling<D, Own>::stepRows;
    static constexpr int gradients = Own == Side::Keys ? 2 : 1;

    __device__ static int runsFor(int rows) { return ceilDiv<unsigned>(rows, stepRows); }

    __device__ const Job& job() const { return shared_.jobs[shared_.jobRing.slotOf(job_)]; }

    __device__ void releaseStep() const {
        __syncwarp();
        if (laneIndex() < Shared<T, D, Own>::lanesThatRelease) shared_.stepRing.release(step_);
    }

    __device__ auto& ownTile(int factor) const { return shared_.own[shared_.jobRing.slotOf(job_)][index_][factor]; }
    __device__ SharedMatrix otherMatrix(Factor factor) const {
        return SharedMatrix{shared_.others[shared_.stepRing.slotOf(step_)][factor]};
    }
    __device__ const auto& statistics() const {
        return shared_.statistics[Own == Side::Queries ? shared_.jobRing.slotOf(job_) : shared_.stepRing.slotOf(step_)];
    }

    __device__ void passUntil(unsigned end) {
#pragma unroll 1
        for (; step_ != end; ++step_) {
            shared_.stepRing.await(step_);
            releaseStep();
        }
    }

    __device__ void meetRowsInReach(int liveRows, int rowsMet) {
        // Of the rows that the job meets, this consumer's reach those from `first` to `last`.
        const int itself = uniform(job().firstRow - job().firstMet) + index_ * tileRows;
        const int first = itself - min(walk_.keysBefore, itself);
        const int last = itself + liveRows - 1 + min(walk_.keysAfter, rowsMet - itself - liveRows);
        const int skipped = Own == Side::Queries ? first / stepRows : runsFor(rowsMet) - 1 - last / stepRows;
        passUntil(step_ + skipped * headsMet_);

        rows_.take(statistics(), index_ * tileRows);
#pragma unroll
        for (int i = 0; i < gradients * D / 2; ++i) sums_[i % gradients][i / gradients] = 0;
        const unsigned end = step_ + (last / stepRows - first / stepRows + 1) * headsMet_;
        int before = rowsBeforeRun<Own, stepRows>(skipped, runsFor(rowsMet));
#pragma unroll 1
        for (int headsDone = 0; step_ != end; ++step_) {
            meet(before - itself, rowsMet - before);
            if (Own == Side::Keys && ++headsDone < headsMet_) continue;
            headsDone = 0;
            before += Own == Side::Queries ? stepRows : -stepRows;
        }
    }

    /// One step. Running its products on into the next step gains nothing, since the other consumers fill the gaps.
    __device__ void meet(int distance, int rowsLeft) {
        shared_.stepRing.await(step_);
        startProduct(weights_, ofScores);
        startProduct(dScores_, ofWeights);
        awaitProducts<1>(weights_);
        rows_.weigh(weights_, distance, rowsLeft, statistics().logSumExp);
        pin(weights_);  // Without this, the order that the compiler chooses is 5 to 10% slower.
        awaitProducts<0>(dScores_);
        rows_.differentiate(dScores_, weights_, statistics().deltas);

        uint4 rounded[gradients][stepRows / 16];
        rows_.round(dScores_, rounded[ofScores]);
        if constexpr (Own == Side::Keys) {
            rows_.round(weights_, rounded[ofWeights]);
            startSums(rounded[ofWeights], ofWeights);
        }
        startSums(rounded[ofScores], ofScores);
#pragma unroll
        for (auto& sums : sums_) awaitProducts<0>(sums);
        releaseStep();
    }

    /// The own rows stay in shared memory. In registers they gain little, and ptxas 13.0 overwrites them between steps.
    __device__ void startProduct(float (&product)[stepRows / 2], Factor factor) const {
        const SharedMatrix own{reinterpret_cast<const Panel<T, tileRows>*>(&ownTile(factor))};
        const SharedMatrix other = otherMatrix(factor);
        startProducts(product, [&] {
            multiplyTransposed<T, false>(product, own.at(0, 0), other.at(0, 0));
#pragma unroll
            for (int e = 16; e < D; e += 16) multiplyTransposed<T, true>(product, own.at(0, e), other.at(0, e));
        });
    }

    __device__ void startSums(const uint4 (&left)[stepRows / 16], Factor factor) {
        const SharedMatrix other = otherMatrix(factor);
        startProducts(sums_[factor], [&] {
#pragma unroll
            for (int row = 0; row < stepRows; row += 16)
                multiplyAdd<T>(sums_[factor], left[row / 16], other.at(row, 0));
        });
    }

    __device__ void store(int liveRows) const {
        const int firstRow = job().firstRow + index_ * tileRows;
#pragma unroll
        for (int factor = 0; factor < gradients; ++factor) {
            const HeadColumns to = columnsOf(p_, Factor{factor}, Own, job().head);
            rows_.store(sums_[factor], factor == ofScores ? walk_.scale : 1, ownTile(factor),
                        static_cast<T*>(p_.dqkv) + to.indexOf(firstRow), to.width, liveRows);
        }
    }

    const AttentionGradientProblem& p_;
    const BidirectionalProblem& walk_;
    Shared<T, D, Own>& shared_;
    WarpRows<T, Own> rows_;
    const int index_;
    const int headsMet_ = p_.headsMet(Own);  ///< The steps in a run, which have the same rows.
    unsigned job_ = 0;                       ///< Counts the jobs that have passed through their ring.
    unsigned step_ = 0;                      ///< The same for the steps.
    float weights_[stepRows / 2];
    float dScores_[stepRows / 2];
    float sums_[gradients][D / 2];
};

template <class T, int D, Side Own>
__global__ __launch_bounds__(Tiling<D, Own>::threads,
                             1) void onWarpgroupsKernel(const __grid_constant__ AttentionGradientProblem p,
                                                        const __grid_constant__ BidirectionalProblem walk,
                                                        const __grid_constant__ TensorMaps maps) {
    extern __shared__ __align__(1024) uint4 memory[];
    auto& shared = reinterpret_cast<Shared<T, D, Own>&>(*memory);
    if (threadIdx.x == 0) shared.initialise();
    __syncthreads();
    pdlWaitAndTrigger();

    const int warp = uniformWarpIndex();
    if (warp < warpgroupWarps) {
        yieldRegisters<Tiling<D, Own>::feedRegisters>();
        if (warp == 0) feed(p, walk, maps, shared);
    } else {
        claimRegisters<Tiling<D, Own>::consumerRegisters>();
        Consumer<T, D, Own>{p, walk, shared, warp / warpgroupWarps - 1}.run();
    }
}

template <int D, Side Own>
void launchSide(const CudaQueue& queue, const AttentionGradientProblem& p, const TensorMaps& maps) {
    withNarrowElement(p.forward.type, [&]<class T>() {
        launchKernel(queue, onWarpgroupsKernel<T, D, Own>,
                     {queue.multiprocessors, Tiling<D, Own>::threads, sizeof(Shared<T, D, Own>)}, p, p.walkOf(Own),
                     maps);
    });
}

template <int D>
bool launchSides(const CudaQueue& queue, const AttentionGradientProblem& p) {
    const BidirectionalProblem& f = p.forward;
    const TensorMaps maps{mapRows(f.qkv, f.rows, f.qkvWidth()), mapRows(p.dy, f.rows, f.yWidth())};
    launchSide<D, Side::Queries>(queue, p, maps);
    launchSide<D, Side::Keys>(queue, p, maps);
    return true;
}

}  // namespace

bool launchOnWarpgroups(const CudaQueue& queue, const AttentionGradientProblem& p) {
    if (p.forward.tanhScale != 0 || !hasWarpgroups(queue)) return false;
    switch (p.forward.headSize) {
        case 64: return launchSides<64>(queue, p);
        case 96: return launchSides<96>(queue, p);
        case 128: return launchSides<128>(queue, p);
        default: return false;
    }
}

}  // namespace keel::kernels::gradient
