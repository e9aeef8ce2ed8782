#pragma once

#include <cstdint>

#include "Compute/KernelContext.h"
#include "Pipeline/Kernels/Normalize/Normalize.h"

namespace keel::kernels {

/// A minimum and a maximum pass over NaNs.
enum class BatchReduction : std::uint8_t { Min, Max, Sum, Mean, MeanSquare, RootMeanSquare };

/// Reduces each group of elements that differ only along the reduced axes. Sums of integers into an integer are exact
/// and wrap, and the others are in fp64. The order depends on shapes alone, and is the same on both devices.
struct BatchReduceProblem {
    BatchReduction reduction = BatchReduction::Sum;
    const TensorListView* input = nullptr;
    const TensorListView* output = nullptr;
    AxisSet reduced;
};

void launch(const KernelContext& context, const BatchReduceProblem& problem);

}  // namespace keel::kernels
