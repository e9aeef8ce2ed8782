// Flash attention on the CPU, shared by the causal and bidirectional kernels. Included once for each target.
#if defined(KEEL_RUNNING_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_RUNNING_ATTENTION_INL_H
#undef KEEL_RUNNING_ATTENTION_INL_H
#else
#define KEEL_RUNNING_ATTENTION_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numbers>

#include "Compute/Arithmetic.h"
#include "Kernels/Attention/Attention.h"
#include "Kernels/Cpu/Math-inl.h"
#include "Kernels/Cpu/PackedGemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

/// Two to a power that is at most zero, far cheaper than exp. It keeps NaN, and what is negligible is zero.
HWY_INLINE Vector powerOfTwo(Vector x) {
    // Adding this rounds to a whole number, and leaves it in the low bits with an exponent's bias.
    const Vector rounder = splat(0x1.8p23F + 127);
    const Vector rounded = x + rounder;
    const Vector fraction = x - (rounded - rounder);
    Vector fit = splat(0.00132647273F);  // Within 1e-7 from -1/2 to 1/2.
    for (const float coefficient : {0.00967151299F, 0.0555073358F, 0.240222424F, 0.693147004F, 1.0F}) {
        fit = hn::MulAdd(fit, fraction, splat(coefficient));
    }
    const Vector whole = hn::BitCast(floats, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>{}, rounded)));
    return hn::IfThenZeroElse(x < splat(-100), fit * whole);
}

/// A block of queries that takes its keys a page at a time, with an online softmax. It is a thread's workspace.
class RunningAttention {
public:
    static constexpr int mostQueries = 24 * tileRows;
    static constexpr int pageTokens = kernels::pageTokens;

    /// The tokens of a page that a query sees.
    struct Span {
        int begin;
        int end;
    };

    /// The scales are as AttentionProblem has them.
    void begin(int headSize, float scale, float tanhScale) {
        size_ = headSize;
        stride_ = roundUp(headSize, micropanelWidth);
        const float baseTwoScale = scale * std::numbers::log2e_v<float>;
        queryScale_ = tanhScale != 0 ? tanhScale : baseTwoScale;
        cap_ = tanhScale != 0 ? baseTwoScale : 0;
    }

    void loadQuery(int query, Source from) {
        forVectors(size_, [&](std::int64_t i, int count) {
            storeVector(from.load(i, count) * splat(queryScale_), queries_ + query * stride_ + i);
        });
        shifts_[query] = std::numeric_limits<float>::lowest();  // Minus infinity, less itself, would be NaN.
        storeVector(splat(0), totals_[query]);
        for (std::int64_t i = 0; i < stride_; i += lanes) storeVector(splat(0), results_ + query * stride_ + i);
    }

    void loadPage(Source keys, Source values, std::int64_t tokenStride, int tokens) {
        // Pages are too short, and packing too scattered, for the hardware prefetcher.
        for (int token = 0; token < tokens; ++token) {
            for (std::size_t offset = 0; offset < keys.elementBytes() * size_; offset += 64) {
                hwy::Prefetch((keys + token * tokenStride).as<std::byte>() + offset);
                hwy::Prefetch((values + token * tokenStride).as<std::byte>() + offset);
            }
        }
        for (int token = 0; token < tokens; token += micropanelWidth) {
            packTransposed(keys + token * tokenStride, tokenStride, tokens - token, size_, keys_ + token * stride_);
        }
        for (int column = 0; column < size_; column += micropanelWidth) {
            packAsIs(values + column, tokenStride, size_ - column, tokens, values_ + column * std::int64_t{pageTokens});
        }
    }

