#include "Kernels/Cuda/Tangent.cuh"
#include "Kernels/Experts/Choice.cuh"
#include "Kernels/Experts/ExpertsGradient.h"

namespace keel::kernels {
namespace {

constexpr int warps = 4;

/// A warp to a pair. Its share's gradient is dy times its expert's result, and so dHidden times its hidden row.
template <class T, int N>
__global__ void gateKernel(const __grid_constant__ ExpertsGradientProblem p) {
    pdlWaitAndTrigger();
    const RoutingProblem& routing = p.routing;
    const std::int64_t pair = gridThread() / warpLanes;
    if (pair >= routing.pairs()) return;
    const std::int64_t start = routing.slotOfPair[pair] * p.width;
    const ExpertGate& gate = p.gate;
    const float limit = gate.clamps ? gate.limit : INFINITY;
    float dShare = 0;
    const auto backThrough = [&](auto tangentAt) {
        for (std::int64_t column = laneIndex() * N; column < p.width; column += warpLanes * N) {
            Floats<N> g = loadPack<T, N>(p.sums, 2 * start + column);
            Floats<N> u = loadPack<T, N>(p.sums, 2 * start + p.width + column);
            const Floats<N> given = loadPack<T, N>(p.dHidden, start + column);
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const bool clampsGate = g[i] > limit;
                const bool clampsFactor = fabsf(u[i]) > limit;
                const Tangent opening = tangentAt(clampsGate ? limit : g[i]);
                const float factor = (clampsFactor ? copysignf(limit, u[i]) : u[i]) + (gate.clamps ? 1 : 0);
                dShare += given[i] * opening.value * factor;
                g[i] = clampsGate ? 0 : given[i] * factor * opening.slope;
                u[i] = clampsFactor ? 0 : given[i] * opening.value;
            }
            storePack<T, N>(p.sums, 2 * start + column, g);
            storePack<T, N>(p.sums, 2 * start + p.width + column, u);
        }
    };
    if (gate.clamps) {
        backThrough([&](float g) { return timesSigmoid(g, gate.slope * g, gate.slope); });
    } else {
        withTangent(gate.activation, backThrough);
    }
    if (p.downBias != nullptr) {
        const std::int64_t ofRow = pair / routing.chosen * p.outputs;
        const std::int64_t ofExpert = routing.expertOfPair[pair] * p.outputs;
        for (std::int64_t column = laneIndex(); column < p.outputs; column += warpLanes)
            dShare += loadElement<T>(p.dy, ofRow + column) * loadElement<T>(p.downBias, ofExpert + column);
    }
    dShare = reduceLanes(dShare, Sum{});
    if (laneIndex() == 0) p.dShares[pair] = dShare;
}

/// A warp to a row.
__global__ void scoresKernel(const __grid_constant__ ExpertsGradientProblem p) {
    pdlWaitAndTrigger();
    const RoutingProblem& routing = p.routing;
    const std::int64_t row = gridThread() / warpLanes;
    if (row >= routing.rows) return;
    const bool hasPair = laneIndex() < routing.chosen;
    const std::int64_t pair = row * routing.chosen + laneIndex();
    const int own = hasPair ? routing.expertOfPair[pair] : 0;
    const float term = hasPair ? p.dShares[pair] * routing.shareOfPair[pair] : 0;
    const float total = reduceLanes(term, Sum{});
    const RowSoftmax softmax{routing, row, own};
    float* const dScores = p.dScores + row * routing.experts;
    for (int expert = laneIndex(); expert < routing.experts; expert += warpLanes)
        dScores[expert] = routing.normalizesChosen ? 0 : -softmax(expert) * total;
    __syncwarp();
    if (hasPair) dScores[own] = term - softmax(own) * total;
}

LaunchShape warpPerItem(std::int64_t items) {
    return {ceilDiv(items, warps), warps * warpLanes};
}

}  // namespace

void launch(const CudaQueue& queue, const ExpertsGradientProblem& p) {
    const DType type = p.routing.type;
    withPack(type, allowsWidePacks(type, p.width, p.sums, p.dHidden),
             [&]<class T, int N>() { launchKernel(queue, gateKernel<T, N>, warpPerItem(p.routing.pairs()), p); });
    launchKernel(queue, scoresKernel, warpPerItem(p.routing.rows), p);
}

}  // namespace keel::kernels
