#pragma once

#include "Pipeline/OperatorType.h"

namespace keel::pipeline {

OperatorType subscriptType();
OperatorType subscriptCheckType();
OperatorType reshapeType();
OperatorType reinterpretType();
OperatorType expandDimsType();
OperatorType squeezeType();
OperatorType perFrameType();
OperatorType stackType();
OperatorType catType();

}  // namespace keel::pipeline
