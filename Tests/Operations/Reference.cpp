#include "Operations/Reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>

#include "Operations/ReferenceAttention.h"

namespace keel::reference {
namespace {

double dot(const double* a, const double* b, std::int64_t count) {
    return std::transform_reduce(a, a + count, b, 0.0);
}

void softmaxInPlace(std::span<double> row) {
    const double largest = *std::ranges::max_element(row);
    double total = 0;
    for (double& value : row) total += value = std::isinf(largest) ? 0 : std::exp(value - largest);
    for (double& value : row) value = total == 0 ? 0 : value / total;
}

/// One for the pairs that YaRN scales, and zero for those that it keeps.
double yarnRamp(const Rotary& rotary, int pair, int headSize) {
    // Pair i turns originalContext / (2 pi) / theta^(2i / headSize) times.
    const double firstPairTurns = static_cast<double>(rotary.originalContext) / 2 / std::numbers::pi;
    const double octavesPerPair = std::log2(rotary.theta) * 2 / headSize;
    double low = std::log2(firstPairTurns / rotary.fastTurns) / octavesPerPair;
    double high = std::log2(firstPairTurns / rotary.slowTurns) / octavesPerPair;
    if (rotary.blendsWholePairs) {
        low = std::floor(low);
        high = std::ceil(high);
    }
    low = std::max(low, 0.0);
    high = std::min(high, headSize - 1.0);
    if (pair <= low) return 0;
    return pair >= high ? 1 : (pair - low) / (high - low);
}

double radiansPerPosition(const Rotary& rotary, int pair, int headSize) {
    if (2 * (pair + 1) > rotary.turningShare * headSize) return 0;
    const double plain = 1 / std::pow(rotary.theta, 2.0 * pair / headSize);
    if (rotary.scaling == RotaryScaling::LongRope) return plain / rotary.shortFactors[pair];
    if (rotary.scaling == RotaryScaling::Yarn) {
        const double ramp = yarnRamp(rotary, pair, headSize);
        return (1 - ramp) * plain + ramp * plain / rotary.factor;
    }
    if (rotary.scaling != RotaryScaling::Llama3)
        return rotary.scaling == RotaryScaling::None ? plain : plain / rotary.factor;
    const double wavelength = 2 * std::numbers::pi / plain;
    const auto original = static_cast<double>(rotary.originalContext);
    if (wavelength < original / rotary.highFrequencyFactor) return plain;
    if (wavelength > original / rotary.lowFrequencyFactor) return plain / rotary.factor;
    const double blend =
        (original / wavelength - rotary.lowFrequencyFactor) / (rotary.highFrequencyFactor - rotary.lowFrequencyFactor);
    return (1 - blend) * plain / rotary.factor + blend * plain;
}

}  // namespace

double rootMeanSquare(const std::vector<double>& values) {
    double squares = 0;
    for (const double value : values) squares += value * value;
    return values.empty() ? 0 : std::sqrt(squares / static_cast<double>(values.size()));
}

Matrix tabulate(std::int64_t rows, std::int64_t width,
                const std::function<double(std::int64_t, std::int64_t)>& element) {
    Matrix result{rows, width};
    for (std::int64_t i = 0; i < rows * width; ++i) result.values[i] = element(i / width, i % width);
    return result;
}

Matrix transpose(const Matrix& x) {
    return tabulate(x.width, x.rows, [&](auto r, auto c) { return x(c, r); });
}

Matrix columns(const Matrix& x, std::int64_t first, std::int64_t count) {
    return tabulate(x.rows, count, [&](auto r, auto c) { return x(r, first + c); });
}

Matrix operator+(const Matrix& a, const Matrix& b) {
    return tabulate(a.rows, a.width, [&](auto r, auto c) { return a(r, c) + b(r % b.rows, c); });
}

Matrix operator*(const Matrix& a, const Matrix& b) {
    return tabulate(a.rows, a.width, [&](auto r, auto c) { return a(r, c) * b(r % b.rows, c); });
}

Matrix product(const Matrix& x, const Matrix& weight) {
    return tabulate(x.rows, weight.rows,
                    [&](auto r, auto c) { return dot(&x.values[r * x.width], &weight.values[c * x.width], x.width); });
}

Matrix activated(const Matrix& x, Activation activation) {
    return tabulate(x.rows, x.width, [&](auto r, auto c) {
        const double v = x(r, c);
        switch (activation) {
            case Activation::Relu: return std::max(v, 0.0);
            case Activation::Gelu: return v * std::erfc(-v / std::numbers::sqrt2) / 2;
            case Activation::GeluTanh:
                return v * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v))) / 2;
            case Activation::Tanh: return std::tanh(v);
            case Activation::Silu: return v / (1 + std::exp(-v));
            default: return v;
        }
    });
}

