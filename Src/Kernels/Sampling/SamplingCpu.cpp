#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "Compute/ThreadPool.h"
#include "Kernels/Sampling/GumbelNoise.h"
#include "Kernels/Sampling/Sampling.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Sampling/SamplingCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

constexpr float lowestFinite = std::numeric_limits<float>::lowest();

using Integers = hn::RebindToUnsigned<Floats>;
constexpr Integers integers;
constexpr std::uint32_t signBit = 1U << 31;

/// Integers that sort as the floats do, with both zeros the same.
HWY_INLINE hn::Vec<Integers> keysOf(Vector values) {
    const auto zero = hn::Set(integers, signBit);
    const auto magnitudes = hn::BitCast(integers, hn::Abs(values));
    return hn::IfThenElse(hn::RebindMask(integers, hn::IsNegative(values)), zero - magnitudes, zero + magnitudes);
}

float valueOf(std::uint32_t key) {
    return key < signBit ? -std::bit_cast<float>(signBit - key) : std::bit_cast<float>(key - signBit);
}

struct Pick {
    float score = -infinity;
    std::int32_t id = 0;

    void consider(Pick other) {
        if (other.score > score || (other.score == score && other.id < id)) *this = other;
    }
};

/// Calls use(lane) for each true lane.
template <class Use>
HWY_INLINE void forLanes(hn::Mask<Floats> mask, const Use& use) {
    for (std::uint64_t bits = hn::BitsFromMask(floats, mask); bits != 0; bits &= bits - 1) use(std::countr_zero(bits));
}

/// The Gumbel-max draw from one row: first which tokens take part, and then which of them wins.
class Draw {
public:
    Draw() = default;

    Draw(Source logits, std::int64_t width, const Sampling& settings)
        : logits_(logits), width_(width), temperature_(settings.temperature), largest_(largestOf(logits, width)) {
        if (std::isinf(largest_)) return;
        likeliest_ = find(largest_);
        greedy_ = !(temperature_ > 0);
        if (greedy_) return;

        if (settings.topK > 0 && settings.topK < width) {
            cutoff_ = cutoffWhere([](Vector) { return splat(1); }, [&](double) { return settings.topK; });
        }
        if (settings.topP < 1) {
            cutoff_ = cutoffWhere([&](Vector values) { return exp(scaled(values)); },
                                  [&](double total) { return settings.topP * total; });
        }
        cutoff_ = std::max(cutoff_, minPCutoff(settings, largest_));
    }

    bool isGreedy() const { return greedy_; }

    /// The best of the likeliest token and those from `begin` to `end`.
    Pick bestAmong(std::int64_t begin, std::int64_t end, const GumbelNoise& noise) const {
        if (greedy_) return {0, likeliest_};
        constexpr float roundingMargin = 0.01F;
        Pick best{noise(likeliest_), likeliest_};
        forVectors(end - begin, [&](std::int64_t i, int count) {
            const Vector values = load(begin + i, count);
            const auto kept = values >= splat(cutoff_);
            if (hn::AllFalse(floats, kept)) return;
            HWY_ALIGN float scores[lanes];
            storeVector(scaled(values), scores);
            // Logarithms are slow, and only a token whose uniform draw is small enough can win.
            HWY_ALIGN float uniforms[lanes];
            for (int lane = 0; lane < lanes; ++lane) uniforms[lane] = noise.uniform(begin + i + lane);
            const Vector enough = exp(loadVector(scores) - splat(best.score - roundingMargin));
            forLanes(hn::And(kept, loadVector(uniforms) <= enough), [&](int lane) {
                const auto id = static_cast<std::int32_t>(begin + i + lane);
                best.consider({scores[lane] + noise(id), id});
            });
        });
        return best;
    }

private:
    HWY_INLINE Vector load(std::int64_t index, int count) const {
        return firstOr(logits_.load(index, count), count, -infinity);
    }

    /// Measuring from the largest logit changes no winner, and keeps a tiny temperature from overflowing.
    HWY_INLINE Vector scaled(Vector values) const { return (values - splat(largest_)) / splat(temperature_); }

