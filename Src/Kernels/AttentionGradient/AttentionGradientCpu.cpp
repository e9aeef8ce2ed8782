#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numbers>

#include "Compute/ThreadPool.h"
#include "Kernels/AttentionGradient/AttentionGradient.h"
#include "Kernels/Bidirectional/RowBlocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/AttentionGradient/AttentionGradientCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/RunningAttention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;
using namespace kernels::bidirectional;
using Problem = AttentionGradientProblem;

constexpr int mostBlockRows = 16 * tileRows;
/// The widest heads fit only half as many rows.
constexpr int blockFloats = mostBlockRows * maxHeadSize / 2;

/// One of a side's two factors, and the gradient of that factor.
struct Factor {
    float own[blockFloats];
    float gradient[blockFloats];
    float otherByRow[pageTokens * maxHeadSize];     ///< Micropanels of the other side's rows, a head deep.
    float otherByColumn[pageTokens * maxHeadSize];  ///< Micropanels of their columns, a page deep.
    float products[tileRows][pageTokens];
};

struct Workspace {
    Factor ofScores;   ///< Its products are scores, and then weights.
    Factor ofWeights;  ///< Its products are the gradients of the weights, and then of the scores.
    float terms[mostBlockRows + pageTokens];  ///< What each distance adds to a score: a bias, or minus infinity.
};

/// Some rows of one side and one head, which meet the other side a page at a time.
class Block {
public:
    Block(const Problem& p, Side side, Workspace& workspace, int head, Rows own, std::int64_t share)
        : p_(p), side_(side), w_(workspace), head_(head), own_(own), share_(share) {}

    void run(Rows sequence) {
        loadOwn(w_.ofScores, p_.scoreFactor(side_, head_), isCapped_ ? p_.forward.tanhScale : baseTwoScale_);
        loadOwn(w_.ofWeights, p_.weightFactor(side_, head_), 1);
        const Rows met = rowsInReach(walk_, own_, sequence);
        for (int i = 0; i < p_.headsMet(side_); ++i) {
            for (std::int64_t first = met.begin; first < met.end; first += pageTokens)
                meet(p_.firstHeadMet(side_, head_) + i, {first, std::min(met.end, first + pageTokens)});
        }
        store(w_.ofScores, p_.scoreFactor(side_, head_), p_.productScale());
        if (side_ == Side::Keys) store(w_.ofWeights, p_.weightFactor(side_, head_), 1);
    }

private:
    Source rowOf(HeadColumns columns, std::int64_t row) const {
        return Source{columns.matrix, p_.forward.type} + columns.indexOf(row);
    }

    void loadOwn(Factor& factor, HeadColumns columns, float scale) const {
        for (int row = 0; row < rows_; ++row) {
            const Source from = rowOf(columns, own_.begin + row);
            forVectors(size_, [&](std::int64_t i, int count) {
                storeVector(from.load(i, count) * splat(scale), factor.own + row * stride_ + i);
            });
        }
        std::fill_n(factor.gradient, rows_ * stride_, 0.0F);
    }

    void loadOther(Factor& factor, HeadColumns columns, Rows page, bool hasGradient) const {
        const auto tokens = static_cast<int>(page.end - page.begin);
        for (int token = 0; token < tokens; token += micropanelWidth) {
            packTransposed(rowOf(columns, page.begin + token), columns.width, tokens - token, size_,
                           factor.otherByRow + token * stride_);
        }
        for (int column = 0; hasGradient && column < size_; column += micropanelWidth) {
            packAsIs(rowOf(columns, page.begin) + column, columns.width, size_ - column, tokens,
                     factor.otherByColumn + column * std::int64_t{pageTokens});
        }
    }

    /// `distance` is that of the page's first row from the block's last.
    void fillTerms(int queryHead, int distance) const {
        const Source bias{p_.forward.distanceBias, p_.forward.type};
        for (int i = 0; i < rows_ - 1 + pageTokens; ++i) {
            const int ofKey = side_ == Side::Queries ? distance + i : -(distance + i);
            const float term = bias ? bias[p_.forward.biasRow(ofKey) * std::int64_t{p_.forward.heads} + queryHead] : 0;
            w_.terms[i] = p_.forward.reaches(ofKey) ? term * std::numbers::log2e_v<float> : -infinity;
        }
    }

