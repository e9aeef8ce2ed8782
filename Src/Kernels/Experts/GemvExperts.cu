// A mixture on a few rows as two GEMVs, where FewRowExperts.cu finds that the matrices are not quantized. Each warp
// routes its row for itself, and the second kernel does so before it waits.

#include "Kernels/Experts/Choice.cuh"
#include "Kernels/Experts/Gate.cuh"
#include "Kernels/Experts/GemvExperts.h"
#include "Kernels/Linear/Epilogue.cuh"
#include "Kernels/Linear/Gemv.cuh"

namespace keel::kernels {
namespace {

/// The matrices that one of the two kernels reads, and how its threads share them out.
struct Stack {
    LinearProblem layer;
    WeightRows weight;
    GemvColumns columns;
    GemvPairs pairs;
};

/// A block takes some outputs of one of a row's experts.
template <class T, int Packs>
__global__ __launch_bounds__(residentGemvThreads, 1) void gateUpKernel(const __grid_constant__ FewRowExpertsProblem p,
                                                                       const __grid_constant__ Stack stack) {
    using Input = GemvInput<Dense<T>, Packs>;
    const auto width = static_cast<int>(p.down.inputs);
    const auto routes = static_cast<unsigned>(p.routing.pairs());
    const int route = blockIdx.x % routes;
    const int row = route / p.routing.chosen;
    const int count = stack.pairs.countOf(blockIdx.x / routes);
    int first = stack.pairs.firstOf(blockIdx.x / routes);
    RoutingProblem routing = p.routing;
    routing.chosen = route % p.routing.chosen + 1;         // The later ranks are other blocks'.
    asm volatile("" : "+r"(routing.chosen), "+r"(first));  // Otherwise the divisions come after the wait.

    const GemvPlace place{stack.columns};
    const Input gain{p.normGain, place};
    pdlWaitAndTrigger();
    Input x{static_cast<const uint4*>(p.x) + row * place.inputPacks, place};
    const int expert = __shfl_sync(wholeWarp, choose<false>(routing, row).expert, routing.chosen - 1);
    const GemvRows rows{2 * expert * width + first, count, width};
    const void* const bias = threadIdx.x < count ? p.gateUp.bias : nullptr;
    const OutputOperand<T> gateBias{stack.layer, bias, rows.first + threadIdx.x};
    const OutputOperand<T> upBias{stack.layer, bias, rows.first + width + threadIdx.x};
    Gemv<Dense<T>, Packs> product{stack.layer, stack.weight, place, rows};
    if (p.normGain != nullptr) x.normalize({p.normKind, p.normEpsilon, p.normGainOffset, p.normGain, p.normBias}, gain);
    const float2 sums = product.multiply(x);
    if (threadIdx.x >= count) return;
    storeElement<T>(p.hidden, route * width + first + threadIdx.x,
                    applyGate(p.gate, sums.x + gateBias.value(stack.layer), sums.y + upBias.value(stack.layer)));
}

/// A block takes some outputs of all of a row's experts, so that it can mix them. A pair is an output from each half.
template <class T, int Packs>
__global__ __launch_bounds__(residentGemvThreads, 1) void downKernel(const __grid_constant__ FewRowExpertsProblem p,
                                                                     const __grid_constant__ Stack stack) {
    const auto outputs = static_cast<int>(p.down.rows);
    const int half = outputs / 2;
    const int row = blockIdx.x / stack.pairs.blocks;
    const int first = stack.pairs.firstOf(blockIdx.x % stack.pairs.blocks);
    const int count = stack.pairs.countOf(blockIdx.x % stack.pairs.blocks);
    const int upper = first + min(static_cast<int>(threadIdx.x), count - 1);
    const GemvPlace place = GemvPlace::amongMatrices(stack.columns);
    const Choice choice = choose(p.routing, row);
    const float share = choice.share<T>(p.routing);
    const auto firstRowOf = [&](int rank) { return __shfl_sync(wholeWarp, choice.expert, rank) * outputs; };
    Gemv<Dense<T>, Packs> product{stack.layer, stack.weight, place, {firstRowOf(place.matrix) + first, count, half}};
    const float ownShare = __shfl_sync(wholeWarp, share, place.matrix);

    pdlWaitAndTrigger();
    const GemvInput<Dense<T>, Packs> x{
        static_cast<const uint4*>(p.hidden) + (row * p.routing.chosen + place.matrix) * place.inputPacks, place};
    const int result = row * outputs + upper;
    const void* const residual = threadIdx.x < count ? p.residual : nullptr;
    const OutputOperand<T> residuals[]{{stack.layer, residual, result}, {stack.layer, residual, result + half}};
    float2 bias{};
    if (p.down.bias != nullptr && uniformWarpIndex() == 0) {
#pragma unroll 4
        for (int rank = 0; rank < p.routing.chosen; ++rank) {
            const int index = firstRowOf(rank) + upper;
            const float factor = __shfl_sync(wholeWarp, share, rank);
            bias.x += factor * loadElement<T>(p.down.bias, index);
            bias.y += factor * loadElement<T>(p.down.bias, index + half);
        }
    }
    const float2 sums = product.multiply(x, ownShare);
    if (threadIdx.x >= count) return;
    storeElement<T>(p.y, result, sums.x + bias.x + residuals[0].value(stack.layer));
    storeElement<T>(p.y, result + half, sums.y + bias.y + residuals[1].value(stack.layer));
}

template <bool GoesDown>
void launchStack(const CudaQueue& queue, const FewRowExpertsProblem& p) {
    const LinearProblem layer = (GoesDown ? p.down : p.gateUp).stacked(p.routing.type);
    const WeightRows weight{layer};
    const auto products = static_cast<int>(GoesDown ? p.routing.rows : p.routing.pairs());
    const auto pairs = static_cast<int>(GoesDown ? p.down.rows / 2 : p.down.inputs);
    withNarrowElement(layer.type, [&]<class T>() {
        const auto launchWith = [&]<int Packs>(const GemvColumns& columns) {
            const Stack stack{layer, weight, columns, GemvPairs::plan(queue, columns, pairs, products)};
            const LaunchShape shape{
                .blocks = products * stack.pairs.blocks, .threads = columns.threads(), .sharesMultiprocessor = true};
            if constexpr (GoesDown) {
                launchKernel(queue, downKernel<T, Packs>, shape, p, stack);
            } else {
                launchKernel(queue, gateUpKernel<T, Packs>, shape, p, stack);
            }
        };
        withGemvColumns<Dense<T>, GoesDown ? mostInputPacks : mostNormalizedPacks>(
            layer.inputs, weight.rowBytes, GoesDown ? p.routing.chosen : 1, launchWith);
    });
}

}  // namespace

void launchGateUpGemv(const CudaQueue& queue, const FewRowExpertsProblem& p) {
    launchStack<false>(queue, p);
}

void launchDownGemv(const CudaQueue& queue, const FewRowExpertsProblem& p) {
    launchStack<true>(queue, p);
}

}  // namespace keel::kernels
