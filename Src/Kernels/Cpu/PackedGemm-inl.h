// The packed GEMM under linear layers and attention. Included once for each target.
#if defined(KEEL_PACKED_GEMM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_PACKED_GEMM_INL_H
#undef KEEL_PACKED_GEMM_INL_H
#else
#define KEEL_PACKED_GEMM_INL_H
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

// The right-hand matrix is packed as micropanels of [depth][micropanelWidth], and the left is read where it lies. A
// tile of sums stays in registers. Each sum adds its terms in order of depth, so how the work is cut never changes a
// bit.
inline constexpr int tileRows = 6;
inline constexpr int micropanelVectors = HWY_REGISTERS >= 32 ? 4 : 2;
inline constexpr int micropanelWidth = micropanelVectors * lanes;

/// What the 32-bit words of both matrices hold.
enum class Words : std::uint8_t {
    Float,
    Bf16Pair,  ///< Two neighbours in depth, for targets that multiply both in one instruction.
};

HWY_INLINE void transpose(Vector (&square)[lanes]) {
    HWY_UNROLL(4)
    for (int round = 1; round < lanes; round *= 2) {
        Vector mixed[lanes];
        HWY_UNROLL(8)
        for (int i = 0; i < lanes / 2; ++i) {
            mixed[2 * i] = hn::InterleaveWholeLower(floats, square[i], square[i + lanes / 2]);
            mixed[2 * i + 1] = hn::InterleaveWholeUpper(floats, square[i], square[i + lanes / 2]);
        }
        HWY_UNROLL(16)
        for (int i = 0; i < lanes; ++i) square[i] = mixed[i];
    }
}

template <class T>
HWY_INLINE void packSquare(const T* from, std::int64_t stride, float* to) {
    Vector square[lanes];
    HWY_UNROLL(16)
    for (int i = 0; i < lanes; ++i) square[i] = loadVector(from + i * stride);
    transpose(square);
    HWY_UNROLL(16)
    for (int i = 0; i < lanes; ++i) storeVector(square[i], to + i * std::int64_t{micropanelWidth});
}

/// Makes the first `count` rows of a matrix the columns of a micropanel, and zeroes its other columns. The micropanel
/// needs room for `depth` rounded up to whole vectors.
inline HWY_NOINLINE void packTransposed(Source matrix, std::int64_t stride, int count, int depth, float* micropanel) {
    for (int column = 0; column < micropanelWidth; column += lanes) {
        forVectors(depth, [&](std::int64_t k, int deep) {
            float* const to = micropanel + k * micropanelWidth + column;
            if (deep == lanes && column + lanes <= count) {
                return (matrix + (column * stride + k)).visit([&](const auto* from) { packSquare(from, stride, to); });
            }
            HWY_ALIGN float edge[lanes][lanes] = {};
            for (int i = 0; i < std::min(lanes, count - column); ++i) {
                storeVector(matrix.load((column + i) * stride + k, deep), edge[i]);
            }
            packSquare(edge[0], lanes, to);
        });
    }
}

/// Makes the first `count` columns of a matrix the columns of a micropanel, and zeroes its other columns.
inline HWY_NOINLINE void packAsIs(Source matrix, std::int64_t stride, int count, int depth, float* micropanel) {
    for (std::int64_t k = 0; k < depth; ++k) {
        for (int column = 0; column < micropanelWidth; column += lanes) {
            const Vector values = column < count ? matrix.load(k * stride + column, count - column) : splat(0);
            storeVector(values, micropanel + k * micropanelWidth + column);
        }
    }
}

/// sums = left * micropanel, added to what the sums held if `accumulates`.
struct TileProduct {
    const float* left;  ///< [rows][depth]
    std::int64_t leftStride;
    const float* micropanel;
    int depth;
    float* sums;  ///< [rows][micropanelWidth]
    std::int64_t sumStride;
    bool accumulates;
};

template <Words words>
HWY_INLINE Vector multiplyAdd(Vector a, Vector b, Vector sum) {
    if constexpr (words == Words::Float) {
        return hn::MulAdd(a, b, sum);
    } else {
        const hn::Repartition<hwy::bfloat16_t, Floats> pairs;
        Vector unused = splat(0);  // Only the emulation of this instruction needs a second sum.
        return hn::ReorderWidenMulAccumulate(floats, hn::BitCast(pairs, a), hn::BitCast(pairs, b), sum, unused);
    }
}

/// The GEMM microkernel. It multiplies from one to tileRows rows.
template <Words words = Words::Float, int rows = tileRows>
HWY_NOINLINE void multiplyTile(const TileProduct& product, int liveRows) {
    if constexpr (rows > 1) {
        if (liveRows < rows) return multiplyTile<words, rows - 1>(product, liveRows);
    }
    const auto [left, leftStride, micropanel, depth, out, outStride, accumulates] = product;

    Vector sums[rows * micropanelVectors];
    HWY_UNROLL(24)
    for (int i = 0; i < rows * micropanelVectors; ++i) {
        sums[i] = accumulates ? loadVector(out + i / micropanelVectors * outStride + i % micropanelVectors * lanes)
                              : splat(0);
    }
    for (std::int64_t k = 0; k < depth; ++k) {
        HWY_UNROLL(6)
        for (int row = 0; row < rows; ++row) {
            float word = 0;
            std::memcpy(&word, left + row * leftStride + k, sizeof word);  // A pair may be aligned only to its half.
            HWY_UNROLL(4)
            for (int v = 0; v < micropanelVectors; ++v) {
                Vector& sum = sums[row * micropanelVectors + v];
                sum =
                    multiplyAdd<words>(splat(word), loadVector(micropanel + (k * micropanelVectors + v) * lanes), sum);
            }
        }
    }
    HWY_UNROLL(24)
    for (int i = 0; i < rows * micropanelVectors; ++i) {
        storeVector(sums[i], out + i / micropanelVectors * outStride + i % micropanelVectors * lanes);
    }
}

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
