#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "Compute/ThreadPool.h"
#include "Kernels/Attention/Attention.h"
#include "Kernels/Attention/Fp8Cache.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Attention/AttentionCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/HeadRotation-inl.h"
#include "Kernels/Cpu/RunningAttention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

void rotary(ThreadPool& threads, const RotaryProblem& problem) {
    const std::int64_t width = std::int64_t{problem.heads} * problem.headSize;
    threads.forRows(problem.rows, width, [&](std::int64_t row) {
        const Rotation rotation{problem.rotation, problem.headSize, problem.positions[row]};
        for (std::int64_t start = row * width; start < (row + 1) * width; start += problem.headSize) {
            rotation.copy(Source{problem.x, problem.type} + start, Destination{problem.y, problem.type} + start);
        }
    });
}

constexpr int padding = -1;

/// The sequence that owns a row, or `padding`.
int sequenceOf(const AttentionProblem& problem, std::int64_t row) {
    const std::int32_t* const offsets = problem.offsets;
    const std::int64_t sequence =
        offsets != nullptr ? std::upper_bound(offsets, offsets + problem.sequences + 1, row) - offsets - 1 : row;
    const bool live = sequence >= 0 && sequence < problem.sequences && problem.isLive(problem.positions[row]);
    return live ? static_cast<int>(sequence) : padding;
}

std::int32_t pageOf(const AttentionProblem& problem, int sequence, std::int32_t position) {
    return problem.pageTable[std::int64_t{sequence} * problem.pagesPerSequence + position / pageTokens];
}

void storeFp8(const float* head, int size, std::uint8_t* codes, std::uint8_t& scaleByte) {
    std::uint32_t largest = 0;
    for (int e = 0; e < size; ++e) largest = std::max(largest, magnitudeBits(head[e]));
    const Fp8HeadScale scale = Fp8HeadScale::fitting(largest);
    for (int e = 0; e < size; ++e) codes[e] = encodeFp8(head[e] * scale.inverse());
    scaleByte = static_cast<std::uint8_t>(scale.biasedExponent);
}

/// The first tokens of one head in a page of an FP8 cache.
void widenFp8(const std::uint8_t* codes, const std::uint8_t* scales, int size, int tokens, Destination to) {
    const hn::Rebind<std::int16_t, Floats> shorts;
    for (std::int64_t token = 0; token < tokens; ++token) {
        const Vector scale = splat(Fp8HeadScale{scales[token]}.value() * 0x1p8F);
        // The last vector may reach past the token, but not past the page's scales.
        forVectors(size, [&](std::int64_t i, int count) {
            const auto* const from = reinterpret_cast<const std::int8_t*>(codes) + token * size + i;
            const auto extended = hn::PromoteTo(shorts, hn::LoadU(hn::Rebind<std::int8_t, Floats>{}, from));
            // With a zero bit put ahead of its exponent, a code is the fp16 of its value over 2^8.
            const auto halves = hn::AndNot(hn::Set(shorts, 0x4000), hn::ShiftLeft<7>(extended));
            const Vector values = hn::PromoteTo(floats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>{}, halves));
            to.store(values * scale, token * size + i, count);
        });
    }
}

/// Stores a row's queries in scratch and its keys and values in the KV cache, or zeroes its result if it is padding.
void storeRow(const AttentionProblem& problem, std::int64_t row) {
    const std::int64_t size = problem.headSize;
    const std::int64_t width = problem.heads * size;
    const int sequence = sequenceOf(problem, row);
    if (sequence == padding) {
        std::memset((Destination{problem.y, problem.type} + row * width).data, 0, width * sizeOf(problem.type));
        return;
    }

    const std::int32_t position = problem.positions[row];
    const std::int32_t page = pageOf(problem, sequence, position);
    const Source qkv = Source{problem.qkv, problem.type} + row * (width + 2 * size * problem.kvHeads);
    const Rotation rotation{problem.rotation, problem.headSize, position, problem.isLong(row)};
    const auto prepare = [&](int head, Destination to) {
        float room[maxHeadSize];
        const Source from = normalized(qkv + head * size, size, problem.normOf(head), room);
        head < problem.heads + problem.kvHeads ? rotation.copy(from, to, head < problem.heads)
                                               : copyElements(from, to, size);
    };
    for (int head = 0; head < problem.heads; ++head) {
        prepare(head, Destination{problem.queries, problem.type} + (row * width + head * size));
    }
    if (problem.isStored || !problem.hasPage(page)) return;
    const int token = position % pageTokens;
    for (int head = 0; head < 2 * problem.kvHeads; ++head) {
        const int part = head / problem.kvHeads;
        const int kvHead = head % problem.kvHeads;
        const std::int64_t index = problem.cacheIndex(page, part, kvHead, token);
        if (problem.cachesFp8()) {
            float unrounded[maxHeadSize];
            prepare(problem.heads + head, {unrounded, DType::F32});
            std::uint8_t* const codes = static_cast<std::uint8_t*>(problem.cache) + index;
            storeFp8(unrounded, problem.headSize, codes, codes[problem.codesToScale(part, kvHead, token)]);
        } else {
            prepare(problem.heads + head, Destination{problem.cache, problem.type} + index);
        }
    }
}

