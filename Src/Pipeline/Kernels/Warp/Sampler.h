#pragma once

#include <cstdint>

#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Kernels/Batch/RoundedProduct.h"
#include "Pipeline/Kernels/Warp/Warp.h"

// The arithmetic of a warp, which both devices share.
namespace keel::kernels {

/// DALI finds a pixel's source by adding a step to its left neighbour's, and starts afresh after this many. The
/// rounding of those sums decides which pixel is nearest, so it is kept.
inline constexpr int warpStretch = 256;

/// One coordinate of the source of a stretch's first pixel. A volume's rows are numbered through its slices.
template <int Rank>
KEEL_HOST_DEVICE float startOfStretch(const Warping& frame, int coordinate, int row, int stretch) {
    const float (&factors)[3] = frame.map.linear[coordinate];
    const int y = Rank == 2 ? row : row % frame.extents[1];
    float start = frame.map.shift[coordinate] + roundedProduct(factors[0], 0.5F) +
                  roundedProduct(factors[1], static_cast<float>(y) + 0.5F);
    if constexpr (Rank == 3) {
        const int z = row / frame.extents[1];
        start += roundedProduct(factors[2], static_cast<float>(z) + 0.5F);
    }
    for (; stretch > 0; --stretch) start += factors[0] * warpStretch;
    return start;
}

template <int Rank, class From, class To>
class Sampler {
public:
    using Output = To;
    static constexpr int rank = Rank;

    KEEL_HOST_DEVICE Sampler(const WarpRule& rule, const Warping& frame)
        : from_(static_cast<const From*>(frame.from)),
          channels_(frame.channels),
          hasFill_(rule.hasFill),
          fill_(convertElement<To>(rule.fill)),
          blendedFill_(static_cast<float>(convertElement<From>(fill_))) {
        for (int axis = 0, stride = channels_; axis < Rank; stride *= frame.sourceExtents[axis++]) {
            lasts_[axis] = frame.sourceExtents[axis] - 1;
            strides_[axis] = stride;
        }
    }

    KEEL_HOST_DEVICE void nearest(const float (&place)[Rank], To* pixel) const {
        Tap tap;
        for (int axis = 0; axis < Rank; ++axis) tap = tap + tapAt(axis, floorOf(withinReach(place[axis])));
        write(pixel, [&](int channel) {
            const To inside = convertElement<To>(from_[tap.offset + channel]);
            return tap.isFill ? fill_ : inside;
        });
    }

    KEEL_HOST_DEVICE void linear(const float (&place)[Rank], To* pixel) const {
        constexpr int corners = 1 << Rank;
        Tap taps[corners];
        float fractions[Rank];
        for (int axis = 0; axis < Rank; ++axis) {
            const float centre = withinReach(place[axis] - 0.5F);
            const int first = floorOf(centre);
            fractions[axis] = centre - static_cast<float>(first);
            const Tap sides[]{tapAt(axis, first), tapAt(axis, first + 1)};
            for (int corner = 0; corner < corners; ++corner) taps[corner] = taps[corner] + sides[corner >> axis & 1];
        }
        write(pixel, [&](int channel) {
            float values[corners];
            for (int corner = 0; corner < corners; ++corner) {
                const auto inside = static_cast<float>((from_ + taps[corner].offset)[channel]);
                values[corner] = taps[corner].isFill ? blendedFill_ : inside;
            }
            for (int axis = 0; axis < Rank - 1; ++axis) {
                for (int i = 0; i < corners >> (axis + 1); ++i) {
                    values[i] = roundedProduct(values[2 * i], 1 - fractions[axis]) +
                                roundedProduct(values[2 * i + 1], fractions[axis]);
                }
            }
            return convertElement<To>(values[0] + roundedProduct(values[1] - values[0], fractions[Rank - 1]));
        });
    }

private:
    /// A source pixel, which can be read even where the fill stands for it.
    struct Tap {
        int offset = 0;
        bool isFill = false;

        KEEL_HOST_DEVICE Tap operator+(Tap other) const { return {offset + other.offset, isFill || other.isFill}; }
    };

