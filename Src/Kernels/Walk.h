#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"

namespace keel::kernels {

/// In elements, for each axis of a shape.
using Strides = std::array<std::int64_t, TensorShape::maxRank>;

/// Those of a dense tensor that is broadcast to `rank` axes. They are zero wherever it has only one place.
inline Strides stridesOf(const TensorShape& shape, int rank) {
    Strides strides{};
    std::int64_t stride = 1;
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
        strides[axis + rank - shape.rank()] = shape[axis] == 1 ? 0 : stride;
        stride *= shape[axis];
    }
    return strides;
}

/// A number for each of several tensors.
template <int Tensors>
struct Offsets {
    std::int64_t of[Tensors]{};

    KEEL_HOST_DEVICE std::int64_t operator[](int tensor) const { return of[tensor]; }
    KEEL_HOST_DEVICE void advance(const Offsets& strides, std::int64_t steps) {
        for (int tensor = 0; tensor < Tensors; ++tensor) of[tensor] += strides[tensor] * steps;
    }
    bool operator==(const Offsets&) const = default;
};

/// A loop nest over several tensors at once, each with its own strides. The last axis is the innermost.
template <int Tensors>
struct Walk {
    struct Axis {
        std::int64_t extent = 1;
        Offsets<Tensors> strides;
    };

    std::array<Axis, TensorShape::maxRank> axes;
    int rank = 0;
    Offsets<Tensors> origin;

    /// It has as few axes as it can, but at least one.
    static Walk over(const TensorShape& shape, const std::array<Strides, Tensors>& strides) {
        Walk walk{.rank = shape.rank()};
        for (int axis = 0; axis < shape.rank(); ++axis) {
            walk.axes[axis].extent = shape[axis];
            for (int tensor = 0; tensor < Tensors; ++tensor) walk.axes[axis].strides.of[tensor] = strides[tensor][axis];
        }
        return walk.collapsed();
    }

    /// Joins and drops the axes that need no index of their own.
    Walk collapsed() const {
        Walk walk{.origin = origin};
        for (int axis = 0; axis < rank; ++axis) {
            const Axis& inner = axes[axis];
            if (inner.extent == 1) continue;
            Offsets<Tensors> span;
            span.advance(inner.strides, inner.extent);
            if (walk.rank > 0 && walk.last().strides == span) {
                walk.last() = {walk.last().extent * inner.extent, inner.strides};
            } else {
                walk.axes[walk.rank++] = inner;
            }
        }
        walk.rank = std::max(walk.rank, 1);
        return walk;
    }

    Axis& last() { return axes[rank - 1]; }
    const Axis& last() const { return axes[rank - 1]; }

    std::int64_t steps() const {
        std::int64_t product = 1;
        for (int axis = 0; axis < rank; ++axis) product *= axes[axis].extent;
        return product;
    }

    /// Only `count` places of one axis, from `first` on.
    Walk narrowed(int axis, std::int64_t first, std::int64_t count) const {
        Walk walk = *this;
        walk.origin.advance(axes[axis].strides, first);
        walk.axes[axis].extent = count;
        return walk;
    }

    /// Covers the walk with calls of use(piece), each of at most `mostSteps`.
    template <class Use>
    void forEachPiece(std::int64_t mostSteps, const Use& use) const {
        if (steps() <= mostSteps) return use(*this);
        int axis = 0;
        while (axes[axis].extent == 1) ++axis;
        const std::int64_t half = axes[axis].extent / 2;
        narrowed(axis, 0, half).forEachPiece(mostSteps, use);
        narrowed(axis, half, axes[axis].extent - half).forEachPiece(mostSteps, use);
    }

    /// Covers the steps from `begin` to `end`, which are not none, with calls of use(offsets, count) along the last
    /// axis.
    template <class Use>
    void forEachRun(std::int64_t begin, std::int64_t end, const Use& use) const {
        Offsets<Tensors> at = origin;
        std::array<std::int64_t, TensorShape::maxRank> place{};
        std::int64_t rest = begin;
        for (int axis = rank - 1; axis >= 0; --axis) {
            place[axis] = axis > 0 ? rest % axes[axis].extent : rest;
            if (axis > 0) rest /= axes[axis].extent;
            at.advance(axes[axis].strides, place[axis]);
        }
        while (begin < end) {
            const std::int64_t count = std::min(end - begin, last().extent - place[rank - 1]);
            use(at, count);
            begin += count;
            for (int axis = rank - 1; axis > 0; --axis) {
                at.advance(axes[axis].strides, -place[axis]);
                place[axis] = 0;
                at.advance(axes[axis - 1].strides, 1);
                if (++place[axis - 1] < axes[axis - 1].extent) break;
            }
        }
    }
};

}  // namespace keel::kernels
