#include "Pipeline/Operators/Axes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

#include "Common/Format.h"
#include "Pipeline/OperatorType.h"

namespace keel::pipeline {
namespace {

void addOnce(std::vector<int>& axes, int axis, std::string_view name) {
    if (std::ranges::find(axes, axis) != axes.end()) OperatorSetup::refuse(name, formatted("has axis {} twice", axis));
    axes.push_back(axis);
}

}  // namespace

std::string imageLayoutOf(const TensorListView& batch, std::string_view ofRankFour) {
    const std::string& layout = batch.layout();
    if (layout.empty()) {
        const int rank = batch.shape().rank();
        if (rank < 2 || rank > 5) {
            throw std::invalid_argument(formatted("samples without a layout need 2 to 5 axes, found {}", rank));
        }
        return std::string{std::array<std::string_view, 4>{"HW", "HWC", ofRankFour, "FDHWC"}[rank - 2]};
    }
    if (axisOf(layout, 'H') < 0 || axisOf(layout, 'W') < 0) {
        throw std::invalid_argument(formatted("the layout needs the axes H and W, found '{}'", layout));
    }
    return layout;
}

std::vector<int> numberedAxes(std::span<const std::int64_t> numbers, int rank) {
    std::vector<int> axes;
    for (const std::int64_t number : numbers) {
        if (number < -rank || number >= rank) {
            OperatorSetup::refuse("axes", formatted("has {}, and the input's rank is {}", number, rank));
        }
        addOnce(axes, static_cast<int>(number < 0 ? number + rank : number), "axes");
    }
    return axes;
}

std::vector<int> namedAxes(std::string_view letters, std::string_view layout) {
    std::vector<int> axes;
    for (const char letter : letters) {
        if (axisOf(layout, letter) < 0) {
            OperatorSetup::refuse("axis_names", formatted("has {}, and the input's layout is '{}'", letter, layout));
        }
        addOnce(axes, axisOf(layout, letter), "axis_names");
    }
    return axes;
}

std::vector<std::int64_t> wholeNumbers(std::string_view name, const std::vector<double>& values) {
    for (const double value : values) {
        if (value == std::trunc(value) && std::abs(value) <= TensorShape::maxElements) continue;
        OperatorSetup::refuse(name, formatted("needs whole numbers up to 2^56, found {}", value));
    }
    return {values.begin(), values.end()};
}

}  // namespace keel::pipeline
