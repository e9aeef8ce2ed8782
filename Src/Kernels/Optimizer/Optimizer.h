/// What follows a backward pass. A model has hundreds of tensors, most of them small, so a launch takes many.
#pragma once

#include <cmath>
#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Tensors, each aligned to 16 bytes, and cut into pieces of which a block or a task takes one. It is small enough to
/// be a kernel's argument.
template <class Tensor>
struct TensorGroup {
    static constexpr int capacity = 64;
    static constexpr int pieceElements = 8192;

    struct Piece {
        const Tensor& tensor;
        std::int64_t first;
        int count;
    };

    void add(const Tensor& tensor) {
        tensors[size] = tensor;
        firstPieces[size + 1] = pieces() + static_cast<int>(ceilDiv(tensor.count, pieceElements));
        ++size;
    }

    KEEL_HOST_DEVICE int pieces() const { return firstPieces[size]; }

    KEEL_HOST_DEVICE Piece piece(int index) const {
        int found = 0;
        for (int step = capacity / 2; step > 0; step /= 2) {
            if (found + step < size && firstPieces[found + step] <= index) found += step;
        }
        const std::int64_t first = std::int64_t{index - firstPieces[found]} * pieceElements;
        const std::int64_t left = tensors[found].count - first;
        return {tensors[found], first, static_cast<int>(left < pieceElements ? left : pieceElements)};
    }

    Tensor tensors[capacity]{};
    int firstPieces[capacity + 1]{};
    int size = 0;
};

/// What the host tells each micro-batch.
struct StepSettings {
    double learningRate = 0;
    std::int64_t microBatch = 0;
};

/// What is known of a step once its gradients are.
struct StepOutcome {
    double learningRate = 0;
    float loss = 0;
    float gradientNorm = 0;
    bool skipped = false;

    float gradientScale = 1;
    float stepSize = 0;          ///< The learning rate, over AdamW's first bias correction.
    float secondCorrection = 1;  ///< The root of AdamW's second.
    float decay = 0;             ///< For AdamW, the learning rate times the weight decay.
};

/// Adds each term to its sum. A step's first micro-batch replaces the sums, which therefore never need zeroing.
struct AccumulateProblem {
    struct Tensor {
        std::int64_t count = 0;
        const float* term = nullptr;
        float* sum = nullptr;
    };

    TensorGroup<Tensor> group;
    const StepSettings* settings = nullptr;
};

/// Sums the squares of each piece.
struct SquaresProblem {
    struct Tensor {
        std::int64_t count = 0;
        const float* gradient = nullptr;
    };

    TensorGroup<Tensor> group;
    float* squares = nullptr;  ///< [pieces]
};

struct UpdateRule {
    bool isAdamW = true;
    double beta1 = 0;  ///< Or SGD's momentum.
    double beta2 = 0;
    double epsilon = 0;
    double weightDecay = 0;
    double clipNorm = INFINITY;
    int ranks = 1;  ///< The loss and the gradients are sums over these, and a step takes their means.
};

/// Finds the outcome, and counts the step unless it is skipped.
struct OutcomeProblem {
    UpdateRule rule;
    std::int64_t pieces = 0;
    const float* squares = nullptr;  ///< [pieces]
    const float* loss = nullptr;
    const StepSettings* settings = nullptr;
    std::int64_t* updates = nullptr;
    StepOutcome* outcome = nullptr;

    KEEL_HOST_DEVICE void finish(double sumOfSquares) const {
        const double norm = sqrt(sumOfSquares) / rule.ranks;
        const double rate = settings->learningRate;
        StepOutcome found{.learningRate = rate,
                          .loss = *loss / static_cast<float>(rule.ranks),
                          .gradientNorm = static_cast<float>(norm)};
        found.skipped = !std::isfinite(found.loss) || !std::isfinite(found.gradientNorm);
        if (!found.skipped) {
            const auto count = static_cast<double>(++*updates);
            found.gradientScale = static_cast<float>(fmin(rule.clipNorm / (norm + 1e-6), 1.0) / rule.ranks);
            found.stepSize = static_cast<float>(rule.isAdamW ? rate / (1 - pow(rule.beta1, count)) : rate);
            found.secondCorrection = static_cast<float>(sqrt(1 - pow(rule.beta2, count)));
            found.decay = static_cast<float>(rate * rule.weightDecay);
        }
        *outcome = found;
    }
};

/// Updates the weights and their moments, unless the step is skipped.
struct UpdateProblem {
    struct Tensor {
        std::int64_t count = 0;
        const float* gradient = nullptr;
        float* weight = nullptr;
        void* narrowWeight = nullptr;  ///< Null, or a copy to keep in bf16.
        float* firstMoment = nullptr;  ///< Null for SGD without momentum.
        float* secondMoment = nullptr;
        bool decays = false;
    };

    TensorGroup<Tensor> group;
    UpdateRule rule;
    const StepOutcome* outcome = nullptr;
};

static_assert(sizeof(UpdateProblem) <= 4096, "the limit on a kernel's arguments");

/// The numbers of one tensor's update, each rounded once.
struct UpdateFactors {
    KEEL_HOST_DEVICE UpdateFactors(const UpdateRule& rule, const StepOutcome& step, bool decays)
        : gradientScale(step.gradientScale),
          stepSize(step.stepSize),
          secondCorrection(step.secondCorrection),
          decay(decays ? (rule.isAdamW ? step.decay : static_cast<float>(rule.weightDecay)) : 0),
          beta1(static_cast<float>(rule.beta1)),
          beta2(static_cast<float>(rule.beta2)),
          oneMinusBeta1(static_cast<float>(1 - rule.beta1)),
          oneMinusBeta2(static_cast<float>(1 - rule.beta2)),
          epsilon(static_cast<float>(rule.epsilon)) {}

    float gradientScale;
    float stepSize;
    float secondCorrection;
    float decay;
    float beta1;
    float beta2;
    float oneMinusBeta1;
    float oneMinusBeta2;
    float epsilon;
};

/// For statistics, which the forward pass has changed before the outcome is known. A skipped step puts back the saved
/// bytes, and any other saves the present ones.
struct SettleProblem {
    struct Tensor {
        std::int64_t count = 0;
        std::uint8_t* present = nullptr;
        std::uint8_t* saved = nullptr;
    };

    TensorGroup<Tensor> group;
    const StepOutcome* outcome = nullptr;
};

/// Copies bytes into a bucket or out of one.
struct TransferProblem {
    struct Tensor {
        std::int64_t count = 0;
        const std::uint8_t* from = nullptr;
        std::uint8_t* to = nullptr;
    };

    TensorGroup<Tensor> group;
};

void launch(const CudaQueue& queue, const AccumulateProblem& problem);
void launch(const CudaQueue& queue, const SquaresProblem& problem);
void launch(const CudaQueue& queue, const OutcomeProblem& problem);
void launch(const CudaQueue& queue, const UpdateProblem& problem);
void launch(const CudaQueue& queue, const SettleProblem& problem);
void launch(const CudaQueue& queue, const TransferProblem& problem);

void launch(ThreadPool& threads, const AccumulateProblem& problem);
void launch(ThreadPool& threads, const SquaresProblem& problem);
void launch(ThreadPool& threads, const OutcomeProblem& problem);
void launch(ThreadPool& threads, const UpdateProblem& problem);
void launch(ThreadPool& threads, const SettleProblem& problem);
void launch(ThreadPool& threads, const TransferProblem& problem);

}  // namespace keel::kernels
