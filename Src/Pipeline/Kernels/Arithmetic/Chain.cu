// Any chain, an element at a time. The common ones go to PackedChain.cu.

#include <algorithm>

#include "Devices/Cuda/Launch.cuh"
#include "Pipeline/Kernels/Arithmetic/ChainPlan.h"
#include "Pipeline/Kernels/Arithmetic/Functions.h"

namespace keel::kernels {
namespace {

constexpr int threads = 256;
constexpr int tileElements = 8 * threads;

template <class V>
__device__ V operandOf(const Chain& chain, const Chain::Step& step, const ChainSample& sample, std::int64_t element) {
    V value = valueOf<V>(step.constant);
    if (step.operand < 0) return value;
    const ChainOperand operand = chain.operands[sample.firstOperand + step.operand];
    const std::int64_t offset = chain.offsetIn(operand, element);
    withElementOf(step.type, [&]<class T>(T) {
        if constexpr (canMeet<V, T>) value = widen<V>(static_cast<const T*>(operand.data)[offset]);
    });
    return value;
}

template <class V>
__global__ __launch_bounds__(threads) void chainKernel(const __grid_constant__ Chain chain) {
    const ChainSample sample = chain.samples.of(blockIdx.x);
    const std::int64_t begin = (blockIdx.x - sample.firstTask) * tileElements;
    const std::int64_t end = min(sample.elements, begin + tileElements);
#pragma unroll 1
    for (std::int64_t element = begin + threadIdx.x; element < end; element += threads) {
        V running = operandOf<V>(chain, chain.steps[0], sample, element);
#pragma unroll 1
        for (int i = 1; i < chain.length; ++i) {
            const V operand = operandOf<V>(chain, chain.steps[i], sample, element);
            withFunction<V>(chain.steps[i].function, [&](auto function) { running = function(running, operand); });
        }
        withElementOf(chain.outputType, [&]<class T>(T) {
            if constexpr (canMeet<V, T>) static_cast<T*>(sample.output)[element] = narrow<T>(running);
        });
    }
}

bool canBePacked(const ChainProblem& problem) {
    const auto isSmall = [](const TensorShape& shape) { return shape.elements() <= largestPackedSample; };
    const auto isLight = [](const ChainProblem::Step& step) {
        return isCheap(step.function) && (step.operand == nullptr || sizeOf(step.operand->type()) <= 4);
    };
    return sizeOf(problem.workingType) == 4 && std::ranges::all_of(problem.steps, isLight) &&
           std::ranges::all_of(problem.output->shape(), isSmall);
}

}  // namespace

void launchOnGpu(const KernelContext& context, const ChainProblem& problem) {
    if (canBePacked(problem)) return launchPacked(context, problem);
    const ChainPlan plan{problem, tileElements, 1};
    withWorkingType(problem.workingType, [&]<class V>(V) {
        launchKernel({context.gpu.stream, context.gpu.multiprocessors}, chainKernel<V>, {plan.tasks, threads},
                     plan.onGpu(*context.scratchpad));
    });
}

}  // namespace keel::kernels
