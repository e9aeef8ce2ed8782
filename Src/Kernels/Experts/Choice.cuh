#pragma once

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/Experts/Experts.h"
#include "Kernels/Ranking.h"

// A warp routes one row, and each of its first lanes takes the choice whose rank is its index. Scores are read past L1,
// which a kernel that has not waited cannot trust.
namespace keel::kernels {

template <int PerLane>
__device__ int chooseAmong(const RoutingProblem& p, const float* scores) {
    const auto expertAt = [](int i) { return i * warpLanes + laneIndex(); };
    std::uint32_t orders[PerLane];
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
        const std::uint32_t order = orderOf(__ldcg(scores + min(expertAt(i), p.experts - 1)));
        orders[i] = expertAt(i) < p.experts ? order : 0;
    }
    int own = 0;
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
        if (rank == laneIndex()) own = first;
    }
    return own;
}

/// The lane's expert. A lane past the last rank gets expert zero.
__device__ inline int chooseExpert(const RoutingProblem& p, std::int64_t row) {
    const float* const scores = p.scores + row * p.experts;
    if (p.experts <= 4 * warpLanes) return chooseAmong<4>(p, scores);
    return p.experts <= 8 * warpLanes ? chooseAmong<8>(p, scores) : chooseAmong<mostExperts / warpLanes>(p, scores);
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

/// The share of the lane's expert.
template <class T>
__device__ float shareOf(const RoutingProblem& p, std::int64_t row, int own) {
    return RowSoftmax{p, row, own}(own) * (p.shareScales != nullptr ? loadElement<T>(p.shareScales, own) : 1);
}

}  // namespace keel::kernels
