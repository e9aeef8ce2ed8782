#pragma once

#include <type_traits>

#include "Kernels/AttentionGradient/WarpRows.cuh"
#include "Kernels/Cuda/RowMap.cuh"

// The producer side of OnWarpgroups.cu, which takes jobs and loads them into shared memory by TMA.
namespace keel::kernels::gradient {

template <int D, Side Own>
struct Tiling {
    /// A head of 96 brings some of its neighbour's columns along, which no product reads.
    static constexpr int width = roundUp(D, panelWidth);
    /// Queries have one gradient to keep instead of two, which leaves registers for a third consumer.
    static constexpr int consumers = Own == Side::Queries ? 3 : 2;
    static constexpr int threads = (1 + consumers) * warpgroupThreads;
    static constexpr int feedRegisters = consumers == 3 ? 32 : 24;
    static constexpr int consumerRegisters = consumers == 3 ? 160 : 240;
    static constexpr int jobRows = consumers * tileRows;
    static constexpr int stepRows = Own == Side::Keys && D == 64 ? 128 : 64;
    /// Large heads do better to spend the room for a second job on more steps.
    static constexpr int jobSlots = D == 64 ? 2 : 1;
    static constexpr int rowsThatFit = (D == 64 ? 208 : 224) * 1024 / (2 * width * sizeof(__half));
    static constexpr int stepSlots = (rowsThatFit - jobSlots * jobRows) / stepRows;
};

/// Some rows of one head of the block's own side, and the rows of the other side that they meet.
struct Job {
    int head;
    int firstRow;
    int rows;  ///< Zero says that no job is left.
    int firstMet;
    int rowsMet;
};

template <class T, int D, Side Own>
struct Shared {
    using Sizes = Tiling<D, Own>;
    /// Of each warp, for a step. A lane that has read statistics says so itself, which compute-sanitizer can follow.
    static constexpr int lanesThatRelease = Own == Side::Keys ? warpLanes : 1;

    Tile<T, Sizes::width> own[Sizes::jobSlots][Sizes::consumers]
                             [2];  ///< By Factor. Their gradients leave through here.
    Panel<T, Sizes::stepRows> others[Sizes::stepSlots][2][Sizes::width / panelWidth];
    /// Of the queries, whichever side they are.
    std::conditional_t<Own == Side::Queries, Statistics<Sizes::jobRows>[Sizes::jobSlots],
                       Statistics<Sizes::stepRows>[Sizes::stepSlots]>
        statistics;
    Job jobs[Sizes::jobSlots];
    Ring<Sizes::jobSlots> jobRing;
    Ring<Sizes::stepSlots> stepRing;  ///< Every consumer passes every step, whether or not it reaches those rows.

    __device__ void initialise() {
        jobRing.initialise(Own == Side::Queries ? 1 + warpLanes : 1, Sizes::consumers * warpgroupThreads);
        stepRing.initialise(Own == Side::Keys ? 1 + warpLanes : 1,
                            Sizes::consumers * warpgroupWarps * lanesThatRelease);
    }
};

struct TensorMaps {
    RowMap qkv;
    RowMap dy;
};

/// Blocks draw tickets from one counter, and a ticket names a job. In each sequence the heaviest jobs under a causal
/// mask come first, so that the blocks end together. A job's result does not depend on who draws it.
template <Side Own, int JobRows>
class Jobs {
public:
    __device__ explicit Jobs(const BidirectionalProblem& walk) : walk_(walk) {}

    /// For a whole warp to call, with tickets that rise. Each lane looks at one sequence.
    __device__ Job find(unsigned ticket) {
        for (; firstSequence_ < walk_.sequences; firstSequence_ += warpLanes) {
            const int begin = bidirectional::offsetOf(walk_, firstSequence_ + laneIndex());
            const int end = bidirectional::offsetOf(walk_, firstSequence_ + laneIndex() + 1);
            const unsigned jobs = ceilDiv<unsigned>(max(end - begin, 0), JobRows) * walk_.heads;
            unsigned through = jobs;
#pragma unroll
            for (int lanes = 1; lanes < warpLanes; lanes *= 2) {
                const unsigned before = __shfl_up_sync(wholeWarp, through, lanes);
                if (laneIndex() >= lanes) through += before;
            }
            through += firstTicket_;
            const int owner = __popc(__ballot_sync(wholeWarp, through <= ticket));
            if (owner < warpLanes) {
                return describe(__shfl_sync(wholeWarp, begin, owner), __shfl_sync(wholeWarp, end, owner),
                                ticket - __shfl_sync(wholeWarp, through - jobs, owner));
            }
            firstTicket_ = __shfl_sync(wholeWarp, through, warpLanes - 1);
        }
        return {};
    }

private:
    __device__ Job describe(int begin, int end, unsigned index) const {
        // A job that is short of rows is the lightest, so that its idle consumers cost the least.
        const int done = index / walk_.heads * JobRows;
        const int stop = Own == Side::Keys ? done + JobRows : roundUp(end - begin, tileRows) - done;
        const int firstRow = begin + max(stop - JobRows, 0);
        const int rows = min(begin + stop, end) - firstRow;
        const int before = min(walk_.keysBefore, firstRow - begin);
        const int after = min(walk_.keysAfter, end - firstRow - rows);
        return {static_cast<int>(index % walk_.heads), firstRow, rows, firstRow - before, before + rows + after};
    }