Matrix normalized(const Matrix& x, NormKind kind, double epsilon) {
    Matrix y = x;
    const auto width = static_cast<double>(x.width);
    for (std::int64_t r = 0; r < x.rows; ++r) {
        const std::span row{&y(r, 0), static_cast<std::size_t>(x.width)};
        const double mean = kind == NormKind::Layer ? std::reduce(row.begin(), row.end()) / width : 0;
        for (double& value : row) value -= mean;
        const double deviation = std::sqrt(dot(row.data(), row.data(), x.width) / width + epsilon);
        for (double& value : row) value /= deviation;
    }
    return y;
}

Matrix probabilities(const Matrix& x) {
    Matrix y = x;
    for (std::int64_t r = 0; r < x.rows; ++r) softmaxInPlace({&y(r, 0), static_cast<std::size_t>(x.width)});
    return y;
}

Matrix rotated(const Matrix& x, const std::vector<std::int32_t>& positions, int headSize, const Rotary& rotary) {
    const int width = rotary.width > 0 ? rotary.width : headSize;
    const int half = width / 2;
    return tabulate(x.rows, x.width, [&](auto r, auto c) {
        const auto element = static_cast<int>(c % headSize);
        if (element >= width) return x(r, c);
        const double angle = positions[r] * radiansPerPosition(rotary, element % half, width);
        const double partner = element < half ? -x(r, c + half) : x(r, c - half);
        return rotary.magnitude * (x(r, c) * std::cos(angle) + partner * std::sin(angle));
    });
}

Matrix rotatedInSequence(const Matrix& x, const std::vector<std::int32_t>& positions, int headSize, Rotary rotary,
                         std::int64_t length, bool areQueries) {
    if (length > rotary.originalContext) rotary.shortFactors = rotary.longFactors;
    const Matrix y = rotated(x, positions, headSize, rotary);
    return tabulate(y.rows, y.width, [&](auto r, auto c) {
        const double contexts = std::floor(std::max(positions[r], 0) / static_cast<double>(rotary.originalContext));
        return y(r, c) * (areQueries ? 1 + rotary.queryGrowth * std::log1p(contexts) : 1);
    });
}

Matrix roundedToFp8(const Matrix& x, int headSize, double nudge) {
    Matrix y = x;
    for (std::size_t first = 0; first < y.values.size(); first += headSize) {
        const std::span head = std::span{y.values}.subspan(first, headSize);
        double largest = 0;
        for (const double value : head) largest = std::max(largest, std::abs(value));
        double scale = 0x1p-15;
        while (largest > 448 * scale) scale *= 2;
        for (double& value : head) {
            value += nudge * largest;
            const double step = std::ldexp(scale, std::max(std::ilogb(value / scale), -6) - 3);
            value = std::nearbyint(value / step) * step;
        }
    }
    return y;
}

Matrix attended(const Matrix& queries, const Matrix& keys, const Matrix& values, int headSize, double scale,
                std::optional<std::int64_t> window) {
    return attended(queries, keys, values, headSize, {.scale = scale, .window = window});
}

Matrix attended(const Matrix& queries, const Matrix& keys, const Matrix& values, int headSize, const Scoring& scoring) {
    const auto& [scale, window, softCap, sinks] = scoring;
    Matrix y{queries.rows, queries.width};
    const std::int64_t group = queries.width / keys.width;
    for (std::int64_t r = 0; r < y.rows; ++r) {
        std::vector<double> weights(r + (sinks.empty() ? 1 : 2));
        const std::int64_t first = window && *window <= r ? r + 1 - *window : 0;
        for (std::int64_t head = 0; head < y.width / headSize; ++head) {
            const std::int64_t own = head * headSize;
            const std::int64_t shared = head / group * headSize;
            for (std::int64_t k = first; k <= r; ++k) {
                weights[k] =
                    scale * dot(&queries.values[r * y.width + own], &keys.values[k * keys.width + shared], headSize);
                if (softCap) weights[k] = *softCap * std::tanh(weights[k] / *softCap);
            }
            if (!sinks.empty()) weights.back() = sinks[head];
            softmaxInPlace(std::span{weights}.subspan(first));
            for (std::int64_t k = first; k <= r; ++k) {
                for (int e = 0; e < headSize; ++e) y(r, own + e) += weights[k] * values(k, shared + e);
            }
        }
    }
    return y;
}

}  // namespace keel::reference
