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

/// A block normalizes one row. The variance is taken about the mean, in a pass of its own, so that a large mean
/// cannot cancel it.
template <class T, int N>
__device__ void normalizeRow(const RowNorm& norm, std::int64_t width, const T* x, T* y, const T* addend = nullptr) {
    const RowShare<T, N> row{x, width};
    const auto meanOf = [&](auto term) {
        const float share = row.fold(0, [&](float sum, float value) { return sum + term(value); });
        return reduceBlock(share, Sum{}) / static_cast<float>(width);
    };
    const float mean = norm.kind == NormKind::Layer ? meanOf([](float value) { return value; }) : 0;
    const float scale = rsqrtf(meanOf([mean](float value) { return (value - mean) * (value - mean); }) + norm.epsilon);

    row.forEach([&](std::int64_t column, Floats<N> pack) {
        const Floats<N> gains = loadPack<T, N>(norm.gain, column);
        const Floats<N> biases = loadPackOrZeros<T, N>(norm.bias, column);
#pragma unroll
        for (int i = 0; i < N; ++i) pack[i] = (pack[i] - mean) * scale * (gains[i] + norm.gainOffset) + biases[i];
        if (addend != nullptr) {
            const Floats<N> added = loadPack<T, N>(addend, column);
#pragma unroll
            for (int i = 0; i < N; ++i) pack[i] += added[i];
        }
        storePack<T, N>(y, column, pack);
    });
}

}  // namespace keel::kernels
