#include "Pipeline/Operators/BuiltIn.h"

namespace keel::pipeline {

std::vector<OperatorType> resizeOperators() {
    return {};
}

}  // namespace keel::pipeline
