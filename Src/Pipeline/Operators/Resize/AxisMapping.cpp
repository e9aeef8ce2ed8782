#include "Pipeline/Operators/Resize/AxisMapping.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace keel::pipeline {
namespace {

using kernels::Filter;
using kernels::ResampledAxis;

/// The width of a filter that turns `length` source pixels into `extent`.
float widthOf(Filter filter, float length, float extent) {
    constexpr float widest = 8192;
    constexpr auto root2 = std::numbers::sqrt2;
    const float lobes = filter == Filter::Lanczos3 ? 3.F : filter == Filter::Cubic ? 2.F : 1.F;
    const float radius = lobes * length / extent;
    // A Gaussian's goes by way of its sigma, whose rounding can add a tap.
    const float width = filter == Filter::Gaussian
                            ? static_cast<float>(4 * root2) * static_cast<float>(radius / 2 / root2)
                            : 2 * radius;
    return std::min(width, widest);
}

ResampledAxis axisOf(std::int64_t source, const AxisMapping& mapping, const FilterChoice& filters) {
    const float length = std::abs(mapping.end - mapping.start);
    const auto extent = static_cast<float>(mapping.extent);
    const bool shrinks = extent < length;
    const Filter filter = shrinks ? filters.shrinking : filters.growing;
    return {.sourceExtent = static_cast<int>(source),
            .extent = mapping.extent,
            .origin = mapping.start,
            .step = (mapping.end - mapping.start) / extent,
            .filter = filter,
            .width = shrinks && filters.antialias ? widthOf(filter, length, extent) : widthOf(filter, 1, 1)};
}

/// The source pixels that an axis may read.
struct Reach {
    int begin = 0;
    int length = 0;
};

Reach reachOf(const ResampledAxis& axis, const AxisMapping& mapping) {
    const auto inside = [&](float position) {
        return static_cast<int>(std::clamp<double>(position, 0, axis.sourceExtent));
    };
    const auto [low, high] = std::minmax(mapping.start, mapping.end);
    const int begin = inside(std::floor(low - axis.radius()));
    return {begin, inside(std::ceil(high - axis.radius() + static_cast<float>(axis.support()))) - begin};
}

/// The axis that DALI filters first, by its estimate of each order's cost.
int firstAxisOf(std::span<const ResampledAxis> axes, const PerAxis<Reach>& reaches) {
    constexpr PerAxis<float> tapCosts{1.4F, 1.F, 1.2F};
    constexpr float storeCost = 3;
    const int last = static_cast<int>(axes.size()) - 1;

    int best = last;
    float least = std::numeric_limits<float>::infinity();
    PerAxis<int> order{0, 1, 2};  // Counted from the innermost.
    do {
        PerAxis<double> extents{1, 1, 1};
        for (int axis = 0; axis <= last; ++axis) extents[axis] = reaches[axis].length;
        float cost = 0;
        for (const int inner : std::span{order}.first(axes.size())) {
            extents[last - inner] = axes[last - inner].extent;
            const auto pixels = static_cast<float>(extents[0] * extents[1] * extents[2]);
            // DALI pairs each axis with the support of the opposite one.
            cost += tapCosts[inner] * (static_cast<float>(axes[inner].support()) * pixels) + pixels * storeCost;
        }
        if (cost < least) {
            least = cost;
            best = last - order[0];
        }
    } while (std::next_permutation(order.begin(), order.begin() + last + 1));
    return best;
}

}  // namespace

PerAxis<ResampledAxis> resampledAxes(std::span<const std::int64_t> source, const PerAxis<AxisMapping>& mappings,
                                     const FilterChoice& filters) {
    const int rank = static_cast<int>(source.size());
    PerAxis<ResampledAxis> axes;
    PerAxis<Reach> reaches;
    for (int axis = 0; axis < rank; ++axis) {
        axes[axis] = axisOf(source[axis], mappings[axis], filters);
        axes[axis].accumulates = axis < rank - 1;
        reaches[axis] = reachOf(axes[axis], mappings[axis]);
    }

    // On all axes but its first, DALI counts positions from the start of the reach. That changes how they round, and so
    // which pixel is the nearest.
    const int first = firstAxisOf(std::span{axes}.first(rank), reaches);
    for (int axis = 0; axis < rank; ++axis) {
        if (axis == first) continue;
        axes[axis].shift = reaches[axis].begin;
        axes[axis].origin -= static_cast<float>(reaches[axis].begin);
    }
    return axes;
}

}  // namespace keel::pipeline