    std::int32_t find(float logit) const {
        for (std::int64_t i = 0;; i += lanes) {
            const Vector values = load(i, static_cast<int>(std::min<std::int64_t>(lanes, width_ - i)));
            const auto lane = hn::FindFirstTrue(floats, values == splat(logit));
            if (lane >= 0) return static_cast<std::int32_t>(i + lane);
        }
    }

    /// The highest cutoff at which the tokens kept weigh goalFor(what those kept now weigh). Each pass makes a
    /// histogram of the range that holds the answer and narrows it to one bin, so three passes replace a sort.
    template <class Weigh, class Goal>
    float cutoffWhere(const Weigh& weigh, const Goal& goalFor) const {
        constexpr int binBits = 11;
        std::uint32_t low = hn::GetLane(keysOf(splat(cutoff_)));
        std::uint32_t high = hn::GetLane(keysOf(splat(largest_)));
        double missing = 0;
        for (bool first = true; low < high; first = false) {
            const int shift = std::max(static_cast<int>(std::bit_width(high - low)) - binBits, 0);
            std::array<double, 1 << binBits> bins{};
            forVectors(width_, [&](std::int64_t i, int count) {
                const Vector values = load(i, count);
                const auto offsets = keysOf(values) - hn::Set(integers, low);
                const auto inside = hn::RebindMask(floats, offsets <= hn::Set(integers, high - low));
                if (hn::AllFalse(floats, inside)) return;
                HWY_ALIGN std::uint32_t places[lanes];
                HWY_ALIGN float weights[lanes];
                hn::Store(hn::ShiftRightSame(offsets, shift), integers, places);
                storeVector(weigh(values), weights);
                forLanes(inside, [&](int lane) { bins[places[lane]] += weights[lane]; });
            });

            if (first) missing = goalFor(std::accumulate(bins.begin(), bins.end(), 0.0));
            std::uint32_t bin = (high - low) >> shift;
            for (; bin > 0 && bins[bin] < missing; --bin) missing -= bins[bin];
            low += bin << shift;
            high = low + std::min(high - low, (1U << shift) - 1);
        }
        return valueOf(low);
    }

    Source logits_{};
    std::int64_t width_ = 0;
    float temperature_ = 0;
    float largest_ = -infinity;
    float cutoff_ = lowestFinite;
    std::int32_t likeliest_ = -1;
    bool greedy_ = true;
};

void sample(ThreadPool& threads, const SampleProblem& problem) {
    // Noise is the costly part, so even a single row is shared out, in slices.
    constexpr std::int64_t batchRows = 64;
    constexpr std::int64_t mostSlices = 32;
    const std::int64_t width = problem.width;
    const std::int64_t slices = std::clamp<std::int64_t>(width / 4096, 1, mostSlices);

    for (std::int64_t top = 0; top < problem.rows; top += batchRows) {
        const std::int64_t rows = std::min(batchRows, problem.rows - top);
        std::array<Draw, batchRows> draws;
        threads.forRows(rows, width, [&](std::int64_t row) {
            draws[row] = {Source{problem.logits, problem.type} + (top + row) * width, width,
                          problem.settings[top + row]};
        });

        std::array<Pick, batchRows * mostSlices> picks;
        const bool allGreedy = std::ranges::all_of(draws, &Draw::isGreedy);
        threads.forRows(rows * slices, allGreedy ? 1 : width / slices, [&](std::int64_t task) {
            const std::int64_t row = task / slices;
            const std::int64_t slice = task % slices;
            const GumbelNoise noise{problem.settings[top + row].seed, problem.counters[top + row]};
            picks[task] = draws[row].bestAmong(width * slice / slices, width * (slice + 1) / slices, noise);
        });

        for (std::int64_t row = 0; row < rows; ++row) {
            Pick best;
            for (std::int64_t slice = 0; slice < slices; ++slice) best.consider(picks[row * slices + slice]);
            problem.ids[top + row] = best.id;
        }
    }
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const SampleProblem& problem) {
    KEEL_DISPATCH(sample)(threads, problem);
}

void keel::kernels::launch(ThreadPool&, const AdvanceProblem& problem) {
    for (std::int64_t row = 0; row < problem.rows; ++row) {
        if (problem.positions[row] < 0) continue;
        problem.tokens[row] = problem.sampled[row];
        ++problem.positions[row];
    }
}
#endif
