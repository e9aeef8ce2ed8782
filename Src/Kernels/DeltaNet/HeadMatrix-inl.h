// A head's state on the CPU. Included once for each target.
#if defined(KEEL_HEAD_MATRIX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_HEAD_MATRIX_INL_H
#undef KEEL_HEAD_MATRIX_INL_H
#else
#define KEEL_HEAD_MATRIX_INL_H
#endif

#include <algorithm>
#include <array>

#include "Kernels/Cpu/Math-inl.h"
#include "Kernels/DeltaNet/DeltaNet.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

using kernels::maxDeltaHeadSize;

/// A matrix, kept in strips of columns that each fit the L1 cache. A row vector has room for maxDeltaHeadSize elements.
class HeadMatrix {
public:
    void clear(int rows, int columns) {
        rows_ = rows;
        columns_ = columns;
        for (int strip = 0; strip * stripWidth < columns; ++strip) std::fill_n(strips_[strip], rows * stripWidth, 0.0F);
    }

    void load(const float* from) {
        forPieces([&](float* own, int stored, int count) { std::copy_n(from + stored, count, own); });
    }
    void store(float* to) {
        forPieces([&](const float* own, int stored, int count) { std::copy_n(own, count, to + stored); });
    }

    /// Of one column and the same of a stored matrix.
    float dotOf(int column, const float* stored) const {
        float sum = 0;
        for (int row = 0; row < rows_; ++row) {
            sum +=
                strips_[column / stripWidth][row * stripWidth + column % stripWidth] * stored[row * columns_ + column];
        }
        return sum;
    }

    /// product = column . M
    void multiply(const float* column, float* product) const {
        for (int first = 0; first < columns_; first += stripWidth) {
            const float* element = strips_[first / stripWidth];
            std::array<Vector, stripVectors> sums;
            sums.fill(splat(0));
            for (int row = 0; row < rows_; ++row) {
                for (Vector& sum : sums) {
                    sum = hn::MulAdd(splat(column[row]), loadVector(element), sum);
                    element += lanes;
                }
            }
            for (int i = 0; i < stripVectors; ++i) storeVector(sums[i], product + (first + i * lanes));
        }
    }

    /// M = decay * M + column * factor * row
    void update(float decay, const float* column, float factor, const float* row) {
        for (int first = 0; first < columns_; first += stripWidth) {
            float* element = strips_[first / stripWidth];
            std::array<Vector, stripVectors> terms;
            for (int i = 0; i < stripVectors; ++i) {
                const int start = first + i * lanes;
                terms[i] = splat(factor) * firstOr(loadVector(row + start), std::max(columns_ - start, 0), 0);
            }
            for (int i = 0; i < rows_; ++i) {
                const Vector scalar = splat(column[i]);
                for (const Vector& term : terms) {
                    storeVector(hn::MulAdd(scalar, term, splat(decay) * loadVector(element)), element);
                    element += lanes;
                }
            }
        }
    }

private:
    static constexpr int stripVectors = 4;
    static constexpr int stripWidth = stripVectors * lanes;

    /// Calls body(a row of a strip, its place in a dense matrix, its width).
    template <class Body>
    void forPieces(const Body& body) {
        for (int row = 0; row < rows_; ++row) {
            for (int first = 0; first < columns_; first += stripWidth) {
                body(&strips_[first / stripWidth][row * stripWidth], row * columns_ + first,
                     std::min(stripWidth, columns_ - first));
            }
        }
    }

    HWY_ALIGN float strips_[maxDeltaHeadSize / stripWidth][maxDeltaHeadSize * stripWidth];
    int rows_;
    int columns_;
};

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
