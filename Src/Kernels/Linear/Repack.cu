// Brings the two operands of a quantized product to one type, for cuBLASLt.

#include <cuda_fp8.h>

#include "Compute/Quantize.h"
#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Cuda/Rows.cuh"
#include "Kernels/Linear/LinearCuda.h"
#include "Kernels/Linear/WeightFormats.cuh"

namespace keel::kernels {
namespace {

template <class T, int N>
__global__ __launch_bounds__(maxRowThreads) void roundToFp8Kernel(const T* x, QuantizedMatrix layout,
                                                                  std::uint8_t* to) {
    pdlWaitAndTrigger();
    x += blockIdx.x * layout.columns;
    std::uint8_t* const codes = to + blockIdx.x * layout.rowBytes();
    const float share =
        foldRow<T, N>(x, layout.columns, 0, [](float most, float value) { return fmaxf(most, fabsf(value)); });
    const float scale = fp8ScaleFor(reduceBlock(share, Max{}));
    if (threadIdx.x == 0) reinterpret_cast<float*>(to + layout.scalesOffset())[blockIdx.x] = scale;

    const float inverse = 1 / scale;
    forEachPack<N>(layout.rowBytes(), [&](std::int64_t column) {
        const Floats<N> pack = loadPackOrZeros<T, N>(column < layout.columns ? x : nullptr, column);
        if constexpr (N == 8) {
            const auto four = [&](int i) {
                return __nv_fp8x4_e4m3{
                    float4{pack[i] * inverse, pack[i + 1] * inverse, pack[i + 2] * inverse, pack[i + 3] * inverse}}
                    .__x;
            };
            *reinterpret_cast<uint2*>(codes + column) = {four(0), four(4)};
        } else {
            codes[column] = __nv_fp8_e4m3{pack[0] * inverse}.__x;
        }
    });
}

/// A thread to 16 bytes of codes.
template <class Format>
__global__ void expandKernel(LinearProblem p) {
    using T = typename Format::Element;
    pdlWaitAndTrigger();
    const QuantizedMatrix layout = p.quantized();
    const auto [row, pack] = placeOfThread<1>(layout.rowBytes() / 16);
    if (row >= p.outputs) return;
    const uint4 codes = static_cast<const uint4*>(p.weight)[gridThread()];
    const Int4Group group = Format::hasGroups ? layout.scales<Int4Group>(p.weight)[gridThread() / 4] : Int4Group{};
    const float scale = [&, row = row] {
        if constexpr (Format::hasGroups) {
            return Format::scaleOf(group);
        } else {
            return layout.scales<float>(p.weight)[row];
        }
    }();
#pragma unroll
    for (int run = 0; run < Format::runs; ++run) {
        const std::int64_t column =
            pack / 4 * (32 * Format::runs) + Format::startOfRun(static_cast<int>(pack % 4), run);
        Floats<8> values = unpack<T>(Format::unpackRun(codes, run, group));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            values[i] *= scale;
            if (p.inputs % 8 != 0 && column + i < p.inputs)
                storeElement<T>(p.scratch, row * p.inputs + column + i, values[i]);
        }
        if (p.inputs % 8 == 0 && column < p.inputs) storePack<T, 8>(p.scratch, row * p.inputs + column, values);
    }
}

}  // namespace

void launchRoundInputToFp8(const CudaQueue& queue, const LinearProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.inputs, p.x), [&]<class T, int N>() {
        if constexpr (sizeof(T) == 2) {
            launchKernel(queue, roundToFp8Kernel<T, N>, blockPerRow(p.rows, p.inputs / N), static_cast<const T*>(p.x),
                         QuantizedMatrix{Quantization::Fp8, p.rows, p.inputs}, static_cast<std::uint8_t*>(p.scratch));
        }
    });
}

void launchExpandWeight(const CudaQueue& queue, const LinearProblem& p) {
    withQuantizedFormat(p, [&]<class Format>() {
        launchKernel(queue, expandKernel<Format>, threadPerPack(p.quantized().scalesOffset() / 16), p);
    });
}

}  // namespace keel::kernels