    /// Scores these tokens for a tile: up to tileRows queries, from `top` on.
    void score(int top, int rows, Span tokens) {
        for (int token = tokens.begin / micropanelWidth * micropanelWidth; token < tokens.end;
             token += micropanelWidth) {
            multiplyTile({queries_ + top * stride_, stride_, keys_ + token * stride_, size_, weights_[0] + token,
                          pageTokens, false},
                         rows);
        }
        for (int row = 0; cap_ != 0 && row < rows; ++row) {
            for (int i = tokens.begin / lanes * lanes; i < tokens.end; i += lanes)
                storeVector(activate(Activation::Tanh, loadVector(weights_[row] + i)) * splat(cap_), weights_[row] + i);
        }
    }

    /// Adds to a row's scores, which are in base two. It reads a whole page of addends.
    void addToScores(int row, const float* addends, int tokens) {
        for (int i = 0; i < tokens; i += lanes)
            storeVector(loadVector(weights_[row] + i) + loadVector(addends + i), weights_[row] + i);
    }

    /// Turns a row's scores into weights, and rescales what came before to their largest.
    HWY_INLINE void weigh(int top, int row, Span seen) {
        float* const scores = weights_[row];
        const int query = top + row;
        std::fill_n(scores, seen.begin, -infinity);
        if (const int last = seen.end / lanes * lanes; last < seen.end) {
            storeVector(firstOr(loadVector(scores + last), seen.end - last, -infinity), scores + last);
        }
        const Vector before = splat(shifts_[query]);
        Vector shift = before;
        for (int i = 0; i < seen.end; i += lanes) shift = hn::Max(shift, loadVector(scores + i));
        shift = hn::MaxOfLanes(floats, shift);
        shifts_[query] = hn::GetLane(shift);

        // Rescaling every time costs less than the mispredicted branches that would avoid it.
        const Vector decay = powerOfTwo(before - shift);
        float* const result = results_ + query * stride_;
        for (int i = 0, size = size_; i < size; i += lanes) storeVector(loadVector(result + i) * decay, result + i);
        Vector total = loadVector(totals_[query]) * decay;
        for (int i = 0; i < seen.end; i += lanes) {
            const Vector weights = powerOfTwo(loadVector(scores + i) - shift);
            storeVector(weights, scores + i);
            total += weights;
        }
        storeVector(total, totals_[query]);
    }

    /// Adds these tokens' weighted values to some rows of the tile.
    void sumValues(int top, int firstRow, int rows, Span tokens) {
        for (std::int64_t column = 0; column < size_; column += micropanelWidth) {
            multiplyTile({weights_[firstRow] + tokens.begin, pageTokens,
                          values_ + column * pageTokens + tokens.begin * std::int64_t{micropanelWidth},
                          tokens.end - tokens.begin, results_ + (top + firstRow) * stride_ + column, stride_, true},
                         rows);
        }
    }

    /// After the last page, one more score that has no value.
    void addSink(int query, float sink) {
        totals_[query][0] += std::exp2(sink * std::numbers::log2e_v<float> - shifts_[query]);
    }

    void storeResult(int query, Destination y) const {
        const Vector scale = splat(1 / hn::ReduceSum(floats, loadVector(totals_[query])));
        forVectors(size_, [&](std::int64_t i, int count) {
            y.store(loadVector(results_ + query * stride_ + i) * scale, i, count);
        });
    }

    /// In base two.
    float logSumExp(int query) const {
        return shifts_[query] + std::log2(hn::ReduceSum(floats, loadVector(totals_[query])));
    }

private:
    float queries_[mostQueries * kernels::maxHeadSize];
    float results_[mostQueries * kernels::maxHeadSize];
    float keys_[pageTokens * kernels::maxHeadSize];    ///< Micropanels of tokens, a head deep.
    float values_[pageTokens * kernels::maxHeadSize];  ///< Micropanels of elements, a page deep.
    float weights_[tileRows][pageTokens];
    float totals_[mostQueries][lanes];  ///< Of the weights so far, lane by lane.
    float shifts_[mostQueries];         ///< The largest score so far.
    int size_;
    std::int64_t stride_;
    float queryScale_;
    float cap_;  ///< In base two, or zero for none.
};

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
