#include "Pipeline/Operators/Augment/Augment.h"

#include <algorithm>
#include <stdexcept>

#include "Common/Format.h"
#include "Pipeline/Operators/BuiltIn.h"

namespace keel::pipeline {

std::string layoutAmong(const TensorListView& batch, std::initializer_list<std::string_view> layouts) {
    const int rank = batch.shape().rank();
    std::string known;
    for (const std::string_view layout : layouts) {
        if (batch.layout().empty() ? std::ssize(layout) == rank : layout == batch.layout()) return std::string{layout};
        known.append(known.empty() ? "" : ", ").append(layout);
    }
    throw std::invalid_argument(
        formatted("the input has {} axes and the layout '{}'; expected one of {}", rank, batch.layout(), known));
}

void requireTypeAmong(std::string_view what, DType type, std::initializer_list<DType> types) {
    if (std::ranges::find(types, type) != types.end()) return;
    std::string known;
    for (const DType each : types) known.append(known.empty() ? "" : " or ").append(toString(each));
    throw std::invalid_argument(formatted("{} is {}; expected {}", what, toString(type), known));
}

void refuseArgumentsByFrame(const Workspace& workspace) {
    for (const TensorListView& argument : workspace.argumentInputs) {
        if (argument.layout().starts_with('F')) throw std::invalid_argument("it takes no argument for each frame");
    }
}

std::vector<OperatorType> augmentOperators() {
    std::vector<OperatorType> types = toneTypes();
    types.insert(types.end(), {equalizeType(), lookupTableType(), filterType()});
    return types;
}

}  // namespace keel::pipeline
