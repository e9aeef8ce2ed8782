#pragma once

#include <cmath>
#include <cstdint>

#include "Kernels/DeltaNet/DeltaNetGradient.h"

namespace keel::kernels {

/// The delta rule's gradient for one value head of one sequence, a row at a time, on either device.
///
/// The recurrence of G, the gradient of S, does not involve S. So no row needs both, and four sweeps each carry one
/// matrix: S, G, and then their transposes, for the products that sum over values. Only the decay's gradient, G . S, is
/// of both. It changes from row to row by terms that the sweeps have, and is taken afresh at each checkpoint so that
/// its error does not grow. What a row reads of its own write is in two of the terms, and cancels. It is left out of
/// both, because after a strong decay its rounding would swamp the rest.
///
/// A `Team` is the threads of one head, with Edges.h's `Elements` as its base. each(n, body) and sum(n, term) give an
/// index to the same thread every time, and sync() shows all threads' writes to each. Its `matrix` is as the CPU's
/// HeadMatrix, where a thread holds the columns of its indices, and `product` and `gainSums` are vectors.
template <class Team>
class Sweeps {
public:
    KEEL_HOST_DEVICE Sweeps(const DeltaNetGradientProblem& problem, Team& team, int sequence, int head)
        : problem_(problem),
          p_(problem.forward),
          team_(team),
          sequence_(sequence),
          head_(head),
          first_(p_.offsetOf(sequence)),
          end_(p_.offsetOf(sequence + 1)) {}

    KEEL_HOST_DEVICE void run() {
        for (int row = first_; row < end_; ++row) activate(row);
        team_.sync();
        sweepStates();
        team_.sync();
        sweepGradients();
        team_.sync();
        sweepTransposedGradients();
        sweepTransposedStates();
    }

private:
    KEEL_HOST_DEVICE SweptRow& at(int row) const { return problem_.swept[problem_.headIndex(row, head_)]; }
    KEEL_HOST_DEVICE float decayAfter(int row) const { return row + 1 < end_ ? at(row + 1).decay : 0; }
    KEEL_HOST_DEVICE float dot(int size, const float* a, const float* b) {
        return team_.sum(size, [&](int i) { return a[i] * b[i]; });
    }
    /// Null unless the state after this row is kept.
    KEEL_HOST_DEVICE float* checkpointOf(int row) const {
        if ((row + 1) % tileRows != 0) return nullptr;
        return problem_.checkpoints + problem_.headIndex(row / tileRows, head_) * p_.keySize * p_.valueSize;
    }
    KEEL_HOST_DEVICE void storeChannel(int row, int channel, float gradient) const {
        Team::store(problem_.dChannels, problem_.headIndex(row, head_) * p_.channels() + channel, gradient);
    }

    KEEL_HOST_DEVICE void activate(int row) {
        SweptRow& own = at(row);
        for (int part = 0; part < 3; ++part) {
            float* const x = part == 0 ? own.query : part == 1 ? own.key : own.value;
            const int firstColumn = p_.columnOf(head_, part * p_.keySize);
            team_.each(part < 2 ? p_.keySize : p_.valueSize, [&](int i) {
                const int column = firstColumn + i;
                float sum = 0;
                for (int age = 0; age < p_.taps && row - age >= first_; ++age) {
                    sum += Team::load(p_.filters, std::int64_t{column + 1} * p_.taps - 1 - age) *
                           Team::load(p_.qkvz, p_.inputIndex(row - age, column));
                }
                x[i] = sum * Team::sigmoid(sum);
            });
            if (part == 2) break;
            const float overLength = 1 / std::sqrt(dot(p_.keySize, x, x) + unitLengthEpsilon);
            team_.each(p_.keySize, [&](int i) { x[i] *= overLength; });
            team_.each(1, [&](int) { own.overLengths[part] = overLength; });
        }
        const float overlap = dot(p_.keySize, own.query, own.key);
        team_.each(1, [&](int) {
            const std::int64_t index = p_.rateIndex(row, head_);
            const DeltaGates gates =
                DeltaGates::from(Team::load(p_.rates, index), Team::load(p_.rates, index + p_.valueHeads),
                                 p_.logRates[head_], p_.stepBiases[head_]);
            own.strength = gates.strength;
            own.decay = gates.decay();
            own.overlap = overlap;
        });
    }

    /// Takes dy back through the gate and the norm of q.S, which is the team's product.
    KEEL_HOST_DEVICE void backThroughNorm(int row) {
        SweptRow& own = at(row);
        const int size = p_.valueSize;
        const float* const read = team_.product;
        const float scale = p_.queryScale();
        const float overSize = 1 / static_cast<float>(size);
        const float meanSquare = dot(size, read, read) * overSize;
        const float factor = scale / std::sqrt(meanSquare * scale * scale + p_.normEpsilon);
        team_.each(size, [&](int i) {
            const float dy = Team::load(problem_.dy, p_.yIndex(row, head_) + i);
            const float z = Team::load(p_.qkvz, p_.gateIndex(row, head_) + i);
            const float gain = Team::load(p_.gain, i);
            const float sigmoid = Team::sigmoid(z);
            const float normalized = read[i] * factor;
            Team::store(problem_.dqkvz, p_.gateIndex(row, head_) + i, dy * normalized * gain * siluSlope(z, sigmoid));
            team_.gainSums[i] += dy * z * sigmoid * normalized;
            own.dRead[i] = dy * z * sigmoid * gain * factor;
        });
        const float slope = dot(size, own.dRead, read) * overSize * factor * factor;
        team_.each(size, [&](int i) { own.dRead[i] -= slope * read[i]; });
        const float term = dot(size, own.dRead, own.earlierRead);
        team_.each(1, [&](int) { own.readTerm = term; });
    }

