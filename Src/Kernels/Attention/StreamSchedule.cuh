#pragma once

#include "Kernels/Attention/AttentionCuda.cuh"

// The side of StreamDecode.cu that shares the work out. Every block derives the same schedule from the live lengths.
//
// A unit is some queries of one key head, with all the pages that they see, and a step is one of those pages. The
// queries are those of a short span, or of a run: neighbouring sequences of one row each that start with the same
// pages. A run reads those pages once (cascade attention), and then each sequence's own. The steps of all units are
// laid end to end, and each block takes an equal share of them (stream-K).
namespace keel::kernels::stream {

inline constexpr int warps = pageTokens / splitTileKeys;
inline constexpr int threads = warps * warpLanes;

/// The sequences of one launch.
struct Slice {
    static constexpr int mostSequences = 512;

    int first;
    int count;
};

/// A key head's queries are numbered by row, and then by head within its group.
struct Unit {
    int kvHead;
    int firstQuery;
    int queries;
    int firstStep;
    int endStep;

    __device__ int headOf(const AttentionProblem& p, unsigned query) const {
        return kvHead * groupOf(p) + (firstQuery + query) % groupOf(p);
    }
};

struct alignas(16) Step {
    const std::byte* cached;  ///< The page's keys for the unit's head, or null if the cache lacks the page.
    KeySpan keys;
    int queriesBegin;  ///< These of the unit's queries attend to the page.
    int queriesEnd;
    Unit unit;
};

/// It lives in shared memory.
class Schedule {
public:
    /// For the whole block to call. It gives the number of steps.
    __device__ int plan(const AttentionProblem& p, const Slice& slice) {
        constexpr int batch = 2;  // Their loads are in flight together.
        for (int first = warpIndex() * warpLanes; first < slice.count; first += batch * threads) {
            Glance glances[batch];
#pragma unroll
            for (int i = 0; i < batch; ++i) glances[i] = glanceAt(p, slice, first + i * threads + laneIndex());
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                if (first + i * threads < slice.count)
                    addChunk(p, slice, first + i * threads + laneIndex(), glances[i]);
            }
        }
        __syncthreads();
        const auto stepsBefore = [&](int chunk) {
            return __reduce_add_sync(wholeWarp, laneIndex() < chunk ? stepsOfChunk_[laneIndex()] : 0);
        };
        const int chunks = ceilDiv(slice.count, warpLanes);
        for (int chunk = warpIndex(); chunk < chunks; chunk += warps) {
            spans_[chunk * warpLanes + laneIndex()].firstStep += stepsBefore(chunk);
        }
        const int steps = stepsBefore(chunks);
        if (threadIdx.x == 0) spans_[chunks * warpLanes].firstStep = steps;
        __syncthreads();
        return steps * p.kvHeads;
    }

    /// Steps go by span or run, then by key head, then by unit, and then by page.
    __device__ Step stepAt(const AttentionProblem& p, const Slice& slice, unsigned step, int elementBytes) const {
        const int any = spanAt(step / p.kvHeads, 0, slice.count);
        const int first = any - spans_[any].before;
        const int end = any + spans_[any].after + 1;
        const bool isRun = end - first > 1;
        const unsigned start = spans_[first].firstStep;
        const unsigned length = spans_[end].firstStep - start;
        const int kvHead = (step - start * p.kvHeads) / length;
        const unsigned index = (step - start * p.kvHeads) % length;
        const int unitSteps = isRun ? length : spans_[first].pages();
        const int earlierQueries = index / unitSteps * p.streamQueries;
        const int firstStep = step - index % unitSteps;

        // Common pages take arithmetic and the others bandwidth, so half of the heads go backwards to overlap the two.
        const int visit = isRun && kvHead % 2 != 0 ? length - 1 - index : index % unitSteps;
        const int owner = spanAt(start + visit, first, end);
        const Span& span = spans_[owner];
        const int entry = span.firstPage + span.skippedPages() + (start + visit - span.firstStep);
        const std::int32_t page = tableOf(p, slice.first + owner)[entry];

        const int spanQueries = span.rows * groupOf(p);
        const int queries = min((end - first) * spanQueries - earlierQueries, p.streamQueries);
        const int ownBegin = (owner - first) * spanQueries;
        return {
            p.hasPage(page)
                ? static_cast<const std::byte*>(p.cache) + p.cacheIndex(page, keyPart, kvHead, 0) * elementBytes
                : nullptr,
            {entry * pageTokens, min((entry + 1) * pageTokens, span.endKey)},
            ownBegin,
            entry < span.commonPages ? queries : min(ownBegin + spanQueries, queries),
            {kvHead, spans_[first].firstRow * groupOf(p) + earlierQueries, queries, firstStep, firstStep + unitSteps}};
    }

private:
    /// A sequence's rows. It has none here if they are too many, or all padding.
    struct Span {
        int firstStep;  ///< Counting those of one key head.
        int firstRow;
        int firstPage;
        int endKey;
        int commonPages;  ///< Of its run.
        std::uint8_t rows;
        std::uint8_t before;  ///< The other sequences of its run.
        std::uint8_t after;

