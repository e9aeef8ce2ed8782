#include <cstdint>
#include <format>
#include <stdexcept>

#include "Devices/Cuda/CublasLt.h"
#include "Kernels/Linear/FewRowLinear.h"
#include "Kernels/Linear/Linear.h"
#include "Kernels/Pointwise/Pointwise.h"

namespace keel::kernels {
namespace {

bool startsOn16Bytes(const auto*... pointers) {
    return (reinterpret_cast<std::uintptr_t>(pointers) | ...) % 16 == 0;
}

}  // namespace

void launch(const CudaQueue& queue, const LinearProblem& p) {
    if (p.rows == 0 || p.outputs == 0) return;
    if (fitsFewRowKernel(p) && startsOn16Bytes(p.x, p.weight, p.normGain, p.normBias)) return launchFewRows(queue, p);
    if (p.gated || p.normGain != nullptr) {
        throw std::invalid_argument("a linear layer with a fused norm or gate needs operands that start on 16 bytes");
    }

    // cuBLASLt adds the residual ahead of the activation, so it can take only one of the two.
    const Matmul fused{p.type, p.outputType, p.rows, p.inputs,   p.outputs, p.activation,
                       p.x,    p.weight,     p.bias, p.residual, p.y};
    if ((p.activation == Activation::None || p.residual == nullptr) && queue.cublasLt->tryEnqueue(queue.stream, fused))
        return;

    if (!queue.cublasLt->tryEnqueue(
            queue.stream,
            {p.type, p.outputType, p.rows, p.inputs, p.outputs, Activation::None, p.x, p.weight, {}, {}, p.y})) {
        throw std::runtime_error(std::format("cuBLASLt has no kernel for {} rows from {} {} inputs to {} {} outputs",
                                             p.rows, p.inputs, toString(p.type), p.outputs, toString(p.outputType)));
    }
    launch(queue, PointwiseProblem{.type = p.outputType,
                                   .rows = p.rows,
                                   .width = p.outputs,
                                   .activation = p.activation,
                                   .x = p.y,
                                   .bias = p.bias,
                                   .addend = p.residual,
                                   .y = p.y});
}

}  // namespace keel::kernels
