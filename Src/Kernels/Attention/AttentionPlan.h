#pragma once

#include <algorithm>
#include <cstdint>

#include "Kernels/Attention/Attention.h"

// Which CUDA kernels serve a problem, and the memory that they need. It goes by capacities, and needs no GPU.
//
// A few rows take one split-KV kernel, which has the least latency: SplitDecode.cu or SplitSpans.cu. Otherwise a first
// kernel stores the rows. Long spans then go to a prefill kernel, and short spans and decoding rows to StreamDecode.cu.
// Heads of 512 have WideHeads.cu for all but Hopper's prefill.
namespace keel::kernels {

constexpr bool usesTensorCores(const AttentionProblem& problem) {
    const int size = problem.headSize;
    return problem.type != DType::F32 && (size == 32 || size == 64 || size == 96 || size == 128 || size == 256);
}

inline constexpr int wideHeadSize = 512;

constexpr bool hasWideHeads(const AttentionProblem& problem) {
    return problem.type != DType::F32 && problem.headSize == wideHeadSize;
}

/// The query heads that share a key head.
KEEL_HOST_DEVICE constexpr int groupOf(const AttentionProblem& problem) {
    return problem.heads / problem.kvHeads;
}

/// A block of a split-KV kernel serves up to this many of them.
inline constexpr int headsPerSplitBlock = 8;

KEEL_HOST_DEVICE constexpr int splitBlocksPerKvHead(const AttentionProblem& problem) {
    return ceilDiv(groupOf(problem), headsPerSplitBlock);
}

/// A warp of any decoding kernel takes keys in aligned runs of this many.
inline constexpr int splitTileKeys = 16;

/// How many splits a history can use. Few keys take one, since merging would cost more than it saves. Once there is a
/// merge, it is quickest for each warp to take a single run of keys.
template <class Integer>
KEEL_HOST_DEVICE constexpr Integer usefulSplits(Integer keys, int headSize) {
    if (headSize > 128) return ceilDiv(keys, headSize == wideHeadSize ? 32 : 64);
    return keys <= (headSize > 64 ? 256 : 384) ? 1 : ceilDiv(keys, 128);
}

/// The most rows, and sequences, in a pass of a split-KV kernel.
inline constexpr int mostSplitRows = 8;

/// One block merges them all.
inline constexpr std::int64_t mostSplits = 64;

/// A split's result for one head: its weighted values, then its largest score and its total weight.
KEEL_HOST_DEVICE constexpr int partialWidth(int headSize) {
    return headSize + 2;
}

/// As many as a warp's registers hold the results of.
KEEL_HOST_DEVICE constexpr int mostStreamQueries(int headSize) {
    return headSize > 128 ? 16 : 32;
}

/// Enough splits for two blocks on every multiprocessor, if a row can use that many.
inline void planSplits(AttentionProblem& p, int multiprocessors) {
    const std::int64_t blocks = std::max<std::int64_t>(p.rows * p.kvHeads * splitBlocksPerKvHead(p), 1);
    const std::int64_t keys =
        std::min(std::int64_t{p.pagesPerSequence} * pageTokens, std::int64_t{p.window} + splitTileKeys - 1);
    const std::int64_t useful = std::min(usefulSplits(keys, p.headSize), mostSplits);
    p.splits = static_cast<int>(std::clamp<std::int64_t>(std::int64_t{2} * multiprocessors / blocks, 1, useful));
}

/// In a pass of up to this many rows, launching a prefill kernel would cost more than it saves.
inline constexpr int rowsWithoutPrefill = 64;

inline void planStream(AttentionProblem& p, int multiprocessors) {
    constexpr int fewQueries = 64;  // So few use more of the card in small units.
    const int most = mostStreamQueries(p.headSize);
    p.shortRows = p.rows <= rowsWithoutPrefill ? rowsWithoutPrefill : std::max(2 * most / groupOf(p), 8);
    p.streamQueries = p.rows * groupOf(p) <= fewQueries ? 8 : most;
    const std::int64_t leastUnits = p.kvHeads * ceilDiv(p.rows * groupOf(p), p.streamQueries);
    const std::int64_t splits = std::min<std::int64_t>(mostSplits, std::int64_t{p.pagesPerSequence} * p.streamQueries);
    p.streamBlocks = static_cast<int>(std::min(std::int64_t{2} * multiprocessors, leastUnits * splits));
}

/// A decoding block takes up to this many of one row's wide heads.
inline constexpr int wideDecodeHeads = 16;

/// The rows that may decode: any of a small pass, and otherwise one of each sequence.
KEEL_HOST_DEVICE constexpr std::int64_t wideDecodeRows(const AttentionProblem& p) {
    return p.rows <= rowsWithoutPrefill ? p.rows : p.sequences;
}

inline void planWide(AttentionProblem& p, int multiprocessors) {
    if (p.rows > rowsWithoutPrefill && p.sequences == 1) return;
    p.shortRows = p.rows <= rowsWithoutPrefill ? rowsWithoutPrefill : 1;
    const std::int64_t blocks = wideDecodeRows(p) * p.kvHeads * ceilDiv(groupOf(p), wideDecodeHeads);
    const std::int64_t keys = std::min<std::int64_t>(std::int64_t{p.pagesPerSequence} * pageTokens, p.window);
    const std::int64_t useful = std::min(usefulSplits(keys, p.headSize), 2 * mostSplits);
    // A batch takes more blocks than run at once, which evens out its lengths.
    const std::int64_t wanted = std::int64_t{p.rows <= mostSplitRows ? 2 : 8} * multiprocessors;
    p.wideSplits = static_cast<int>(std::clamp<std::int64_t>(wanted / blocks, 1, useful));
}

/// Sets the problem's numbers for CUDA.
inline void planForCuda(AttentionProblem& p, int multiprocessors) {
    if (p.rows == 0) return;
    if (hasWideHeads(p)) return planWide(p, multiprocessors);
    if (!usesTensorCores(p)) return;
    if (std::max<std::int64_t>(p.rows, p.sequences) <= mostSplitRows) return planSplits(p, multiprocessors);
    // A lone sequence of more rows is taken to be a prompt.
    if (p.sequences > 1 || p.rows <= rowsWithoutPrefill) planStream(p, multiprocessors);
}

inline std::int64_t partialFloats(const AttentionProblem& p) {
    if (p.wideSplits > 1) return wideDecodeRows(p) * p.heads * p.wideSplits * partialWidth(p.headSize);
    const std::int64_t results =
        p.splits > 1 ? p.rows * p.heads * p.splits : std::int64_t{2} * p.streamBlocks * p.streamQueries;
    return results * partialWidth(p.headSize);
}

inline std::int64_t arrivalCounters(const AttentionProblem& p) {
    return p.splits > 1 ? p.rows * p.heads : p.streamBlocks;
}

}  // namespace keel::kernels