        __device__ int pages() const { return ceilDiv(endKey, pageTokens) - firstPage; }
        __device__ int skippedPages() const { return before > 0 ? commonPages : 0; }
    };

    __device__ static const std::int32_t* tableOf(const AttentionProblem& p, int sequence) {
        return p.pageTable + std::int64_t{sequence} * p.pagesPerSequence;
    }

    /// What has to be read of every sequence.
    struct Glance {
        int firstRow;
        int rows;
        int firstPosition;
        std::int32_t firstPage;
    };

    __device__ static Glance glanceAt(const AttentionProblem& p, const Slice& slice, int index) {
        const int sequence = slice.first + min(index, slice.count - 1);
        const int begin = p.offsetOf(sequence);
        const int rows = p.offsetOf(sequence + 1) - begin;
        return {begin, index < slice.count && rows <= p.shortRows ? rows : 0,
                p.positions[min(begin, static_cast<int>(p.rows) - 1)], *tableOf(p, sequence)};
    }

    __device__ static Span spanOf(const AttentionProblem& p, const Glance& glance) {
        int first = INT32_MAX;
        int last = -1;
        const auto include = [&](int position) {
            first = p.isLive(position) ? min(first, position) : first;
            last = p.isLive(position) ? max(last, position) : last;
        };
        if (glance.rows > 0) include(glance.firstPosition);
        for (int row = 1; row < glance.rows; ++row) include(p.positions[glance.firstRow + row]);
        if (last < 0) return {};
        return {.firstRow = glance.firstRow,
                .firstPage = p.windowStart(first) / pageTokens,
                .endKey = last + 1,
                .rows = static_cast<std::uint8_t>(glance.rows)};
    }

    /// A chunk is the sequences of one warp, one to a lane.
    __device__ void addChunk(const AttentionProblem& p, const Slice& slice, int index, const Glance& glance) {
        Span span = spanOf(p, glance);
        joinRun(p, tableOf(p, slice.first + index), glance.firstPage, span);
        const int steps =
            ceilDiv<unsigned>(span.rows * groupOf(p), p.streamQueries) * span.pages() - span.skippedPages();
        const int stepsSoFar = sumUpToLane(steps);
        span.firstStep = stepsSoFar - steps;
        spans_[index] = span;
        if (laneIndex() == warpLanes - 1) stepsOfChunk_[index / warpLanes] = stepsSoFar;
    }

    __device__ static void joinRun(const AttentionProblem& p, const std::int32_t* table, std::int32_t firstPage,
                                   Span& span) {
        const int longestRun = p.streamQueries / groupOf(p);
        const int lane = laneIndex();
        const int fullPages = longestRun > 1 && span.rows == 1 && span.firstPage == 0 ? span.pages() - 1 : 0;
        const int comparable = min(fullPages, __shfl_up_sync(wholeWarp, fullPages, 1));
        int common = 0;  // With the sequence before.
        if (firstPage == __shfl_up_sync(wholeWarp, firstPage, 1) && lane > 0) {
            while (common < comparable && table[common] == table[common - p.pagesPerSequence]) ++common;
        }

        unsigned starts = __ballot_sync(wholeWarp, common == 0);
        if (starts == wholeWarp) return;
        const auto lanesSinceStart = [&] { return __clz(static_cast<int>(starts << (warpLanes - 1 - lane))); };
        starts = __ballot_sync(wholeWarp, lanesSinceStart() % longestRun == 0);
        const unsigned later = starts >> lane >> 1;
        span.before = lanesSinceStart();
        span.after = later != 0 ? __ffs(static_cast<int>(later)) - 1 : warpLanes - 1 - lane;
        const int others = span.before + span.after;
        for (int other = 1; other < longestRun; ++other) {
            const int pages = __shfl_sync(wholeWarp, common, lane - span.before + other);
            if (other <= others) span.commonPages = other == 1 ? pages : min(span.commonPages, pages);
        }
    }

    __device__ static int sumUpToLane(int value) {
#pragma unroll
        for (int distance = 1; distance < warpLanes; distance *= 2) {
            const int earlier = __shfl_up_sync(wholeWarp, value, distance);
            if (laneIndex() >= distance) value += earlier;
        }
        return value;
    }

    __device__ int spanAt(int step, int low, int high) const {
        while (high - low > 1) {
            const int middle = (low + high) / 2;
            (spans_[middle].firstStep <= step ? low : high) = middle;
        }
        return low;
    }

    Span spans_[Slice::mostSequences + 1];
    int stepsOfChunk_[Slice::mostSequences / warpLanes];
};

}  // namespace keel::kernels::stream
