#include "Pipeline/Operators/BuiltIn.h"
#include "Pipeline/Operators/Rearrange/WindowOperator.h"

namespace keel::pipeline {

std::vector<OperatorType> rearrangeOperators() {
    return {cropType(),     cropMirrorNormalizeType(),
            flipType(),     transposeType(),
            padType(),      castType(),
            castLikeType(), copyType(),
            constantType(), sliceType(),
            pasteType()};
}

}  // namespace keel::pipeline
