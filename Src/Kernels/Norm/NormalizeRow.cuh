#pragma once

#include "Compute/LayerOptions.h"
#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/Cuda/Rows.cuh"

namespace keel::kernels {

struct RowNorm {
    NormKind kind;
    float epsilon;
    float gainOffset;
    const void* gain;
    const void* bias;
};

/// The norm of one row, which a whole block works out. The variance is taken about the mean, in a pass of its own, so
/// that a large mean cannot cancel it.
template <class T, int N>
class Normalizer {
public:
    __device__ Normalizer(const RowNorm& norm, const RowShare<T, N>& row, std::int64_t width) : norm_(norm) {
        const auto meanOf = [&](auto term) {
            const float share = row.fold(0, [&](float sum, float value) { return sum + term(value); });
            return reduceBlock(share, Sum{}) / static_cast<float>(width);
        };
        mean_ = norm.kind == NormKind::Layer ? meanOf([](float value) { return value; }) : 0;
        scale_ = rsqrtf(meanOf([this](float value) { return (value - mean_) * (value - mean_); }) + norm.epsilon);
    }

    __device__ Floats<N> operator()(std::int64_t column, Floats<N> pack, const Floats<N>& gains) const {
        const Floats<N> biases = loadPackOrZeros<T, N>(norm_.bias, column);
#pragma unroll
        for (int i = 0; i < N; ++i) pack[i] = (pack[i] - mean_) * scale_ * (gains[i] + norm_.gainOffset) + biases[i];
        return pack;
    }

private:
    RowNorm norm_;
    float mean_;
    float scale_;
};

/// A block normalizes one row.
template <class T, int N>
__device__ void normalizeRow(const RowNorm& norm, std::int64_t width, const T* x, T* y, const T* addend = nullptr) {
    const RowShare<T, N> row{x, width};
    const Normalizer<T, N> normalizer{norm, row, width};
    row.forEach([&](std::int64_t column, Floats<N> pack) {
        pack = normalizer(column, pack, loadPack<T, N>(norm.gain, column));
        if (addend != nullptr) {
            const Floats<N> added = loadPack<T, N>(addend, column);
#pragma unroll
            for (int i = 0; i < N; ++i) pack[i] += added[i];
        }
        storePack<T, N>(y, column, pack);
    });
}

}  // namespace keel::kernels
