#pragma once

#include <cmath>
#include <cstdint>

#include "Kernels/DeltaNet/DeltaNetGradient.h"

// The gradient's last steps, for both devices. `Elements` reads and writes the graph's type, with static functions
// load(data, index) and store(data, index, value), and has a sigmoid(x).
namespace keel::kernels {

/// One column of the convolution, within one tile.
template <class Elements>
class ColumnGradient {
public:
    KEEL_HOST_DEVICE ColumnGradient(const DeltaNetGradientProblem& problem, int column)
        : problem_(problem), p_(problem.forward), column_(column) {
        const int keyWidth = p_.keyHeads * p_.keySize;
        const bool isValue = column >= 2 * keyWidth;
        const int head = isValue ? (column - 2 * keyWidth) / p_.valueSize : column % keyWidth / p_.keySize * p_.group();
        const int channel = isValue ? 2 * p_.keySize + (column - 2 * keyWidth) % p_.valueSize
                                    : column / keyWidth * p_.keySize + column % p_.keySize;
        firstChannel_ = head * p_.channels() + channel;
        heads_ = isValue ? 1 : p_.group();
        for (int age = 0; age < maxDeltaTaps; ++age) {
            if (age < p_.taps) filter_[age] = Elements::load(p_.filters, tapIndex(age));
        }
    }

    KEEL_HOST_DEVICE void run(int tile) {
        const int tileEnd = lesser(tile * tileRows + tileRows, p_.rows);
        for (int row = tile * tileRows; row < tileEnd;) {
            const int sequence = p_.sequenceAt(row);
            const int first = p_.offsetOf(sequence);
            const int end = p_.offsetOf(sequence + 1);
            if (row < first || row >= end) {
                for (; row < tileEnd; ++row) Elements::store(problem_.dqkvz, p_.inputIndex(row, column_), 0);
            } else {
                runRows(first, row, lesser(end, tileEnd), end);
                row = end;
            }
        }
        float* const part = problem_.filterParts + std::int64_t{tile} * p_.convolvedWidth() * p_.taps;
        for (int age = 0; age < maxDeltaTaps; ++age) {
            if (age < p_.taps) part[tapIndex(age)] = dFilter_[age];
        }
    }

private:
    static constexpr int reach = maxDeltaTaps - 1;
    static constexpr int batch = 10;  ///< Rows whose loads are in flight together.

    KEEL_HOST_DEVICE static int lesser(int a, int b) { return a < b ? a : b; }
    KEEL_HOST_DEVICE std::int64_t tapIndex(int age) const { return std::int64_t{column_ + 1} * p_.taps - 1 - age; }

    /// The rows from `from` to `to`, of the sequence from `first` to `end`.
    KEEL_HOST_DEVICE void runRows(int first, int from, int to, int end) {
        float inputs[maxDeltaTaps] = {};  // Both newest first.
        float dSums[maxDeltaTaps] = {};
        const int allChannels = p_.valueHeads * p_.channels();
        for (int start = from - reach; start < to + reach; start += batch) {
            // A load under a condition would be waited for at once, so rows out of range read their nearest.
            const auto nearest = [&](int i) { return start + i < first ? first : lesser(start + i, end - 1); };
            float given[batch];
            float dActivated[batch] = {};
            for (int i = 0; i < batch; ++i) given[i] = Elements::load(p_.qkvz, p_.inputIndex(nearest(i), column_));
            for (int head = 0; head < heads_; ++head) {
                const int channel = firstChannel_ + head * p_.channels();
                for (int i = 0; i < batch; ++i) {
                    dActivated[i] +=
                        Elements::load(problem_.dChannels, std::int64_t{nearest(i)} * allChannels + channel);
                }
            }
            for (int i = 0; i < batch; ++i) {
                const int row = start + i;
                float sum = 0;
                for (int age = reach; age >= 0; --age) {
                    inputs[age] = age > 0 ? inputs[age - 1] : row >= first ? given[i] : 0;
                    if (age > 0) dSums[age] = dSums[age - 1];
                    sum += filter_[age] * inputs[age];
                }
                const float dSum = dActivated[i] * siluSlope(sum, Elements::sigmoid(sum));
                dSums[0] = row >= from && row < end ? dSum : 0;
                float dInput = 0;
                for (int age = 0; age < maxDeltaTaps; ++age) {
                    if (row < to) dFilter_[age] += dSums[0] * inputs[age];
                    dInput += filter_[age] * dSums[reach - age];
                }
                if (row - reach >= from && row - reach < to) {
                    Elements::store(problem_.dqkvz, p_.inputIndex(row - reach, column_), dInput);
                }
            }
        }
    }

    const DeltaNetGradientProblem& problem_;
    const DeltaNetProblem& p_;
    int column_;
    int firstChannel_;  ///< Among those of all the heads.
    int heads_;         ///< That share it.
    float filter_[maxDeltaTaps] = {};
    float dFilter_[maxDeltaTaps] = {};
};

/// From the gradient of a log decay to those of what it is made from. In a padding row it zeroes all that the rule
/// would have written.
template <class Elements>
KEEL_HOST_DEVICE void decayGradient(const DeltaNetGradientProblem& problem, int row, int head) {
    const DeltaNetProblem& p = problem.forward;
    const std::int64_t index = problem.headIndex(row, head);
    const std::int64_t stepIndex = p.rateIndex(row, head) + p.valueHeads;
    float dStep = 0;
    float dLogRate = 0;
    if (row < p.offsetOf(p.sequences)) {
        const float step = Elements::load(p.rates, stepIndex);
        const float dLogDecay = problem.logRateParts[index];
        dStep = -dLogDecay * std::exp(p.logRates[head]) * logistic(step + p.stepBiases[head]);
        dLogRate = dLogDecay * DeltaGates::from(0, step, p.logRates[head], p.stepBiases[head]).logDecay;
    } else {
        Elements::store(problem.dRates, p.rateIndex(row, head), 0);
        for (int i = 0; i < p.valueSize; ++i) Elements::store(problem.dqkvz, p.gateIndex(row, head) + i, 0);
    }
    Elements::store(problem.dRates, stepIndex, dStep);
    problem.stepBiasParts[index] = dStep;
    problem.logRateParts[index] = dLogRate;
}

}  // namespace keel::kernels