    void meet(int otherHead, Rows page) const {
        const bool ownsKeys = side_ == Side::Keys;
        const int queryHead = ownsKeys ? otherHead : head_;
        const auto tokens = static_cast<int>(page.end - page.begin);
        const auto distance = static_cast<int>(page.begin - own_.begin);
        loadOther(w_.ofScores, p_.scoreFactor(otherThan(side_), otherHead), page, true);
        loadOther(w_.ofWeights, p_.weightFactor(otherThan(side_), otherHead), page, ownsKeys);
        fillTerms(queryHead, distance - (rows_ - 1));
        for (int top = 0; top < rows_; top += tileRows) {
            const int rows = std::min(tileRows, rows_ - top);
            if (distance - (top + rows - 1) > walk_.keysAfter || distance + (tokens - 1) - top < -walk_.keysBefore)
                continue;
            multiply(w_.ofScores, top, rows, tokens);
            multiply(w_.ofWeights, top, rows, tokens);
            for (int row = 0; row < rows; ++row) {
                const std::int64_t query = ownsKeys ? page.begin : own_.begin + top + row;
                weigh(top, row, tokens, p_.forward.statisticIndex(query, queryHead));
                if (!ownsKeys && p_.dBias != nullptr) addToBias(row, tokens, distance - top - row);
            }
            accumulate(w_.ofScores, w_.ofWeights.products[0], top, rows, tokens);
            if (ownsKeys) accumulate(w_.ofWeights, w_.ofScores.products[0], top, rows, tokens);
        }
    }

    void multiply(Factor& factor, int top, int rows, int tokens) const {
        for (int token = 0; token < tokens; token += micropanelWidth) {
            multiplyTile({factor.own + top * stride_, stride_, factor.otherByRow + token * stride_, size_,
                          factor.products[0] + token, pageTokens, false},
                         rows);
        }
    }

    /// `statistic` is the index for the row's query, or for the page's first.
    void weigh(int top, int row, int tokens, std::int64_t statistic) const {
        float* const weights = w_.ofScores.products[row];
        float* const gradients = w_.ofWeights.products[row];
        const float* const terms = w_.terms + (rows_ - 1 - top - row);
        forVectors(tokens, [&](std::int64_t i, int count) {
            const auto ofQuery = [&](const float* values) {
                return side_ == Side::Queries ? splat(values[statistic])
                                              : Source{values + statistic, DType::F32}.load(i, count);
            };
            Vector score = loadVector(weights + i);
            Vector gradient = loadVector(gradients + i) - ofQuery(p_.deltas);
            if (isCapped_) {
                const Vector squashed = activate(Activation::Tanh, score);
                score = squashed * splat(baseTwoScale_);
                gradient *= hn::NegMulAdd(squashed, squashed, splat(1));
            }
            const Vector weight = powerOfTwo(score + loadVector(terms + i) - ofQuery(p_.forward.logSumExp));
            storeVector(weight, weights + i);
            storeVector(weight * gradient, gradients + i);
        });
    }

    void addToBias(int row, int tokens, int distance) const {
        for (int i = 0; i < tokens; ++i)
            p_.dBias[p_.dBiasIndex(share_, p_.forward.biasRow(distance + i), head_)] += w_.ofWeights.products[row][i];
    }

    void accumulate(Factor& factor, const float* left, int top, int rows, int tokens) const {
        for (std::int64_t column = 0; column < size_; column += micropanelWidth) {
            multiplyTile({left, pageTokens, factor.otherByColumn + column * pageTokens, tokens,
                          factor.gradient + top * stride_ + column, stride_, true},
                         rows);
        }
    }

