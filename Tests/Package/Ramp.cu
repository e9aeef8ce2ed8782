#include <Keel/Kernel.h>

namespace {

__global__ void ramp(float* values) {
    values[threadIdx.x] = static_cast<float>(threadIdx.x);
}

}  // namespace

void fillRamp(const keel::KernelContext& context, const keel::TensorView& tensor) {
    ramp<<<1, tensor.shape.elements(), 0, context.gpu.stream>>>(tensor.as<float>());
}
