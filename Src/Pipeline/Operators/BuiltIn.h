#pragma once

#include <vector>

#include "Pipeline/OperatorType.h"

// The built-in operators, by family. Their names and arguments are DALI's.
namespace keel::pipeline {

std::vector<OperatorType> readerOperators();
std::vector<OperatorType> decoderOperators();
std::vector<OperatorType> resizeOperators();
std::vector<OperatorType> warpOperators();
std::vector<OperatorType> colourSpaceOperators();
std::vector<OperatorType> rearrangeOperators();
std::vector<OperatorType> arithmeticOperators();
std::vector<OperatorType> normalizeOperators();
std::vector<OperatorType> randomOperators();
std::vector<OperatorType> shapeOperators();
std::vector<OperatorType> conditionalOperators();
std::vector<OperatorType> reduceOperators();
std::vector<OperatorType> augmentOperators();
std::vector<OperatorType> transformOperators();

}  // namespace keel::pipeline