struct Workspace {
    RunningAttention running;
    hwy::bfloat16_t widened[2][pageTokens * maxHeadSize];  ///< The keys and the values of an FP8 page.
};

/// Queries of one sequence that share a key head, and the pages of the cache that they see.
///
/// A key head's queries are numbered by row, and then by head within its group.
class QueryBlock {
public:
    QueryBlock(const AttentionProblem& problem, Workspace& workspace, int sequence, int kvHead, std::int64_t first,
               int count)
        : problem_(problem),
          workspace_(workspace),
          sequence_(sequence),
          kvHead_(kvHead),
          first_(first),
          count_(count) {}

    void attend() {
        running_.begin(problem_.headSize, problem_.scale, problem_.tanhScale);
        for (int query = 0; query < count_; ++query) {
            running_.loadQuery(query, Source{problem_.queries, problem_.type} + indexOf(query));
            positions_[query] = problem_.positions[rowOf(query)];
        }
        int top = 0;  // The queries from top to bottom see some of the page.
        int bottom = 0;
        for (int page = problem_.windowStart(positions_[0]) / pageTokens; page <= positions_[count_ - 1] / pageTokens;
             ++page) {
            const std::int32_t start = page * pageTokens;
            loadPage(pageOf(problem_, sequence_, start), seenBy(count_ - 1, start).end);
            while (seenBy(top, start).end == 0) ++top;
            while (bottom < count_ && seenBy(bottom, start).begin < pageTokens) ++bottom;
            for (int query = top; query < bottom; query += tileRows) {
                attendToPage(query, std::min(tileRows, bottom - query), start);
            }
        }
        const Source sinks{problem_.sinks, problem_.type};
        for (int query = 0; query < count_; ++query) {
            if (sinks) running_.addSink(query, sinks[headOf(query)]);
            running_.storeResult(query, Destination{problem_.y, problem_.type} + indexOf(query));
        }
    }

private:
    std::int64_t rowOf(int query) const { return (first_ + query) / group_; }
    std::int64_t headOf(int query) const { return kvHead_ * group_ + (first_ + query) % group_; }

    /// Where a query lies in `queries`, and its result in `y`.
    std::int64_t indexOf(int query) const {
        return (rowOf(query) * problem_.heads + headOf(query)) * problem_.headSize;
    }

    /// A query's window, within the page that has this start.
    RunningAttention::Span seenBy(int query, std::int32_t start) const {
        return {std::clamp(problem_.windowStart(positions_[query]) - start, 0, pageTokens),
                std::clamp(positions_[query] - start + 1, 0, pageTokens)};
    }

    void loadPage(std::int32_t page, int tokens) {
        if (!problem_.hasPage(page)) {
            static constexpr float zeros[maxHeadSize]{};
            return running_.loadPage({zeros, problem_.type}, {zeros, problem_.type}, 0, tokens);
        }
        const auto cached = [&](int part) {
            const std::int64_t index = problem_.cacheIndex(page, part, kvHead_, 0);
            if (!problem_.cachesFp8()) return Source{problem_.cache, problem_.type} + index;
            const std::uint8_t* const codes = static_cast<const std::uint8_t*>(problem_.cache) + index;
            widenFp8(codes, codes + problem_.codesToScale(part, kvHead_, 0), problem_.headSize, tokens,
                     {workspace_.widened[part], DType::BF16});
            return Source{workspace_.widened[part], DType::BF16};
        };
        running_.loadPage(cached(0), cached(1), problem_.headSize, tokens);
    }

