#include "Pipeline/Operators/BuiltIn.h"

namespace keel::pipeline {

std::vector<OperatorType> decoderOperators() {
    return {};
}

}  // namespace keel::pipeline
