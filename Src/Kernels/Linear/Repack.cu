// Writes an operand of a product to the scratch, in the form that its kernel reads.

#include <cuda_fp8.h>

#include "Compute/Quantize.h"
#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Linear/Expand.h"
#include "Kernels/Linear/LinearCuda.h"
#include "Kernels/Linear/WeightFormats.cuh"
#include "Kernels/Norm/NormalizeRow.cuh"

namespace keel::kernels {
namespace {

/// Rounds the block's row, whose packs `forEach` visits, into an FP8 QuantizedMatrix.
template <int N, class ForEach>
__device__ void roundRowToFp8(const QuantizedMatrix& layout, std::uint8_t* to, ForEach forEach) {
    float most = 0;
    forEach([&](std::int64_t, const Floats<N>& pack) {
#pragma unroll
        for (int i = 0; i < N; ++i) most = fmaxf(most, fabsf(pack[i]));
    });
    const float scale = fp8ScaleFor(reduceBlock(most, Max{}));
    const float inverse = 1 / scale;
    std::uint8_t* const codes = to + blockIdx.x * layout.rowBytes();
    forEach([&](std::int64_t column, const Floats<N>& pack) {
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
    if (layout.columns + threadIdx.x < layout.rowBytes()) codes[layout.columns + threadIdx.x] = 0;
    if (threadIdx.x == 0) reinterpret_cast<float*>(to + layout.scalesOffset())[blockIdx.x] = scale;
}

/// A block to a row of x.
template <class T, int N, bool Normalizes, bool Rounds>
__global__ __launch_bounds__(maxRowThreads) void prepareInputKernel(const __grid_constant__ LinearProblem p,
                                                                    PdlTrigger trigger) {
    if (trigger == PdlTrigger::AtOnce) pdlTrigger();
    const RowShare<T, N> gains{static_cast<const T*>(p.normGain), Normalizes ? p.inputs : 0};
    pdlWaitAndTrigger();
    const std::int64_t start = blockIdx.x * p.inputs;
    const RowShare<T, N> row{static_cast<const T*>(p.x) + start, p.inputs};
    const auto write = [&](auto forEach) {
        if constexpr (Rounds) {
            roundRowToFp8<N>(p.roundedInput(), static_cast<std::uint8_t*>(p.scratch), forEach);
        } else {
            forEach(
                [&](std::int64_t column, const Floats<N>& pack) { storePack<T, N>(p.scratch, start + column, pack); });
        }
    };
    if constexpr (Normalizes) {
        const Normalizer<T, N> normalizer{
            {p.normKind, p.normEpsilon, p.normGainOffset, p.normGain, p.normBias}, row, p.inputs};
        write([&](auto visit) {
            row.forEachWith(gains, [&](std::int64_t column, const Floats<N>& pack, const Floats<N>& gain) {
                visit(column, normalizer(column, pack, gain));
            });
        });
    } else {
        write([&](auto visit) { row.forEach(visit); });
    }
}

/// Of a block of four-bit codes, one quarter of each run of 32, rearranged so that they unpack as eight neighbours.
__device__ uint4 neighbouringCodes(const uint4* block, int quarter) {
    std::uint32_t words[4]{};
#pragma unroll
    for (int i = 0; i < 16; ++i)
        words[i % 4] |= (wordOf(block[i / 4], i % 4) >> 4 * quarter & 0x000f000fU) << i / 4 * 4;
    return {words[0], words[1], words[2], words[3]};
}

/// A thread to 16 bytes of codes.
template <class Format>
__global__ void expandKernel(ExpandProblem p) {
    using T = typename Format::Element;
    using Group = typename Format::Group;
    constexpr bool hasFourBits = Format::runs == 4;
    pdlWaitAndTrigger();
    const QuantizedMatrix layout = p.layout;
    const std::int64_t width = layout.columns;
    const auto [row, pack] = placeOfThread<1>(layout.rowBytes() / 16);
    if (row >= p.rows) return;
    const std::int64_t place = p.firstRow * (layout.rowBytes() / 16) + gridThread();
    const auto quarter = static_cast<int>(pack % 4);
    const uint4* const own = static_cast<const uint4*>(p.weight) + place;
    const uint4 codes = hasFourBits ? neighbouringCodes(own - quarter, quarter) : *own;
    Group groups[Format::runs]{};
    float scales[Format::runs];
#pragma unroll
    for (int run = 0; run < Format::runs; ++run) {
        if constexpr (Format::groupsPerPack > 0) {
            groups[run] = layout.scales<Group>(p.weight)[place / (Format::blockBytes / 16) * Format::groupsPerPack +
                                                         run * Format::groupsPerPack / Format::runs];
        }
        // Eight neighbours lie in one half of their run.
        if constexpr (std::is_same_v<Format, Nvfp4<T>>) groups[run] = (groups[run] >> quarter / 2 * 8 & 0xff) * 0x101;
        if constexpr (Format::scalesSums) {
            scales[run] = Format::scaleOf(groups[run]);
        } else {
            scales[run] = Format::rowScale(layout, p.weight, p.firstRow + row);
        }
    }
#pragma unroll
    for (int run = 0; run < Format::runs; ++run) {
        const std::int64_t column =
            hasFourBits ? pack / 4 * Int4Group::size + run * 32 + quarter * 8 : pack * 16 + run * 8;
        Floats<8> values = unpack<T>(Format::unpackRun(codes, run, groups[run]));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            values[i] *= scales[run];
            if (width % 8 != 0 && column + i < width) storeElement<T>(p.y, row * width + column + i, values[i]);
        }
        if (width % 8 == 0 && column < width) storePack<T, 8>(p.y, row * width + column, values);
    }
}

}  // namespace

void launchPrepareInput(const CudaQueue& queue, const LinearProblem& p, PdlTrigger trigger) {
    withPack(p.type, allowsWidePacks(p.type, p.inputs, p.x, p.normGain, p.normBias), [&]<class T, int N>() {
        if constexpr (sizeof(T) == 2) {
            LaunchShape shape = blockPerRow(p.rows, p.inputs / N);
            shape.sharesMultiprocessor = true;
            launchKernel(queue,
                         !p.hasNorm            ? prepareInputKernel<T, N, false, true>
                         : roundsInputToFp8(p) ? prepareInputKernel<T, N, true, true>
                                               : prepareInputKernel<T, N, true, false>,
                         shape, p, trigger);
        }
    });
}

LinearProblem withPreparedInput(const CudaQueue& queue, LinearProblem p) {
    if (p.hasNorm || roundsInputToFp8(p)) {
        launchPrepareInput(queue, p, PdlTrigger::AtOnce);
        p.x = p.scratch;
    }
    return p;
}

void launch(const CudaQueue& queue, const ExpandProblem& p) {
    withQuantizedFormat({.type = p.type, .quantization = p.layout.format}, [&]<class Format>() {
        launchKernel(queue, expandKernel<Format>, threadPerPack(p.rows * p.layout.rowBytes() / 16), p);
    });
}

}  // namespace keel::kernels
