#pragma once

#include "Pipeline/OperatorType.h"

namespace keel::pipeline {

OperatorType normalizeOperator();

}  // namespace keel::pipeline