    const BidirectionalProblem& walk_;
    int firstSequence_ = 0;
    unsigned firstTicket_ = 0;  ///< Of that sequence.
};

/// How many of a job's rows come before those of its nth run of steps. Jobs start at the end that a causal mask leaves
/// them all, so that those which run together find each other's rows in L2.
template <Side Own, int StepRows>
__device__ int rowsBeforeRun(int run, int runs) {
    return StepRows * (Own == Side::Queries ? run : runs - 1 - run);
}

/// The barrier counts this thread's arrival once its cp.async copies are in.
__device__ inline void arriveAfterCopies(Barrier& barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(sharedAddress(&barrier)) : "memory");
}

__device__ inline void awaitOwnCopies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/// The block's first warp.
template <class T, int D, Side Own>
__device__ void feed(const AttentionGradientProblem& p, const BidirectionalProblem& walk, const TensorMaps& maps,
                     Shared<T, D, Own>& shared) {
    using Sizes = Tiling<D, Own>;
    /// Starts the copies of 64 rows of both factors, to where place(factor, column) says.
    const auto copy = [&](Side side, int head, int firstRow, int rowsLeft, Barrier& arrived, auto place) {
#pragma unroll
        for (const Factor factor : {ofScores, ofWeights}) {
            const RowMap& map = side == Side::Queries && factor == ofWeights ? maps.dy : maps.qkv;
#pragma unroll
            for (int e = 0; e < D; e += panelWidth) {
                copyRows(place(factor, e), map, columnsOf(p, factor, side, head).first + e, firstRow, rowsLeft,
                         arrived);
            }
        }
    };
    Jobs<Own, Sizes::jobRows> jobs{walk};
    for (unsigned item = 0, step = 0;; ++item) {
        const unsigned ticket = laneIndex() == 0 ? atomicAdd(p.tickets + static_cast<int>(Own), 1) : 0;
        const Job job = jobs.find(uniform(ticket));
        Barrier& posted = shared.jobRing.claim(item);
        const unsigned jobSlot = shared.jobRing.slotOf(item);
        if constexpr (Own == Side::Queries) {
            shared.statistics[jobSlot].template fetch<warpLanes>(p, job.head, job.firstRow, job.rows);
            arriveAfterCopies(posted);
        }
        if (isElected()) {
            shared.jobs[jobSlot] = job;
            const int tiles = ceilDiv(job.rows, tileRows);
            posted.arriveExpecting(tiles * sizeof shared.own[0][0]);
#pragma unroll 1
            for (int i = 0; i < tiles; ++i) {
                copy(Own, job.head, job.firstRow + i * tileRows, job.rows - i * tileRows, posted,
                     [&](Factor factor, int e) { return shared.own[jobSlot][i][factor].at(0, 0, e); });
            }
        }
        __syncwarp();
        if (job.rows == 0) return awaitOwnCopies();

        const int runs = ceilDiv<unsigned>(job.rowsMet, Sizes::stepRows);
        const int firstHead = p.firstHeadMet(Own, job.head);
        const int endHead = firstHead + p.headsMet(Own);
#pragma unroll 1
        for (int run = 0; run < runs; ++run) {
            const int done = rowsBeforeRun<Own, Sizes::stepRows>(run, runs);
#pragma unroll 1
            for (int head = firstHead; head < endHead; ++head, ++step) {
                Barrier& arrived = shared.stepRing.claim(step);
                const unsigned slot = shared.stepRing.slotOf(step);
                if (isElected()) {
                    arrived.arriveExpecting(sizeof shared.others[slot]);
#pragma unroll
                    for (int row = 0; row < Sizes::stepRows; row += rowsInBox) {
                        copy(otherThan(Own), head, job.firstMet + done + row, job.rowsMet - done - row, arrived,
                             [&](Factor factor, int e) {
                                 return shared.others[slot][factor][e / panelWidth].rows[row];
                             });
                    }
                }
                __syncwarp();
                if constexpr (Own == Side::Keys) {
                    shared.statistics[slot].template fetch<warpLanes>(p, head, job.firstMet + done, job.rowsMet - done);
                    arriveAfterCopies(arrived);
                }
            }
        }
    }
}

}  // namespace keel::kernels::gradient