    /// Far outside any source, but still an int. That goes for a NaN too.
    KEEL_HOST_DEVICE static float withinReach(float coordinate) {
        constexpr float farthest = 1 << 30;
        const float raised = coordinate > -farthest ? coordinate : -farthest;
        return raised < farthest ? raised : farthest;
    }

    KEEL_HOST_DEVICE static int floorOf(float coordinate) {
#ifdef __CUDA_ARCH__
        return __float2int_rd(coordinate);
#else
        // Without SSE4, std::floor is a call.
        const int truncated = static_cast<int>(coordinate);
        return truncated - (coordinate < static_cast<float>(truncated) ? 1 : 0);
#endif
    }

    KEEL_HOST_DEVICE Tap tapAt(int axis, int index) const {
        const int raised = index > 0 ? index : 0;
        const int clamped = raised < lasts_[axis] ? raised : lasts_[axis];
        return {clamped * strides_[axis], hasFill_ && clamped != index};
    }

    /// Three colours are all read before any is written, so that their loads overlap.
    template <class ValueOf>
    KEEL_HOST_DEVICE void write(To* pixel, const ValueOf& valueOf) const {
        if (channels_ == 3) {
            const To colours[]{valueOf(0), valueOf(1), valueOf(2)};
            for (int channel = 0; channel < 3; ++channel) pixel[channel] = colours[channel];
            return;
        }
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
        for (int channel = 0; channel < channels_; ++channel) pixel[channel] = valueOf(channel);
    }

    const From* from_;
    int channels_;
    int lasts_[Rank];
    int strides_[Rank];
    bool hasFill_;
    To fill_;
    float blendedFill_;
};

/// Calls body.template operator()<S>() with the rule's Sampler.
template <class Body>
void withSamplerOf(const WarpRule& rule, const Body& body) {
    const auto withTypes = [&]<class From, class To>(From, To) {
        if (rule.rank == 2) return body.template operator()<Sampler<2, From, To>>();
        body.template operator()<Sampler<3, From, To>>();
    };
    const auto withInteger = [&](auto integer) {
        if (rule.from == rule.to) return withTypes(integer, integer);
        if (rule.to == DType::F32) return withTypes(integer, float{});
        withTypes(float{}, integer);
    };
    // NOLINTBEGIN(bugprone-branch-clone): each passes another type.
    switch (rule.from == DType::F32 ? rule.to : rule.from) {
        case DType::U8: return withInteger(std::uint8_t{});
        case DType::I16: return withInteger(std::int16_t{});
        case DType::I32: return withInteger(std::int32_t{});
        default: return withTypes(float{}, float{});
    }
    // NOLINTEND(bugprone-branch-clone)
}

/// Numbers the frames' tasks, each of which is a stretch of some rows. Returns how many there are.
inline std::int64_t assignTasks(std::span<Warping> frames, int rowsInTask) {
    std::int64_t tasks = 0;
    for (Warping& frame : frames) {
        frame.firstTask = tasks;
        tasks += ceilDiv(frame.extents[0], warpStretch) *
                 ceilDiv(std::int64_t{frame.extents[1]} * frame.extents[2], rowsInTask);
    }
    return tasks;
}

/// The part of a frame's output that is one task.
struct WarpTile {
    int stretch;
    int width;
    int firstRow;
    int rows;

    KEEL_HOST_DEVICE WarpTile(const Warping& frame, std::int64_t task, int rowsInTask) {
        const int number = static_cast<int>(task - frame.firstTask);
        const int stretches = ceilDiv(frame.extents[0], warpStretch);
        stretch = number % stretches;
        firstRow = number / stretches * rowsInTask;
        const int columnsLeft = frame.extents[0] - stretch * warpStretch;
        const int rowsLeft = frame.extents[1] * frame.extents[2] - firstRow;
        width = columnsLeft < warpStretch ? columnsLeft : warpStretch;
        rows = rowsLeft < rowsInTask ? rowsLeft : rowsInTask;
    }

    /// Where one of its rows starts in the output.
    KEEL_HOST_DEVICE int offsetOf(const Warping& frame, int row) const {
        return ((firstRow + row) * frame.extents[0] + stretch * warpStretch) * frame.channels;
    }
};

}  // namespace keel::kernels
