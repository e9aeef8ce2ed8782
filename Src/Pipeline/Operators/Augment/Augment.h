#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "Pipeline/OperatorType.h"

namespace keel::pipeline {

/// The batch's layout, which must be one of these. Without one it is the first that has its rank.
std::string layoutAmong(const TensorListView& batch, std::initializer_list<std::string_view> layouts);
/// Refuses any other type, as that of `what`.
void requireTypeAmong(std::string_view what, DType type, std::initializer_list<DType> types);
void refuseArgumentsByFrame(const Workspace& workspace);

std::vector<OperatorType> toneTypes();
OperatorType equalizeType();
OperatorType lookupTableType();
OperatorType filterType();

}  // namespace keel::pipeline
