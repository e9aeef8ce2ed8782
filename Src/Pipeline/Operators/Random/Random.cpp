#include "Pipeline/Operators/BuiltIn.h"

namespace keel::pipeline {

std::vector<OperatorType> randomOperators() {
    return {};
}

}  // namespace keel::pipeline
