#pragma once

#include <cstdint>

#include "Kernels/Reciprocal.h"
#include "Kernels/Walk.h"

namespace keel::kernels {

/// A longer walk goes in pieces, so that threads can count in 32 bits.
inline constexpr std::int64_t mostGridSteps = 1 << 30;

/// A walk in which a thread finds any step without dividing. Pass it as __grid_constant__, since it is indexed.
template <int Tensors>
class GridWalk {
public:
    /// The walk must not be empty.
    explicit GridWalk(const Walk<Tensors>& walk)
        : origin_(walk.origin), rank_(walk.rank), steps_(static_cast<int>(walk.steps())) {
        for (int axis = 0; axis < rank_; ++axis) {
            const auto& [extent, strides] = walk.axes[axis];
            axes_[axis] = {strides, Reciprocal{extent}, static_cast<int>(extent)};
        }
    }

    __device__ int steps() const { return steps_; }

    __device__ Offsets<Tensors> operator[](int step) const {
        Offsets<Tensors> at = origin_;
#pragma unroll 1
        for (int axis = rank_ - 1; axis > 0; --axis) {
            const int outer = axes_[axis].reciprocal.quotientOf(step);
            at.advance(axes_[axis].strides, step - outer * axes_[axis].extent);
            step = outer;
        }
        at.advance(axes_[0].strides, step);
        return at;
    }

private:
    struct Axis {
        Offsets<Tensors> strides;
        Reciprocal reciprocal;
        int extent = 1;
    };

    Axis axes_[TensorShape::maxRank];
    Offsets<Tensors> origin_;
    int rank_;
    int steps_;
};

}  // namespace keel::kernels
