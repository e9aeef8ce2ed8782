#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numbers>

#include "Compute/ThreadPool.h"
#include "Kernels/Bidirectional/Bidirectional.h"
#include "Kernels/Bidirectional/RowBlocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Bidirectional/BidirectionalCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/RunningAttention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels::bidirectional;
using Problem = kernels::BidirectionalProblem;

/// What its distance adds to each score of a block of queries against a page of keys: a bias, or minus infinity.
class DistanceTerms {
public:
    /// `distance` is that of the first key from the first query.
    void fill(const Problem& p, int head, int queries, int distance) {
        const Source bias{p.distanceBias, p.type};
        lastQuery_ = queries - 1;
        for (int i = 0; i < lastQuery_ + RunningAttention::pageTokens; ++i) {
            const int own = distance - lastQuery_ + i;
            const float term = bias ? bias[p.biasRow(own) * std::int64_t{p.heads} + head] : 0;
            terms_[i] = p.reaches(own) ? term * std::numbers::log2e_v<float> : -infinity;
        }
    }

    const float* of(int query) const { return terms_ + lastQuery_ - query; }

private:
    int lastQuery_ = 0;
    float terms_[RunningAttention::mostQueries + RunningAttention::pageTokens];
};

void attend(const Problem& p, RunningAttention& block, int head, Rows queries, Rows sequence) {
    const auto partOf = [&](std::int64_t row, Problem::Part part) {
        return Source{p.qkv, p.type} + p.qkvIndex(row, part, head);
    };
    const auto count = static_cast<int>(queries.end - queries.begin);
    const Rows keys = rowsInReach(p, queries, sequence);
    const bool dependsOnDistance = p.dependsOnDistance();
    DistanceTerms terms;
    block.begin(p.headSize, p.scale, p.tanhScale);
    for (int i = 0; i < count; ++i) block.loadQuery(i, partOf(queries.begin + i, Problem::Query));
    for (std::int64_t key = keys.begin; key < keys.end; key += RunningAttention::pageTokens) {
        const auto tokens = static_cast<int>(std::min<std::int64_t>(RunningAttention::pageTokens, keys.end - key));
        block.loadPage(partOf(key, Problem::Key), partOf(key, Problem::Value), p.qkvWidth(), tokens);
        const auto distance = static_cast<int>(key - queries.begin);
        if (dependsOnDistance) terms.fill(p, head, count, distance);
        for (int top = 0; top < count; top += tileRows) {
            const int rows = std::min(tileRows, count - top);
            if (distance - (top + rows - 1) > p.keysAfter || distance + (tokens - 1) - top < -p.keysBefore) continue;
            block.score(top, rows, {0, tokens});
            for (int row = 0; dependsOnDistance && row < rows; ++row)
                block.addToScores(row, terms.of(top + row), tokens);
            for (int row = 0; row < rows; ++row) block.weigh(top, row, {0, tokens});
            block.sumValues(top, 0, rows, {0, tokens});
        }
    }
    for (int i = 0; i < count; ++i) {
        if (const Source sinks{p.sinks, p.type}; sinks) block.addSink(i, sinks[head]);
        block.storeResult(i, Destination{p.y, p.type} + p.yIndex(queries.begin + i, head));
        if (p.logSumExp != nullptr) p.logSumExp[p.statisticIndex(queries.begin + i, head)] = block.logSumExp(i);
    }
}

void bidirectional(ThreadPool& threads, const Problem& p) {
    const std::int64_t live = countLiveRows(p);
    threads.forRows(p.rows - live, p.yWidth(), [&](std::int64_t row) {
        std::memset((Destination{p.y, p.type} + p.yIndex(live + row, 0)).data, 0, p.yWidth() * sizeOf(p.type));
    });
    if (live == 0) return;

    // A larger block shares the unpacking of each page among more queries, and a smaller one keeps more threads busy.
    const std::int64_t blockRows = std::min<std::int64_t>(
        roundUp(ceilDiv(live * p.heads, 4 * threads.size()), 4 * tileRows), RunningAttention::mostQueries);
    threads.forEach(ceilDiv(live, blockRows) * p.heads, [&](std::int64_t task, int thread) {
        const std::int64_t first = task / p.heads * blockRows;
        forBlocksIn(p, {first, first + blockRows}, blockRows, [&](Rows queries, Rows sequence) {
            attend(p, threads.workspace<RunningAttention>(thread), static_cast<int>(task % p.heads), queries, sequence);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const BidirectionalProblem& problem) {
    KEEL_DISPATCH(bidirectional)(threads, problem);
}
#endif
