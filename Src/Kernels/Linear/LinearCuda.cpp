#include "Kernels/Linear/LinearCuda.h"

#include <cstdint>
#include <stdexcept>

#include "Common/Format.h"
#include "Devices/Cuda/CublasLt.h"
#include "Devices/Cuda/LibraryError.h"
#include "Kernels/Linear/Expand.h"
#include "Kernels/Pointwise/Pointwise.h"

namespace keel::kernels {
namespace {

bool startsOn16Bytes(const auto*... pointers) {
    return (reinterpret_cast<std::uintptr_t>(pointers) | ...) % 16 == 0;
}

Matmul productOf(const LinearProblem& p) {
    return {p.type, p.outputType, p.rows, p.inputs, p.outputs, p.activation, p.x, p.weight, p.bias, p.residual, p.y};
}

/// Leaves to a second kernel whatever cuBLASLt cannot fuse. Returns false if it lacks even the bare product.
bool tryLibrary(const CudaQueue& queue, const Matmul& whole) {
    // cuBLASLt adds the residual ahead of the activation, so it can take only one of the two.
    const bool fusable = whole.activation == Activation::None || whole.addend == nullptr;
    if (fusable && queue.cublasLt->tryEnqueue(queue.stream, whole)) return true;

    Matmul bare = whole;
    bare.activation = Activation::None;
    bare.bias = bare.addend = nullptr;
    if (!queue.cublasLt->tryEnqueue(queue.stream, bare)) return false;
    launch(queue, PointwiseProblem{.type = whole.outputType,
                                   .rows = whole.rows,
                                   .width = whole.outputs,
                                   .activation = whole.activation,
                                   .x = whole.y,
                                   .bias = whole.bias,
                                   .addend = whole.addend,
                                   .y = whole.y});
    return true;
}

bool tryScaledFp8(const CudaQueue& queue, const LinearProblem& p) {
    launchPrepareInput(queue, p, PdlTrigger::AfterWaiting);
    Matmul product = productOf(p);
    product.inputs = p.quantized().rowBytes();
    product.x = p.scratch;
    product.xScales = p.roundedInput().scales<float>(p.scratch);
    product.weightScales = p.quantized().scales<float>(p.weight);
    return tryLibrary(queue, product);
}

}  // namespace

bool libraryHasScaledFp8() {
    return CublasLt::hasRowScales();
}

int countStages(const CudaQueue& queue, std::size_t stageBytes, std::size_t otherBytes) {
    if (stageBytes + otherBytes > queue.sharedBytesLimit) {
        throw std::runtime_error(
            formatted("a linear layer needs {} bytes of shared memory, and this GPU gives a block {}",
                      stageBytes + otherBytes, queue.sharedBytesLimit));
    }
    return static_cast<int>((queue.sharedBytesLimit - otherBytes) / stageBytes);
}

void launch(const CudaQueue& queue, const LinearProblem& p) {
    if (p.rows == 0 || p.outputs == 0) return;
    const LinearPath path = cudaPathFor(p);
    const bool isAligned = startsOn16Bytes(p.x, p.weight, p.normGain, p.normBias);
    if (path == LinearPath::FewRows && isAligned) return launchFewRows(queue, p);
    if (path == LinearPath::ScaledFp8 && tryScaledFp8(queue, p)) return;
    if (isAligned && startsOn16Bytes(p.bias, p.residual, p.y, p.sums)) {
        if (path == LinearPath::Gated) return launchGated(queue, p);
        if (path == LinearPath::Swapped || path == LinearPath::ScaledFp8)
            return launchSwapped(queue, p, swapped::chooseTiling(p, queue.multiprocessors));
    }
    if (p.gated || p.hasNorm) {
        throw std::invalid_argument("a linear layer with a fused norm or gate needs operands that start on 16 bytes");
    }
    if (path == LinearPath::Dense && tryDense(queue, p)) return;

    Matmul product = productOf(p);
    if (path == LinearPath::Expanded) {
        launch(queue, ExpandProblem{p.type, p.quantized(), 0, p.outputs, p.weight, p.scratch});
        product.weight = p.scratch;
    } else if (p.quantization != Quantization::None) {
        return launchTiled(queue, p);
    }
    if (tryLibrary(queue, product)) return;
    throwLibraryError("cuBLASLt", "choosing a kernel",
                      formatted("it has none for {} rows from {} {} inputs to {} {} outputs", p.rows, p.inputs,
                                toString(p.type), p.outputs, toString(p.outputType)));
}

}  // namespace keel::kernels
