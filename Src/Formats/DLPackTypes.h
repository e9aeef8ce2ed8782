#pragma once

// Declared here so that only code that looks inside them needs <dlpack/dlpack.h>.
struct DLManagedTensor;
struct DLManagedTensorVersioned;
