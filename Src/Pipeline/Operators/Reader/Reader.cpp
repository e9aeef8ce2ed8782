#include "Pipeline/Operators/BuiltIn.h"

namespace keel::pipeline {

std::vector<OperatorType> readerOperators() {
    return {};
}

}  // namespace keel::pipeline
