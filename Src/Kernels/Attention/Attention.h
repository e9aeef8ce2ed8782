#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Tokens in a page of the KV cache, which is laid out as [page][key or value][head][token][element]. In FP8
/// (Fp8Cache.h), a page's scales follow all of its codes, in the same order.
inline constexpr int pageTokens = 64;
inline constexpr int maxHeadSize = 512;

/// The angle of a rotary pair in half turns, within [-1, 1). Frequencies are turns per position in 0.64 fixed point,
/// so the product wraps at whole turns and is as exact at position 100,000 as at 1.
KEEL_HOST_DEVICE inline float rotaryHalfTurns(std::int32_t position, std::uint64_t frequency) {
    return static_cast<float>(static_cast<std::int32_t>(frequency * static_cast<std::uint64_t>(position) >> 32)) *
           0x1p-31F;
}

/// Rotary embedding (RoPE): rotates elements i and i + headSize / 2 of every head by the angle of the row's position.
struct RotaryProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    int heads = 0;
    int headSize = 0;
    float magnitude = 1;      ///< Of the sines and cosines.
    const void* x = nullptr;  ///< [rows, heads, headSize]
    const std::int32_t* positions = nullptr;
    const std::uint64_t* frequencies = nullptr;  ///< [headSize / 2]
    void* y = nullptr;
};

/// An RMS norm of each head.
struct HeadNorm {
    const void* gain = nullptr;  ///< [headSize], or null for no norm.
    float gainOffset = 0;
    float epsilon = 0;
};

/// Causal grouped-query attention (GQA) on a paged KV cache. It normalizes and rotates each row's query and key, stores
/// the key and value in the cache at the row's position, and attends to the window that ends there. What the cache
/// holds past that position, or in pages wholly before the windows of a sequence's rows, has no effect.
///
/// A row whose position is negative, or beyond the page table, is padding: it leaves the cache alone and gives zeros. A
/// page that the cache lacks is not written, and reads as zeros. With offsets, all rows are stored before any attends.
struct AttentionProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    int sequences = 0;
    int heads = 0;
    int kvHeads = 0;
    int headSize = 0;
    int pagesPerSequence = 0;
    std::int32_t pages = INT32_MAX;   ///< In the cache.
    std::int32_t window = INT32_MAX;  ///< The most keys that a row sees.
    float scale = 1;
    Quantization quantization = Quantization::None;  ///< Of the cache: None or Fp8.
    const void* qkv = nullptr;                       ///< [rows, heads + 2 * kvHeads, headSize]
    const std::int32_t* positions = nullptr;
    /// [sequences + 1]: sequence s owns rows offsets[s] to offsets[s + 1], at consecutive positions, and rows past the
    /// last are padding. Null when decoding, where row s is the one row of sequence s.
    const std::int32_t* offsets = nullptr;
    const std::int32_t* pageTable = nullptr;     ///< [at least sequences, pagesPerSequence]
    const std::uint64_t* frequencies = nullptr;  ///< Null for no rotation.
    HeadNorm queryNorm;                          ///< There are both of these norms or neither.
    HeadNorm keyNorm;
    void* cache = nullptr;
    void* y = nullptr;  ///< [rows, heads, headSize]

    /// Scratch for the rotated queries, shaped like y. Not needed where CUDA splits keys.
    void* queries = nullptr;

    // Only for CUDA. AttentionPlan.h sets the numbers, and sizes the memory.

    int splits = 0;                     ///< Of each row's keys, if the split-KV kernel decodes.
    int shortRows = 0;                  ///< The stream-K kernel takes sequences of up to this many rows,
    int streamBlocks = 0;               ///< with this many blocks,
    int streamQueries = 0;              ///< which take up to this many queries of a key head at a time.
    float* partials = nullptr;          ///< Scratch for the results of blocks that share a row's keys.
    std::uint32_t* arrivals = nullptr;  ///< Counts those blocks. Zero before and after.

    KEEL_HOST_DEVICE bool cachesFp8() const { return quantization == Quantization::Fp8; }
    /// The elements of an FP8 cache are bytes.
    KEEL_HOST_DEVICE std::int64_t elementsPerPage() const {
        return std::int64_t{2} * kvHeads * pageTokens * (headSize + (cachesFp8() ? 1 : 0));
    }
    /// Where a token's key (part 0) or value (part 1) starts in the cache, in elements.
    KEEL_HOST_DEVICE std::int64_t cacheIndex(std::int32_t page, int part, int kvHead, int tokenInPage) const {
        return page * elementsPerPage() + ((part * kvHeads + kvHead) * pageTokens + tokenInPage) * headSize;
    }
    /// The bytes from the first FP8 code of a token's key or value to its scale.
    KEEL_HOST_DEVICE int codesToScale(int part, int kvHead, int tokenInPage) const {
        const int place = (part * kvHeads + kvHead) * pageTokens + tokenInPage;
        return (2 * kvHeads * pageTokens - place) * headSize + place;
    }
    KEEL_HOST_DEVICE bool hasPage(std::int32_t page) const {
        return static_cast<std::uint32_t>(page) < static_cast<std::uint32_t>(pages);
    }
    /// Bounded by the rows, so that a bad offset causes no access out of bounds.
    KEEL_HOST_DEVICE std::int32_t offsetOf(int sequence) const {
        const std::int32_t offset = offsets != nullptr ? offsets[sequence] : sequence;
        const auto last = static_cast<std::int32_t>(rows);
        return offset < 0 ? 0 : offset < last ? offset : last;
    }
    KEEL_HOST_DEVICE bool isLive(std::int32_t position) const {
        return position >= 0 && position / pageTokens < pagesPerSequence;
    }
    /// The first key that the row at this position sees.
    KEEL_HOST_DEVICE std::int32_t windowStart(std::int32_t position) const {
        return position < window ? 0 : position - window + 1;
    }
    KEEL_HOST_DEVICE bool normalizesHeads() const { return queryNorm.gain != nullptr; }
};

void launch(const CudaQueue& queue, const RotaryProblem& problem);
void launch(ThreadPool& threads, const RotaryProblem& problem);
void launch(const CudaQueue& queue, const AttentionProblem& problem);
void launch(ThreadPool& threads, const AttentionProblem& problem);

}  // namespace keel::kernels
