#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "Compute/Tensor.h"

namespace keel::kernels {

/// A strided view of a tensor that may skip, reverse, reorder and overhang its axes.
struct Window {
    struct Axis {
        std::int64_t extent = 1;
        std::int64_t lead = 0;         ///< How many places come before the tensor begins.
        std::int64_t count = 1;        ///< How many lie inside it.
        std::int64_t stride = 0;       ///< In the tensor's elements.
        std::int64_t channelStep = 0;  ///< One if each place has a channel of its own.

        bool isInside() const noexcept { return count == extent; }
    };

    std::array<Axis, TensorShape::maxRank> axes;
    int rank = 0;
    const void* from = nullptr;
    std::int64_t origin = 0;  ///< The index in `from` of the first element that lies inside on every axis.
    std::int64_t firstChannel = 0;
    void* to = nullptr;  ///< Where the view is written out densely.

    /// The whole tensor as it is.
    static Window over(const TensorView& tensor) noexcept;

    /// Throws std::invalid_argument if no tensor can be that large.
    TensorShape shape() const;
    std::int64_t elements() const noexcept;
    bool isInside() const noexcept;

    /// Keeps `extent` places from `start` on, which may lie past either end.
    void select(int axis, std::int64_t start, std::int64_t extent) noexcept;
    void reverse(int axis) noexcept;
    /// Axis i becomes what axis order[i] was.
    void permute(std::span<const int> order) noexcept;
    /// Joins and drops the axes that need no index of their own.
    void collapse() noexcept;
};

}  // namespace keel::kernels