    void attendToPage(int top, int rows, std::int32_t start) {
        const auto beginOf = [&](int row) { return row < rows ? seenBy(top + row, start).begin : pageTokens; };
        const auto endOf = [&](int row) { return seenBy(top + row, start).end; };
        running_.score(top, rows, {beginOf(0), endOf(rows - 1)});
        for (int row = 0; row < rows; ++row) running_.weigh(top, row, seenBy(top + row, start));

        // A zero weight would not hide another token's infinity, so each value goes only to the rows that see it.
        for (int token = beginOf(0), first = 0, last = 0; token < endOf(rows - 1);) {
            while (endOf(first) <= token) ++first;
            while (beginOf(last) <= token) ++last;
            const int next = std::min(endOf(first), beginOf(last));
            if (first < last) running_.sumValues(top, first, last - first, {token, next});
            token = next;
        }
    }

    const AttentionProblem& problem_;
    Workspace& workspace_;
    RunningAttention& running_ = workspace_.running;
    int sequence_;
    int kvHead_;
    std::int64_t first_;
    int count_;
    std::int64_t group_ = problem_.heads / problem_.kvHeads;
    std::int32_t positions_[RunningAttention::mostQueries];
};

/// A larger block shares the unpacking of each page among more queries, and a smaller one keeps more threads busy.
std::int64_t queriesPerBlock(const AttentionProblem& problem, int threads) {
    constexpr int grain = 4 * tileRows;
    const std::int64_t rows = std::max(problem.offsetOf(problem.sequences), 1);
    const std::int64_t perThread = ceilDiv(rows * problem.heads, threads);
    const std::int64_t wanted = perThread < grain ? perThread : roundUp(ceilDiv(perThread, 4), grain);
    return std::min<std::int64_t>(wanted, RunningAttention::mostQueries);
}

/// Some of the queries of one sequence and key head, which may hold padding.
void attendRuns(const AttentionProblem& problem, Workspace& workspace, int sequence, int kvHead, std::int64_t begin,
                std::int64_t end) {
    const std::int64_t group = problem.heads / problem.kvHeads;
    const auto positionOf = [&](std::int64_t query) { return problem.positions[query / group]; };
    for (std::int64_t first = begin, next = first + 1; first < end; first = next++) {
        if (!problem.isLive(positionOf(first))) continue;
        // A block relies on its positions never falling.
        while (next < end && problem.isLive(positionOf(next)) && positionOf(next) >= positionOf(next - 1)) ++next;
        QueryBlock{problem, workspace, sequence, kvHead, first, static_cast<int>(next - first)}.attend();
    }
}

void attention(ThreadPool& threads, const AttentionProblem& problem) {
    if (problem.rows == 0) return;
    const std::int64_t rowWidth = std::int64_t{problem.heads + 2 * problem.kvHeads} * problem.headSize;
    threads.forRows(problem.rows, rowWidth, [&](std::int64_t row) { storeRow(problem, row); });

    // No block holds two sequences, so that many short ones spread over the threads. Each adds at most one partial
    // block.
    const std::int64_t group = problem.heads / problem.kvHeads;
    const std::int64_t blockQueries = queriesPerBlock(problem, threads.size());
    const auto firstQueryOf = [&](int sequence) { return problem.offsetOf(sequence) * group; };
    const auto firstBlockOf = [&](int sequence) { return firstQueryOf(sequence) / blockQueries + sequence; };
    const std::int64_t blocks = firstBlockOf(problem.sequences);
    threads.forEach(blocks * problem.kvHeads, [&](std::int64_t task, int thread) {
        const std::int64_t block = blocks - 1 - task / problem.kvHeads;  // Late rows see the most keys, so start there.
        int sequence = 0;
        for (int high = problem.sequences; high - sequence > 1;) {
            const int middle = std::midpoint(sequence, high);
            (firstBlockOf(middle) <= block ? sequence : high) = middle;
        }
        if (block < firstBlockOf(sequence)) return;
        const std::int64_t begin = firstQueryOf(sequence) + (block - firstBlockOf(sequence)) * blockQueries;
        attendRuns(problem, threads.workspace<Workspace>(thread), sequence, static_cast<int>(task % problem.kvHeads),
                   begin, std::min(begin + blockQueries, firstQueryOf(sequence + 1)));
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const RotaryProblem& problem) {
    KEEL_DISPATCH(rotary)(threads, problem);
}

void keel::kernels::launch(ThreadPool& threads, const AttentionProblem& problem) {
    KEEL_DISPATCH(attention)(threads, problem);
}
#endif
