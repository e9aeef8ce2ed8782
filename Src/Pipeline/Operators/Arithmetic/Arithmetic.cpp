#include "Pipeline/Operators/BuiltIn.h"

namespace keel::pipeline {

std::vector<OperatorType> arithmeticOperators() {
    return {};
}

}  // namespace keel::pipeline
