// A task has one split of the rows and a band of the channels. It takes a few rows at a time, which stay in the cache
// while each vector of channels goes down them.

#include <algorithm>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/BatchNorm/BatchNorm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/BatchNorm/BatchNormCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels::batchnorm;

constexpr int bandChannels = 256;
constexpr int stripRows = 32;

/// A vector of channels in a few rows.
struct Strip {
    int split;
    int channel;
    int count;  ///< Of channels.
    int rows;
    std::int64_t first;
    std::int64_t stride;

    template <class Visit>
    HWY_INLINE void forRows(const Visit& visit) const {
        for (int row = 0; row < rows; ++row) visit(first + row * stride);
    }
    HWY_INLINE Vector ownOf(const float* vector) const {
        return vector != nullptr ? Source{vector, DType::F32}.load(channel, count) : splat(0);
    }
};

template <class Visit>
void forStrips(ThreadPool& threads, const Batch& batch, const Visit& visit) {
    const int bands = ceilDiv(batch.channels, bandChannels);
    threads.forEach(std::int64_t{batch.splits()} * bands, [&](std::int64_t task, int) {
        const auto split = static_cast<int>(task / bands);
        const int band = static_cast<int>(task % bands) * bandChannels;
        const int end = std::min((split + 1) * batch.splitRows(), batch.rows);
        for (int row = split * batch.splitRows(); row < end; row += stripRows) {
            forVectors(std::min(bandChannels, batch.channels - band), [&](std::int64_t i, int count) {
                const int channel = band + static_cast<int>(i);
                visit(Strip{split, channel, count, std::min(stripRows, end - row),
                            std::int64_t{row} * batch.channels + channel, batch.channels});
            });
        }
    });
}

/// `measure` gives two vectors for a strip, and `partOf` makes one channel's part from a lane of each.
template <class Problem, class Measure, class PartOf>
void reduceStrips(ThreadPool& threads, const Batch& batch, const Problem& problem, const Measure& measure,
                  const PartOf& partOf) {
    const auto partsOf = [&](std::int64_t split) { return problem.parts + split * batch.channels; };
    const int splits = batch.splits();
    std::fill(partsOf(0), partsOf(splits), typename Problem::Part{});
    forStrips(threads, batch, [&](const Strip& strip) {
        HWY_ALIGN float results[2][lanes];
        measure(strip, results[0], results[1]);
        for (int i = 0; i < strip.count; ++i)
            partsOf(strip.split)[strip.channel + i].merge(partOf(strip, results[0][i], results[1][i]));
    });
    threads.forRows(batch.channels, splits, [&](std::int64_t channel) {
        typename Problem::Part whole{};
        for (int split = 0; split < splits; ++split) whole.merge(partsOf(split)[channel]);
        problem.finish(static_cast<int>(channel), whole);
    });
}

/// What a normalization does to a strip's channels.
struct Channels {
    bool rectifies;
    Vector mean;
    Vector inverse;  ///< Of the deviation.
    Vector scale;
    Vector bias;

    HWY_INLINE Channels(const Normalization& norm, const Strip& strip)
        : rectifies(norm.rectifies),
          mean(strip.ownOf(norm.mean)),
          inverse(splat(1) / hn::Sqrt(strip.ownOf(norm.variance) + splat(norm.epsilon))),
          scale(inverse * strip.ownOf(norm.gain)),
          bias(strip.ownOf(norm.bias)) {}

    HWY_INLINE Vector normalized(Vector x) const { return hn::MulAdd(x - mean, scale, bias); }
    /// The gradient ahead of the ReLU.
    HWY_INLINE Vector passed(Vector x, Vector dy) const {
        return rectifies ? hn::IfThenZeroElse(normalized(x) <= splat(0), dy) : dy;
    }
};

