#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

inline constexpr int marksPerByte = 8;

/// The repetition penalty. Marks each row's token in the bitmap `seen`, and penalizes the logits of all marked tokens.
/// A row with no penalty is only copied.
struct PenaltyProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    const void* logits = nullptr;
    const Sampling* settings = nullptr;    ///< [rows]
    const std::int32_t* tokens = nullptr;  ///< [rows]
    std::uint8_t* seen = nullptr;          ///< [rows, rowBytes()]
    void* y = nullptr;

    KEEL_HOST_DEVICE std::int64_t rowBytes() const { return ceilDiv(width, marksPerByte); }
};

KEEL_HOST_DEVICE inline float penalized(float logit, float penalty) {
    return logit < 0 ? logit * penalty : logit / penalty;
}

void launch(const CudaQueue& queue, const PenaltyProblem& problem);
void launch(ThreadPool& threads, const PenaltyProblem& problem);

}  // namespace keel::kernels
