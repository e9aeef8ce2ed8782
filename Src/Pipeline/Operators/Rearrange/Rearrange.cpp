#include "Pipeline/Operators/BuiltIn.h"

namespace keel::pipeline {

std::vector<OperatorType> rearrangeOperators() {
    return {};
}

}  // namespace keel::pipeline
