#include "Kernels/Copy/Copy.h"

#include <algorithm>
#include <span>

namespace keel::kernels {

CopyUnits::CopyUnits(const CopyProblem& problem) : bytes(static_cast<int>(sizeOf(problem.type))), walk(problem.walk) {
    if (walk.last().strides != Offsets<2>{1, 1}) return;
    const auto outerAxes = std::span{walk.axes}.first(walk.rank - 1);
    std::int64_t lengths = walk.last().extent;
    for (const auto& axis : outerAxes) lengths |= axis.strides[0] | axis.strides[1];
    const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(problem.from) |
                                reinterpret_cast<std::uintptr_t>(problem.to) | lengths * bytes | sizeof(Widest);
    const int elements = static_cast<int>(bits & (~bits + 1)) / bytes;

    bytes *= elements;
    walk.last().extent /= elements;
    for (auto& axis : outerAxes) axis.strides = {axis.strides[0] / elements, axis.strides[1] / elements};
    walk = walk.collapsed();
}

std::optional<Transposition> Transposition::of(const CopyUnits& units) {
    const Walk<2>& walk = units.walk;
    const auto& columns = walk.last();
    const auto outerAxes = std::span{walk.axes}.first(walk.rank - 1);
    const auto rows = std::ranges::find(outerAxes, 1, [](const auto& axis) { return axis.strides[0]; });
    if ((units.bytes != 2 && units.bytes != 4) || rows == outerAxes.end()) return std::nullopt;
    if (columns.strides[0] <= 1 || columns.strides[1] != 1) return std::nullopt;

    Transposition all{{.rank = walk.rank}, rows->extent, columns.extent, columns.strides[0], rows->strides[1]};
    for (int axis = 0; axis < walk.rank; ++axis) {
        all.tiles.axes[axis] = {walk.axes[axis].extent, {walk.axes[axis].strides[0], walk.axes[axis].strides[1]}};
    }
    all.tiles.axes[rows - outerAxes.begin()] = {ceilDiv(all.rows, side), {side, side * all.toStride, side, 0}};
    all.tiles.last() = {ceilDiv(all.columns, side), {side * all.fromStride, side, 0, side}};
    return all;
}

}  // namespace keel::kernels
