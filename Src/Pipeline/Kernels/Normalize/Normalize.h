#pragma once

#include <bitset>
#include <vector>

#include "Compute/KernelContext.h"

namespace keel::kernels {

using AxisSet = std::bitset<TensorShape::maxRank>;

/// output = (input - mean) / sqrt(variance + epsilon) * scale + shift, or just the shift where that root is zero.
struct NormalizeFormula {
    double scale = 1;
    double shift = 0;
    double epsilon = 0;
    double ddof = 0;  ///< The variance divides by the count less this, and is zero if nothing is left.
};

/// Normalizes each group of elements that differ only along the reduced axes.
struct NormalizeProblem {
    const TensorListView* input = nullptr;
    const TensorListView* output = nullptr;
    AxisSet reduced;
    bool spansBatch = false;  ///< Whether groups run through all samples, which then agree on the other axes.
    NormalizeFormula formula;

    // Each is empty if it is to be measured, or has one value for all, or one for each group of each sample in turn.
    // An empty sample has no groups. With a given mean, the variance is measured about that.

    std::vector<double> means;
    std::vector<double> deviations;
};

/// The shape with an element for each group.
TensorShape shapeOfGroups(const TensorShape& shape, AxisSet reduced);

void launch(const KernelContext& context, const NormalizeProblem& problem);

}  // namespace keel::kernels
