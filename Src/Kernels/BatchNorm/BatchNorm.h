#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

// Batch norm as training needs it. Inference folds it into a convolution. Each vector here is fp32, one to a channel.
namespace keel::kernels::batchnorm {

/// A matrix whose channels are reduced in parts, each over its own split of the rows. The order of the terms depends on
/// the sizes and the type alone.
struct Batch {
    DType type = DType::F32;
    int rows = 0;
    int channels = 0;
    const void* x = nullptr;

    /// Enough to fill any device, if they are long enough to repay merging them.
    int splits() const {
        constexpr int wantedBlocks = 1024;
        constexpr int blockWidth = 256;
        constexpr int blockElements = 16384;
        return std::max(std::min(wantedBlocks / ceilDiv(channels, blockWidth),
                                 rows / (blockElements / std::min(channels, blockWidth))),
                        1);
    }
    /// Of each split but the last ones, which may be short or empty.
    int splitRows() const { return ceilDiv(rows, splits()); }
};

/// Squares are taken about the mean, so that a large mean costs no precision.
struct Moments {
    float count;
    float mean;
    float squares;

    /// Chan's formula.
    KEEL_HOST_DEVICE void merge(const Moments& other) {
        if (other.count == 0) return;
        const float share = other.count / (count + other.count);
        const float distance = other.mean - mean;
        squares += other.squares + count * share * distance * distance;
        mean += share * distance;
        count += other.count;
    }
};

struct StatisticsProblem {
    using Part = Moments;

    Batch batch;
    Part* parts = nullptr;  ///< Scratch: [splits, channels]
    float* mean = nullptr;
    float* variance = nullptr;  ///< The biased one.

    KEEL_HOST_DEVICE void finish(int channel, const Part& whole) const {
        mean[channel] = whole.mean;
        variance[channel] = whole.squares / whole.count;
    }
};

/// Moves the running statistics towards a batch's, unless any of those is not finite.
struct TrackProblem {
    int rows = 0;
    int channels = 0;
    float momentum = 0;
    const float* mean = nullptr;
    const float* variance = nullptr;
    float* runningMean = nullptr;
    float* runningVariance = nullptr;

    KEEL_HOST_DEVICE float unbiased(int channel) const {
        return variance[channel] * (static_cast<float>(rows) / static_cast<float>(rows - 1));
    }
    KEEL_HOST_DEVICE bool isFinite(int channel) const {
        return std::isfinite(mean[channel]) && std::isfinite(unbiased(channel));
    }
    KEEL_HOST_DEVICE void track(int channel) const {
        runningMean[channel] = (1 - momentum) * runningMean[channel] + momentum * mean[channel];
        runningVariance[channel] = (1 - momentum) * runningVariance[channel] + momentum * unbiased(channel);
    }
};

/// (x - mean) / sqrt(variance + epsilon) * gain + bias, and then perhaps ReLU.
struct Normalization {
    Batch batch;
    float epsilon = 0;
    bool rectifies = false;
    const float* mean = nullptr;
    const float* variance = nullptr;
    const float* gain = nullptr;
    const float* bias = nullptr;
};

struct NormalizeProblem {
    Normalization norm;
    const void* residual = nullptr;  ///< Added ahead of the ReLU, or null.
    void* y = nullptr;
};

struct GradientSums {
    float gain;
    float bias;

    KEEL_HOST_DEVICE void merge(const GradientSums& other) {
        gain += other.gain;
        bias += other.bias;
    }
};

// The gradients work out again which results the ReLU kept, so they suit a norm that has no residual ahead of it.

struct ParameterGradientProblem {
    using Part = GradientSums;

    Normalization norm;
    const void* dy = nullptr;
    Part* parts = nullptr;  ///< Scratch: [splits, channels]
    float* dGain = nullptr;
    float* dBias = nullptr;

    KEEL_HOST_DEVICE void finish(int channel, const Part& whole) const {
        dGain[channel] = whole.gain;
        dBias[channel] = whole.bias;
    }
};

struct InputGradientProblem {
    Normalization norm;
    const void* dy = nullptr;
    /// These two carry what reaches x through the batch's statistics. They are null if the running ones were used.
    const float* dGain = nullptr;
    const float* dBias = nullptr;
    void* dx = nullptr;
};

void launch(const CudaQueue& queue, const StatisticsProblem& problem);
void launch(const CudaQueue& queue, const TrackProblem& problem);
void launch(const CudaQueue& queue, const NormalizeProblem& problem);
void launch(const CudaQueue& queue, const ParameterGradientProblem& problem);
void launch(const CudaQueue& queue, const InputGradientProblem& problem);
void launch(ThreadPool& threads, const StatisticsProblem& problem);
void launch(ThreadPool& threads, const TrackProblem& problem);
void launch(ThreadPool& threads, const NormalizeProblem& problem);
void launch(ThreadPool& threads, const ParameterGradientProblem& problem);
void launch(ThreadPool& threads, const InputGradientProblem& problem);

}  // namespace keel::kernels::batchnorm
