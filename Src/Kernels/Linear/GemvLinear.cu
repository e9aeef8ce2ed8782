// A linear layer on one row, as a GEMV, with its norm and its gate. A pair is a gate row and the row that it
// multiplies. Without a gate it is an output from each half, and of an odd number the middle one is in two pairs.

#include "Kernels/Linear/Epilogue.cuh"
#include "Kernels/Linear/Gemv.cuh"
#include "Kernels/Linear/GemvLinear.h"

namespace keel::kernels {
namespace {

template <class Format, int Packs>
__global__ __launch_bounds__(residentGemvThreads, 1) void gemvKernel(const __grid_constant__ LinearProblem p,
                                                                     const __grid_constant__ WeightRows weight,
                                                                     GemvColumns columns, GemvPairs pairs) {
    using T = typename Format::Element;
    using Input = GemvInput<Format, Packs>;
    __shared__ float4 operands[warpLanes];  // The weights need the registers.
    const auto outputs = static_cast<int>(p.outputs);
    const GemvRows rows{pairs.firstOf(blockIdx.x), pairs.countOf(blockIdx.x), p.gated ? outputs : outputs / 2};
    const int upper = rows.first + threadIdx.x;
    const int lower = upper + rows.gap;
    const bool finishes = threadIdx.x < rows.count;

    const GemvPlace place{columns};
    const Input gain{Input::mayNormalize && p.hasNorm ? p.normGain : nullptr, place};
    Gemv<Format, Packs> product{p, weight, place, rows};
    pdlWaitAndTrigger();
    Input x{p.x, place};
    if (finishes) {
        const OutputOperand<T> loaded[]{
            {p, p.bias, upper}, {p, p.bias, lower}, {p, p.residual, upper}, {p, p.gated ? nullptr : p.residual, lower}};
        operands[threadIdx.x] = {loaded[0].value(p), loaded[1].value(p), loaded[2].value(p), loaded[3].value(p)};
    }
    if (Input::mayNormalize && p.hasNorm)
        x.normalize({p.normKind, p.normEpsilon, p.normGainOffset, p.normGain, p.normBias}, gain);
    const float2 sums = product.multiply(x);
    if (!finishes) return;

    const auto [upperBias, lowerBias, upperResidual, lowerResidual] = operands[threadIdx.x];
    const float ofUpper = activate(p.activation, sums.x + upperBias);
    const float ofLower = sums.y + lowerBias;
    if (p.gated || upper < rows.gap) storeOutput<T>(p, upper, ofUpper * (p.gated ? ofLower : 1) + upperResidual);
    if (!p.gated) storeOutput<T>(p, lower, activate(p.activation, ofLower) + lowerResidual);
}

template <class Format>
void launchFormat(const CudaQueue& queue, const LinearProblem& p) {
    const WeightRows weight{p};
    const auto outputs = static_cast<int>(p.outputs);
    withGemvColumns<Format, mostInputPacks>(p.inputs, weight.rowBytes, 1, [&]<int Packs>(const GemvColumns& columns) {
        const auto pairs = GemvPairs::plan(queue, columns, p.gated ? outputs : ceilDiv(outputs, 2));
        launchKernel(queue, gemvKernel<Format, Packs>,
                     {.blocks = pairs.blocks, .threads = columns.threads(), .sharesMultiprocessor = true}, p, weight,
                     columns, pairs);
    });
}

}  // namespace

bool tryGemv(const CudaQueue& queue, const LinearProblem& p) {
    if (p.rows != 1 || p.type == DType::F32 || p.quantized().hasFourBits()) return false;
    if (p.inputs == 0 || p.inputs > mostGemvThreads * 8 * (p.hasNorm ? mostNormalizedPacks : mostInputPacks))
        return false;
    const auto launchWith = [&]<class Format>() {
        if constexpr (Format::runs < 4) launchFormat<Format>(queue, p);
    };
    if (p.quantization != Quantization::None) {
        withQuantizedFormat(p, launchWith);
    } else {
        withNarrowElement(p.type, [&]<class T>() { launchFormat<Dense<T>>(queue, p); });
    }
    return true;
}

}  // namespace keel::kernels
