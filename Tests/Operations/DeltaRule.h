#pragma once

#include <cmath>
#include <cstdint>
#include <deque>
#include <vector>

#include "Operations/Reference.h"

// Gated DeltaNet in float64, a row at a time, as transformers defines it.
namespace keel::reference {

struct DeltaLayer {
    int keyHeads;
    int valueHeads;
    int keySize;
    int valueSize;
    int taps;
    double epsilon;
    std::vector<double> filters;
    std::vector<double> logRates;
    std::vector<double> stepBiases;
    std::vector<double> gain;

    int yWidth() const { return valueHeads * valueSize; }
    int convolvedWidth() const { return 2 * keyHeads * keySize + yWidth(); }
    int width() const { return convolvedWidth() + yWidth(); }
};

/// A sequence so far.
class DeltaState {
public:
    /// Takes one row of each, and writes one of y. Returns the length that y would have if the terms of each q.S added
    /// up as their rounding errors do, by squares. It is far more than y's own where q is nearly orthogonal to the
    /// keys.
    double advance(const DeltaLayer& layer, const double* qkvz, const double* rates, double* y) {
        double uncancelled = 0;
        const std::vector<double> mixed = convolved(layer, qkvz);
        matrices_.resize(std::int64_t{layer.yWidth()} * layer.keySize);
        for (std::int64_t head = 0; head < layer.valueHeads; ++head) {
            const std::int64_t keyHead = head / (layer.valueHeads / layer.keyHeads);
            const std::vector<double> q = unit(&mixed[keyHead * layer.keySize], layer.keySize);
            const std::vector<double> k = unit(&mixed[(layer.keyHeads + keyHead) * layer.keySize], layer.keySize);
            const double step = std::log1p(std::exp(rates[layer.valueHeads + head] + layer.stepBiases[head]));
            const double decay = std::exp(-std::exp(layer.logRates[head]) * step);
            double* const o = y + head * layer.valueSize;
            double squares = 0;
            for (int i = 0; i < layer.valueSize; ++i) {
                const std::int64_t value = head * layer.valueSize + i;
                o[i] = stepOf(&matrices_[value * layer.keySize], q.data(), k.data(), layer.keySize, decay,
                              sigmoid(rates[head]), mixed[layer.convolvedWidth() - layer.yWidth() + value]);
                squares += o[i] * o[i];
            }
            for (int i = 0; i < layer.valueSize; ++i) {
                const double z = qkvz[layer.convolvedWidth() + head * layer.valueSize + i];
                const double factor =
                    layer.gain[i] * z * sigmoid(z) / std::sqrt(squares / layer.valueSize + layer.epsilon);
                o[i] *= factor;
                uncancelled += factor * factor * squaredTerms(head * layer.valueSize + i, q);
            }
        }
        return std::sqrt(uncancelled);
    }

private:
    static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

    static std::vector<double> unit(const double* x, int size) {
        double squares = 1e-6;
        for (int i = 0; i < size; ++i) squares += x[i] * x[i];
        std::vector<double> result(x, x + size);
        for (double& element : result) element /= std::sqrt(squares);
        return result;
    }

    /// For one value's column of a state.
    static double stepOf(double* s, const double* q, const double* k, int size, double decay, double strength,
                         double v) {
        double recalled = 0;
        for (int i = 0; i < size; ++i) recalled += k[i] * (s[i] *= decay);
        double read = 0;
        for (int i = 0; i < size; ++i) read += q[i] * (s[i] += k[i] * strength * (v - recalled));
        return read / std::sqrt(size);
    }

    /// Of the read of one value.
    double squaredTerms(std::int64_t value, const std::vector<double>& q) const {
        const double* s = &matrices_[value * q.size()];
        double sum = 0;
        for (const double element : q) sum += std::pow(element * *s++, 2);
        return sum / static_cast<double>(q.size());
    }

    std::vector<double> convolved(const DeltaLayer& layer, const double* qkvz) {
        inputs_.emplace_front(qkvz, qkvz + layer.convolvedWidth());
        inputs_.resize(layer.taps, std::vector<double>(layer.convolvedWidth()));
        std::vector<double> sums(layer.convolvedWidth());
        for (int age = 0; age < layer.taps; ++age) {
            const double* const input = inputs_[age].data();
            for (int i = 0; i < std::ssize(sums); ++i)
                sums[i] += layer.filters[(i + 1) * layer.taps - 1 - age] * input[i];
        }
        for (double& sum : sums) sum *= sigmoid(sum);
        return sums;
    }

    std::deque<std::vector<double>> inputs_;  ///< Newest first.
    std::vector<double> matrices_;
};

/// On whole packed sequences.
inline Matrix deltaRule(const DeltaLayer& layer, const Matrix& qkvz, const Matrix& rates,
                        const std::vector<std::int32_t>& offsets) {
    Matrix y{qkvz.rows, layer.yWidth()};
    for (int sequence = 0; sequence + 1 < std::ssize(offsets); ++sequence) {
        DeltaState state;
        for (std::int64_t row = offsets[sequence]; row < offsets[sequence + 1]; ++row) {
            state.advance(layer, &qkvz.values[row * qkvz.width], &rates.values[row * rates.width], &y(row, 0));
        }
    }
    return y;
}

}  // namespace keel::reference