    void store(const Factor& factor, HeadColumns columns, float scale) const {
        for (int row = 0; row < rows_; ++row) {
            const Destination to = Destination{p_.dqkv, p_.forward.type} + columns.indexOf(own_.begin + row);
            forVectors(size_, [&](std::int64_t i, int count) {
                to.store(loadVector(factor.gradient + row * stride_ + i) * splat(scale), i, count);
            });
        }
    }

    const Problem& p_;
    Side side_;
    Workspace& w_;
    int head_;
    Rows own_;
    std::int64_t share_;
    BidirectionalProblem walk_ = p_.walkOf(side_);
    int rows_ = static_cast<int>(own_.end - own_.begin);
    bool isCapped_ = p_.forward.tanhScale != 0;
    float baseTwoScale_ = p_.forward.scale * std::numbers::log2e_v<float>;
    int size_ = p_.forward.headSize;
    std::int64_t stride_ = roundUp(size_, micropanelWidth);
};

void findDeltas(const Problem& p, std::int64_t row) {
    const BidirectionalProblem& f = p.forward;
    for (int head = 0; head < f.heads; ++head) {
        const Source y = Source{f.y, f.type} + f.yIndex(row, head);
        const Source dy = Source{p.dy, f.type} + f.yIndex(row, head);
        p.deltas[f.statisticIndex(row, head)] =
            sumOver(f.headSize, [&](std::int64_t i, int count) { return y.load(i, count) * dy.load(i, count); });
    }
}

void findSinkGradients(const Problem& p, std::int64_t live) {
    const BidirectionalProblem& f = p.forward;
    for (int head = 0; head < f.heads; ++head) {
        const float sink = Source{f.sinks, f.type}[head] * std::numbers::log2e_v<float>;
        double sum = 0;
        for (std::int64_t i = f.statisticIndex(0, head); i < f.statisticIndex(live, head); ++i)
            sum -= std::exp2(sink - f.logSumExp[i]) * p.deltas[i];
        p.dSinks[head] = static_cast<float>(sum);
    }
}

void runSide(ThreadPool& threads, const Problem& p, Side side, std::int64_t live) {
    const BidirectionalProblem walk = p.walkOf(side);
    const int blockRows = walk.headSize <= maxHeadSize / 2 ? mostBlockRows : mostBlockRows / 2;
    const bool sumsBias = side == Side::Queries && p.dBias != nullptr;
    const std::int64_t shares = sumsBias ? p.biasShares : ceilDiv(live, blockRows);
    const std::int64_t shareRows = ceilDiv(live, shares);
    threads.forEach(shares * walk.heads, [&](std::int64_t task, int thread) {
        // Under a causal mask, late queries and early keys have the most work, so they go first.
        const std::int64_t share = side == Side::Queries ? shares - 1 - task / walk.heads : task / walk.heads;
        const auto head = static_cast<int>(task % walk.heads);
        forBlocksIn(walk, {share * shareRows, (share + 1) * shareRows}, blockRows, [&](Rows own, Rows sequence) {
            Block{p, side, threads.workspace<Workspace>(thread), head, own, share}.run(sequence);
        });
    });
}

void attentionGradient(ThreadPool& threads, const Problem& p) {
    const BidirectionalProblem& f = p.forward;
    const std::int64_t live = countLiveRows(f);
    if (p.dBias != nullptr) std::fill_n(p.dBias, p.dBiasIndex(p.biasShares, 0, 0), 0.0F);
    threads.forRows(f.rows, f.qkvWidth(), [&](std::int64_t row) {
        if (row < live) return findDeltas(p, row);
        std::memset((Destination{p.dqkv, f.type} + row * f.qkvWidth()).data, 0, f.qkvWidth() * sizeOf(f.type));
    });
    if (p.dSinks != nullptr) findSinkGradients(p, live);
    if (live == 0) return;
    runSide(threads, p, Side::Queries, live);
    runSide(threads, p, Side::Keys, live);
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const AttentionGradientProblem& problem) {
    KEEL_DISPATCH(attentionGradient)(threads, problem);
}
#endif
