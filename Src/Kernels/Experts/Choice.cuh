#pragma once

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/Experts/Experts.h"
#include "Kernels/Ranking.h"

// A warp routes one row, and each of its first lanes takes the choice whose rank is its index. Scores are read past L1,
// which a kernel that has not waited cannot trust.
namespace keel::kernels {

struct Choice {
    int expert = 0;        ///< A lane past the last rank gets expert zero.
    float likelihood = 0;  ///< By the row's softmax.

    template <class T>
    __device__ float share(const RoutingProblem& p) const {
        return likelihood * (p.shareScales != nullptr ? loadElement<T>(p.shareScales, expert) : 1);
    }
};

template <bool Weighs, int PerLane>
__device__ Choice chooseAmong(const RoutingProblem& p, const float* all) {
    const auto expertAt = [](int i) { return i * warpLanes + laneIndex(); };
    float scores[PerLane];
    std::uint32_t orders[PerLane];
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
        scores[i] = __ldcg(all + min(expertAt(i), p.experts - 1));
        orders[i] = expertAt(i) < p.experts ? orderOf(scores[i]) : 0;
    }
    int own = 0;
    std::uint32_t ownOrder = 0;
#pragma unroll 1
    for (int rank = 0; rank < p.chosen; ++rank) {
        std::uint32_t highest = 0;
#pragma unroll
        for (const std::uint32_t order : orders) highest = max(highest, order);
        highest = __reduce_max_sync(wholeWarp, highest);
        int first = mostExperts;
#pragma unroll
        for (int i = PerLane - 1; i >= 0; --i) first = orders[i] == highest ? expertAt(i) : first;
        first = __reduce_min_sync(wholeWarp, first);
#pragma unroll
        for (int i = 0; i < PerLane; ++i) orders[i] = expertAt(i) == first ? 0 : orders[i];
        own = rank == laneIndex() ? first : own;
        ownOrder = rank == laneIndex() ? highest : ownOrder;
    }

    if (!Weighs) return {own};

    // The inverse of orderOf, since a second load would queue behind weights.
    const float score = __uint_as_float(ownOrder ^ (ownOrder >> 31 != 0 ? 0x80000000U : 0xffffffffU));
    const float highest = __shfl_sync(wholeWarp, score, 0);
    const float weight = expf(score - highest);
    float sum = p.normalizesChosen && laneIndex() < p.chosen ? weight : 0;
#pragma unroll
    for (int i = 0; !p.normalizesChosen && i < PerLane; ++i)
        sum += expertAt(i) < p.experts ? expf(scores[i] - highest) : 0;
    return {own, weight / reduceLanes(sum, Sum{})};
}

/// The lane's choice. Unless it `Weighs`, that has only an expert.
template <bool Weighs = true>
__device__ Choice choose(const RoutingProblem& p, std::int64_t row) {
    const float* const scores = p.scores + row * p.experts;
    if (p.experts <= 4 * warpLanes) return chooseAmong<Weighs, 4>(p, scores);
    return p.experts <= 8 * warpLanes ? chooseAmong<Weighs, 8>(p, scores)
                                      : chooseAmong<Weighs, mostExperts / warpLanes>(p, scores);
}

class RowSoftmax {
public:
    /// The whole warp calls it, each lane with its expert.
    __device__ RowSoftmax(const RoutingProblem& p, std::int64_t row, int own)
        : scores_(p.scores + row * p.experts), highest_(__ldcg(scores_ + __shfl_sync(wholeWarp, own, 0))) {
        float sum = 0;
        for (int i = laneIndex(); i < (p.normalizesChosen ? p.chosen : p.experts); i += warpLanes)
            sum += weightOf(p.normalizesChosen ? own : i);
        total_ = reduceLanes(sum, Sum{});
    }

    __device__ float operator()(int expert) const { return weightOf(expert) / total_; }

private:
    __device__ float weightOf(int expert) const { return expf(__ldcg(scores_ + expert) - highest_); }

    const float* scores_;
    float highest_;
    float total_;
};

}  // namespace keel::kernels
