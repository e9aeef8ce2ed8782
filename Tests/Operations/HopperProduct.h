/// A case for one of Hopper's linear kernels. Include it after every standard header.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "Kernels/Linear/Linear.h"
#include "Operations/Reference.h"

import Keel.Test.Trial;

namespace keel::test {

struct Product {
    kernels::LinearProblem onHopper(bool gated = false) const {
        return {.type = DType::BF16,
                .outputType = DType::BF16,
                .rows = rows,
                .inputs = inputs,
                .outputs = outputs,
                .activation = activation,
                .quantization = format,
                .architecture = 90,
                .gated = gated};
    }

    /// Stores a layer's random parameters, and gives its exact result.
    reference::Matrix layer(Trial& trial, const std::string& name, const reference::Matrix& x, bool bias = true) const {
        const std::string weight = name + ".weight";
        const double spread = 1 / std::sqrt(static_cast<double>(inputs));
        const reference::Matrix y =
            product(x, format == Quantization::None ? trial.matrix(weight, outputs, inputs, spread)
                                                    : trial.quantized(weight, outputs, inputs, format));
        return bias ? y + trial.vector(name + ".bias", outputs) : y;
    }

    Quantization format;
    std::int64_t rows;
    std::int64_t inputs;
    std::int64_t outputs;
    int multiprocessors;  ///< With only a few, a small product takes the tiling of a large one.
    Activation activation = Activation::None;
};

}  // namespace keel::test
