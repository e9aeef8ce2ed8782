#include "Pipeline/Kernels/Rearrange/Window.h"

#include <algorithm>

namespace keel::kernels {

Window Window::over(const TensorView& tensor) noexcept {
    Window window{.rank = tensor.shape.rank(), .from = tensor.data};
    std::int64_t stride = 1;
    for (int axis = window.rank - 1; axis >= 0; --axis) {
        window.axes[axis] = {.extent = tensor.shape[axis], .count = tensor.shape[axis], .stride = stride};
        stride *= tensor.shape[axis];
    }
    return window;
}

TensorShape Window::shape() const {
    std::array<std::int64_t, TensorShape::maxRank> extents{};
    for (int axis = 0; axis < rank; ++axis) extents[axis] = axes[axis].extent;
    return TensorShape{std::span{extents}.first(rank)};
}

std::int64_t Window::elements() const noexcept {
    std::int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= axes[axis].extent;
    return product;
}

bool Window::isInside() const noexcept {
    return std::ranges::all_of(std::span{axes}.first(rank), &Axis::isInside);
}

void Window::select(int axis, std::int64_t start, std::int64_t extent) noexcept {
    Axis& kept = axes[axis];
    const std::int64_t lead = std::clamp<std::int64_t>(kept.lead - start, 0, extent);
    const std::int64_t count = std::clamp<std::int64_t>(kept.lead + kept.count - start, 0, extent) - lead;
    if (count > 0) origin += (start + lead - kept.lead) * kept.stride;
    firstChannel += start * kept.channelStep;
    kept = {extent, lead, count, kept.stride, kept.channelStep};
}

void Window::reverse(int axis) noexcept {
    Axis& turned = axes[axis];
    origin += (turned.count - 1) * turned.stride;
    turned.stride = -turned.stride;
    turned.lead = turned.extent - turned.lead - turned.count;
}

void Window::permute(std::span<const int> order) noexcept {
    const auto before = axes;
    for (int axis = 0; axis < rank; ++axis) axes[axis] = before[order[axis]];
}

void Window::collapse() noexcept {
    const auto joins = [](const Axis& outer, const Axis& inner) {
        return inner.isInside() && outer.stride == inner.stride * inner.extent &&
               outer.channelStep + inner.channelStep == 0;
    };
    bool isOutside = false;
    int kept = 0;
    for (const Axis inner : std::span{axes}.first(rank)) {
        isOutside |= inner.count == 0;
        if (inner.extent == 1) continue;
        if (kept > 0 && joins(axes[kept - 1], inner)) {
            Axis& outer = axes[kept - 1];
            outer = {outer.extent * inner.extent, outer.lead * inner.extent, outer.count * inner.extent, inner.stride};
        } else {
            axes[kept++] = inner;
        }
    }
    if (kept == 0) axes[kept++] = {};
    if (isOutside) axes[0].count = 0;
    rank = kept;
}

}  // namespace keel::kernels