void findStatistics(ThreadPool& threads, const StatisticsProblem& problem) {
    const Source x{problem.batch.x, problem.batch.type};
    const auto measure = [&](const Strip& strip, float* means, float* squares) {
        // Sums about the first row stay small, and give a constant channel its exact mean.
        const Vector pivot = x.load(strip.first, strip.count);
        Vector sum = splat(0);
        strip.forRows([&](std::int64_t index) { sum += x.load(index, strip.count) - pivot; });
        const Vector mean = pivot + sum / splat(static_cast<float>(strip.rows));
        sum = splat(0);
        strip.forRows([&](std::int64_t index) {
            const Vector distance = x.load(index, strip.count) - mean;
            sum = hn::MulAdd(distance, distance, sum);
        });
        storeVector(mean, means);
        storeVector(sum, squares);
    };
    reduceStrips(threads, problem.batch, problem, measure, [](const Strip& strip, float mean, float squares) {
        return Moments{static_cast<float>(strip.rows), mean, squares};
    });
}

void normalizeBatch(ThreadPool& threads, const NormalizeProblem& problem) {
    const Batch& batch = problem.norm.batch;
    const Source x{batch.x, batch.type};
    const Source residual{problem.residual, batch.type};
    const Destination y{problem.y, batch.type};
    forStrips(threads, batch, [&](const Strip& strip) {
        const Channels channels{problem.norm, strip};
        strip.forRows([&](std::int64_t index) {
            Vector sum = channels.normalized(x.load(index, strip.count));
            if (residual) sum += residual.load(index, strip.count);
            y.store(channels.rectifies ? activate(Activation::Relu, sum) : sum, index, strip.count);
        });
    });
}

void differentiateParameters(ThreadPool& threads, const ParameterGradientProblem& problem) {
    const Batch& batch = problem.norm.batch;
    const Source x{batch.x, batch.type};
    const Source dy{problem.dy, batch.type};
    const auto measure = [&](const Strip& strip, float* ofGain, float* ofBias) {
        const Channels channels{problem.norm, strip};
        Vector gain = splat(0);
        Vector bias = splat(0);
        strip.forRows([&](std::int64_t index) {
            const Vector values = x.load(index, strip.count);
            const Vector passed = channels.passed(values, dy.load(index, strip.count));
            gain = hn::MulAdd(passed, values - channels.mean, gain);
            bias += passed;
        });
        storeVector(gain * channels.inverse, ofGain);
        storeVector(bias, ofBias);
    };
    reduceStrips(threads, batch, problem, measure,
                 [](const Strip&, float gain, float bias) { return GradientSums{gain, bias}; });
}

void differentiateInput(ThreadPool& threads, const InputGradientProblem& problem) {
    const Batch& batch = problem.norm.batch;
    const Source x{batch.x, batch.type};
    const Source dy{problem.dy, batch.type};
    const Destination dx{problem.dx, batch.type};
    forStrips(threads, batch, [&](const Strip& strip) {
        const Channels channels{problem.norm, strip};
        const Vector share = splat(1 / static_cast<float>(batch.rows));
        const Vector byMean = strip.ownOf(problem.dBias) * share;
        const Vector byVariance = strip.ownOf(problem.dGain) * share * channels.inverse;
        strip.forRows([&](std::int64_t index) {
            const Vector values = x.load(index, strip.count);
            const Vector byStatistics = hn::MulAdd(values - channels.mean, byVariance, byMean);
            const Vector passed = channels.passed(values, dy.load(index, strip.count));
            dx.store((passed - byStatistics) * channels.scale, index, strip.count);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::kernels::batchnorm {

void launch(ThreadPool& threads, const StatisticsProblem& problem) {
    KEEL_DISPATCH(findStatistics)(threads, problem);
}

void launch(ThreadPool& /*threads*/, const TrackProblem& problem) {
    for (int channel = 0; channel < problem.channels; ++channel) {
        if (!problem.isFinite(channel)) return;
    }
    for (int channel = 0; channel < problem.channels; ++channel) problem.track(channel);
}

void launch(ThreadPool& threads, const NormalizeProblem& problem) {
    KEEL_DISPATCH(normalizeBatch)(threads, problem);
}

void launch(ThreadPool& threads, const ParameterGradientProblem& problem) {
    KEEL_DISPATCH(differentiateParameters)(threads, problem);
}

void launch(ThreadPool& threads, const InputGradientProblem& problem) {
    KEEL_DISPATCH(differentiateInput)(threads, problem);
}

}  // namespace keel::kernels::batchnorm
#endif