    KEEL_HOST_DEVICE void sweepStates() {
        team_.matrix.clear(p_.keySize, p_.valueSize);
        team_.each(p_.valueSize, [&](int i) { team_.gainSums[i] = 0; });
        for (int row = first_; row < end_; ++row) {
            SweptRow& own = at(row);
            team_.matrix.multiply(own.key, team_.product);
            team_.matrix.multiply(own.query, own.earlierRead);
            team_.each(p_.valueSize, [&](int i) {
                const float share = own.strength * own.overlap;
                own.error[i] = own.value[i] - own.decay * team_.product[i];
                own.earlierRead[i] = own.decay * (own.earlierRead[i] - share * team_.product[i]);
                team_.product[i] = own.earlierRead[i] + share * own.value[i];
            });
            team_.matrix.update(own.decay, own.key, own.strength, own.error);
            backThroughNorm(row);
            if (float* const checkpoint = checkpointOf(row)) team_.matrix.store(checkpoint);
        }
        float* const part = problem_.gainParts + problem_.headIndex(sequence_, head_) * p_.valueSize;
        team_.each(p_.valueSize, [&](int i) { part[i] = team_.gainSums[i]; });
    }

    KEEL_HOST_DEVICE void sweepGradients() {
        const int size = p_.valueSize;
        team_.matrix.clear(p_.keySize, size);
        float dLogDecay = 0;
        for (int row = end_ - 1; row >= first_; --row) {
            SweptRow& own = at(row);
            if (const float* const checkpoint = checkpointOf(row)) {
                dLogDecay = decayAfter(row) * team_.sum(size, [&](int i) { return team_.matrix.dotOf(i, checkpoint); });
            }
            team_.matrix.multiply(own.key, team_.product);
            dLogDecay += own.readTerm - decayAfter(row) * own.strength * dot(size, team_.product, own.value);
            team_.each(size, [&](int i) {
                team_.product[i] = decayAfter(row) * team_.product[i] + own.overlap * own.dRead[i];
            });
            team_.matrix.update(decayAfter(row), own.query, 1, own.dRead);
            if (row == first_ || own.decay == 0) dLogDecay = 0;
            const float dStrength = dot(size, team_.product, own.error) * own.strength * (1 - own.strength);
            team_.each(1, [&](int) {
                problem_.logRateParts[problem_.headIndex(row, head_)] = dLogDecay;
                Team::store(problem_.dRates, p_.rateIndex(row, head_), dStrength);
            });
            team_.each(size, [&](int i) {
                own.value[i] = own.strength * team_.product[i];
                storeChannel(row, 2 * p_.keySize + i, own.value[i]);
            });
            team_.matrix.update(1, own.key, -1, own.value);
        }
    }

    KEEL_HOST_DEVICE void sweepTransposedGradients() {
        team_.matrix.clear(p_.valueSize, p_.keySize);
        for (int row = end_ - 1; row >= first_; --row) {
            SweptRow& own = at(row);
            team_.matrix.update(decayAfter(row), own.dRead, 1, own.query);
            team_.matrix.multiply(own.error, own.dKey);
            team_.matrix.update(1, own.value, -1, own.key);
        }
    }

    KEEL_HOST_DEVICE void sweepTransposedStates() {
        float* const product = team_.product;
        team_.matrix.clear(p_.valueSize, p_.keySize);
        for (int row = first_; row < end_; ++row) {
            SweptRow& own = at(row);
            const auto backThroughLength = [&](int part, const float* unit) {
                const float along = dot(p_.keySize, product, unit);
                team_.each(p_.keySize, [&](int i) {
                    storeChannel(row, part * p_.keySize + i, own.overLengths[part] * (product[i] - along * unit[i]));
                });
            };
            team_.matrix.multiply(own.value, product);
            team_.each(p_.keySize, [&](int i) { product[i] = own.strength * own.dKey[i] - own.decay * product[i]; });
            backThroughLength(1, own.key);
            team_.matrix.update(own.decay, own.error, own.strength, own.key);
            team_.matrix.multiply(own.dRead, product);
            backThroughLength(0, own.query);
        }
    }

    const DeltaNetGradientProblem& problem_;
    const DeltaNetProblem& p_;
    Team& team_;
    int sequence_;
    int head_;
    int first_;
    int end_;
};

}  // namespace keel::kernels
