#pragma once

// What a kernel needs of Keel, for .cu files, which cannot import modules. These are the same types that
// `import Keel;` gives, and a file may use both. These headers name each other by relative paths, so that an
// application's own Compute/Tensor.h cannot take the place of one.

#include "../Compute/Errors.h"
#include "../Compute/KernelContext.h"
#include "../Compute/Scratchpad.h"
#include "../Compute/Tensor.h"
#include "../Compute/TensorListView.h"
#include "../Pipeline/BatchOperator.h"
#include "../Pipeline/OperatorType.h"
#include "../Pipeline/Plugin.h"
