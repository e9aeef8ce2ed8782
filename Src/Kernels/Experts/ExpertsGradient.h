#pragma once

#include "Kernels/Experts/Experts.h"

namespace keel::kernels {

/// The part of a mixture's backward pass that lies between its products: back through the gates, the shares and their
/// softmax. The rows' gradients leave the shares out, for a MixProblem to apply last.
struct ExpertsGradientProblem {
    RoutingProblem routing;
    ExpertGate gate;
    std::int64_t width = 0;          ///< Of a hidden row.
    std::int64_t outputs = 0;        ///< Of the layer.
    const void* dy = nullptr;        ///< [rows, outputs]
    const void* downBias = nullptr;  ///< [experts, outputs], or null
    const void* dHidden = nullptr;   ///< [slots, width]: dy times the down matrix.
    void* sums = nullptr;            ///< [slots, 2 * width]: the gate's input, which its gradient replaces.
    float* dShares = nullptr;        ///< Scratch of [pairs].
    float* dScores = nullptr;        ///< [rows, experts]
};

void launch(const CudaQueue& queue, const ExpertsGradientProblem& problem);
void launch(ThreadPool& threads, const ExpertsGradientProblem& problem);

}  // namespace keel::kernels
