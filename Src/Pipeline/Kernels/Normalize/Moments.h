#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Kernels/Normalize/Normalize.h"

namespace keel::kernels {

/// Sums for the shifted-data variance: values are measured from one of them, the pivot, so that a large mean causes no
/// catastrophic cancellation. For small integers they are exact, and so the same in any order.
struct Moments {
    double count;
    double pivot;
    double sum;
    double squares;

    KEEL_HOST_DEVICE void add(const Moments& other) {
        if (other.count == 0) return;
        if (count == 0) pivot = other.pivot;
        const double distance = other.pivot - pivot;
        count += other.count;
        sum += other.sum + other.count * distance;
        squares += other.squares + distance * (2 * other.sum + other.count * distance);
    }
};

/// What elements of T are summed in, as many as `mostTerms` at a time.
template <class T>
using SumOf = std::conditional_t<sizeof(T) == 1, std::int32_t, double>;
inline constexpr std::int64_t mostTerms = 1 << 15;

/// Turns a group's moments into the terms of (input - centre) * gain + offset.
struct Coefficients {
    NormalizeFormula formula;
    /// Null if measured. A step of zero gives all groups the same.
    struct Given {
        const double* values;
        std::int64_t step;
    } means, deviations;

    bool areDouble;  ///< Or else float.
    void* centres;
    void* gains;
    void* offsets;

    // Products that feed a sum are fused by hand, so that both devices round alike.
    KEEL_HOST_DEVICE void write(std::int64_t group, const Moments& moments) const {
        const double drift = moments.sum / moments.count;
        double mean = moments.pivot + drift;
        double spread = fma(-drift, moments.sum, moments.squares);
        if (means.values != nullptr) {
            const double given = means.values[group * means.step];
            spread = fma(moments.count * (mean - given), mean - given, spread);
            mean = given;
        }
        const double deviation = deviationOf(group, spread, moments.count);
        const double gain = deviation == 0 ? 0 : formula.scale / deviation;
        const double centre = areDouble ? mean : static_cast<float>(mean);
        put(centres, group, centre);
        put(gains, group, gain);
        put(offsets, group, fma(centre - mean, gain, formula.shift));  // Makes up for the rounding of the centre.
    }

private:
    KEEL_HOST_DEVICE double deviationOf(std::int64_t group, double spread, double count) const {
        if (deviations.values != nullptr) {
            const double given = deviations.values[group * deviations.step];
            return formula.epsilon == 0 ? given : sqrt(fma(given, given, formula.epsilon));
        }
        return sqrt((count <= formula.ddof || spread < 0 ? 0 : spread / (count - formula.ddof)) + formula.epsilon);
    }

    KEEL_HOST_DEVICE void put(void* terms, std::int64_t group, double term) const {
        if (areDouble) {
            static_cast<double*>(terms)[group] = term;
        } else {
            static_cast<float*>(terms)[group] = static_cast<float>(term);
        }
    }
};

}  // namespace keel::kernels
