#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Kernels/Attention/Heads.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Tokens in a page of the KV cache, which is laid out as [page][key or value][head][token][element]. In FP8
/// (Fp8Cache.h), a page's scales follow all of its codes, in the same order.
inline constexpr int pageTokens = 64;

struct RotaryProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    int heads = 0;
    int headSize = 0;
    HeadRotation rotation;
    const void* x = nullptr;  ///< [rows, heads, headSize]
    const std::int32_t* positions = nullptr;
    void* y = nullptr;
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
    /// If not zero, a score is scale * tanh(tanhScale * q.k). That is a soft cap, whose limit is the scale.
    float tanhScale = 0;
    Quantization quantization = Quantization::None;  ///< Of the cache: None or Fp8.
    const void* qkv = nullptr;                       ///< [rows, heads + 2 * kvHeads, headSize]
    const std::int32_t* positions = nullptr;
    /// [sequences + 1]: sequence s owns rows offsets[s] to offsets[s + 1], at consecutive positions, and rows past the
    /// last are padding. Null when decoding, where row s is the one row of sequence s.
    const std::int32_t* offsets = nullptr;
    const std::int32_t* pageTable = nullptr;  ///< [at least sequences, pagesPerSequence]
    HeadRotation rotation;
    const std::int32_t* areLong = nullptr;  ///< [rows], or null: whether a row takes the rotation's long frequencies.
    HeadNorm queryNorm;                     ///< There are both of these norms or neither.
    HeadNorm keyNorm;
    HeadNorm valueNorm;           ///< Only with the others, and with no `gain`.
    const void* sinks = nullptr;  ///< [heads], or null. Each is one more score in its head's softmax, with no value.
    bool isStored = false;        ///< Whether the cache has the rows' keys and values already.
    void* cache = nullptr;
    void* y = nullptr;  ///< [rows, heads, headSize]

    /// Scratch for the rotated queries, shaped like y. Not needed where CUDA splits keys.
    void* queries = nullptr;

    // Only for CUDA. AttentionPlan.h sets the numbers, and sizes the memory.

    int splits = 0;                     ///< Of each row's keys, if the split-KV kernel decodes.
    int shortRows = 0;                  ///< Longer spans go to a prefill kernel. The stream-K kernel takes the rest
    int streamBlocks = 0;               ///< with this many blocks,
    int streamQueries = 0;              ///< which take up to this many queries of a key head at a time.
    int wideSplits = 0;                 ///< Of each short span's keys, if the heads are wide.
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
    KEEL_HOST_DEVICE bool isLong(std::int64_t row) const { return areLong != nullptr && areLong[row] != 0; }
    /// A row's heads are counted through its queries, keys and values.
    KEEL_HOST_DEVICE HeadNorm normOf(int head) const {
        return head < heads ? queryNorm : head < heads + kvHeads ? keyNorm : valueNorm;
    }
    KEEL_HOST_DEVICE bool normalizesHeads() const { return queryNorm.gain != nullptr; }
};

void launch(const CudaQueue& queue, const RotaryProblem& problem);
void launch(ThreadPool& threads, const RotaryProblem& problem);
void launch(const CudaQueue& queue, const AttentionProblem& problem);
void launch(ThreadPool& threads, const AttentionProblem& problem);

}  // namespace keel::kernels
