#pragma once

#include <optional>

#include "Compute/Tensor.h"
#include "Kernels/Functions.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// y = function(a, b) in fp32. Each tensor starts on 16 bytes.
struct BinaryProblem {
    /// A tensor that broadcasts to the result's shape, or without data a number.
    struct Operand {
        const void* data = nullptr;
        TensorShape shape;
        float number = 0;
    };

    DType type = DType::F32;
    TensorShape shape;
    std::optional<Binary> function;  ///< Without one, y is `a` where the condition is not zero, and otherwise `b`.
    Operand a;
    Operand b;
    Operand condition;
    void* y = nullptr;
};

void launch(const CudaQueue& queue, const BinaryProblem& problem);
void launch(ThreadPool& threads, const BinaryProblem& problem);

}  // namespace keel::kernels
