#pragma once

#include <cmath>
#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/LayerOptions.h"
#include "Kernels/Penalty/Penalty.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

inline constexpr int tokensPerMaskWord = 32;

/// What is done to one row of logits. All zeros is nothing.
struct RowSteering {
    std::int32_t mask = 0;      ///< Counted from one among the masks.
    std::int32_t logProbs = 0;  ///< How many are wanted: the drawn token's, and then the likeliest tokens'.
    std::int64_t firstEdit = 0;
    std::int64_t edits = 0;  ///< Each is for a different token.
};

struct LogitEdit {
    std::int32_t token = 0;
    float bias = 0;     ///< Added before the repetition penalty.
    float penalty = 0;  ///< Taken after it.
};

/// Applies each row's mask, edits and repetition penalty to fp32 logits. `seen` has all its marks already.
struct SteerProblem {
    std::int64_t rows = 0;
    std::int64_t width = 0;
    const float* logits = nullptr;
    const RowSteering* steering = nullptr;  ///< [rows]
    const std::uint32_t* masks = nullptr;   ///< [rows, maskWords()], where a set bit allows its token.
    const LogitEdit* edits = nullptr;
    const Sampling* settings = nullptr;  ///< [rows]
    const std::uint8_t* seen = nullptr;  ///< As for the repetition penalty.
    float* y = nullptr;

    KEEL_HOST_DEVICE std::int64_t maskWords() const { return ceilDiv(width, tokensPerMaskWord); }

    KEEL_HOST_DEVICE void apply(std::int64_t row, LogitEdit edit) const {
        const std::int32_t token = edit.token;
        const std::int32_t mask = steering[row].mask;
        const float repetitionPenalty = settings[row].repetitionPenalty;
        float logit = logits[row * width + token] + edit.bias;
        if (repetitionPenalty != 1 &&
            (seen[row * ceilDiv(width, marksPerByte) + token / marksPerByte] >> token % marksPerByte & 1) != 0) {
            logit = penalized(logit, repetitionPenalty);
        }
        const bool isAllowed =
            mask == 0 ||
            (masks[(mask - 1) * maskWords() + token / tokensPerMaskWord] >> token % tokensPerMaskWord & 1) != 0;
        y[row * width + token] = isAllowed ? logit - edit.penalty : -INFINITY;
    }
};

/// Gives each row the log-probabilities that it wants. The likeliest come in order, and among equals the lowest id
/// first. Where there is no such token, its id is -1.
struct LikeliestProblem {
    std::int64_t rows = 0;
    std::int64_t width = 0;
    std::int64_t places = 0;  ///< The most that a row can want.
    const float* logits = nullptr;
    const RowSteering* steering = nullptr;  ///< [rows]
    const std::int32_t* drawn = nullptr;    ///< [rows]
    TokenLogProb* y = nullptr;              ///< [rows, places]
};

void launch(const CudaQueue& queue, const SteerProblem& problem);
void launch(ThreadPool& threads, const SteerProblem& problem);
void launch(const CudaQueue& queue, const LikeliestProblem& problem);
void launch(ThreadPool& threads, const LikeliestProblem& problem);

}  // namespace keel::kernels
