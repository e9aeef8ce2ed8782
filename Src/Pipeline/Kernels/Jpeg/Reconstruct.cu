// A thread decodes one block's coefficients into shared memory, and transforms them into samples.

#include "Devices/Cuda/Launch.cuh"
#include "Pipeline/Kernels/Batch/Tasks.h"
#include "Pipeline/Kernels/Jpeg/Steps.cuh"

namespace keel::kernels {
namespace {

constexpr int threads = 256;
constexpr int side = jpegBlockSide;

/// Where the coefficient that is coded at this place lies, row by row. The order zigzags along the diagonals.
__device__ int unzigzag(int place) {
    const bool isMirrored = place >= jpegBlockSamples / 2;
    int along = isMirrored ? jpegBlockSamples - 1 - place : place;
    int diagonal = 0;
    while (along > diagonal) along -= ++diagonal;
    const int row = diagonal % 2 == 1 ? along : diagonal - along;
    const int index = row * side + diagonal - row;
    return isMirrored ? jpegBlockSamples - 1 - index : index;
}

/// libjpeg's accurate inverse DCT of eight values, whose factors have 13 bits of fraction. It then shifts by `Shift`.
template <int Shift>
__device__ void inverseDct(int (&x)[side], int offset = 0) {
    const int rounding = (offset << Shift) + (1 << (Shift - 1));
    const int sum = (x[0] + x[4]) * 8192 + rounding;
    const int difference = (x[0] - x[4]) * 8192 + rounding;
    const int outer = 10703 * x[2] + 4433 * x[6];
    const int inner = 4433 * x[2] - 10704 * x[6];
    const int even[]{sum + outer, difference + inner, difference - inner, sum - outer};
    const int odd[]{
        11363 * x[1] + 9633 * x[3] + 6437 * x[5] + 2260 * x[7], 9633 * x[1] - 2259 * x[3] - 11362 * x[5] - 6436 * x[7],
        6437 * x[1] - 11362 * x[3] + 2261 * x[5] + 9633 * x[7], 2260 * x[1] - 6436 * x[3] + 9633 * x[5] - 11363 * x[7]};
    for (int i = 0; i < side / 2; ++i) {
        x[i] = (even[i] + odd[i]) >> Shift;
        x[side - 1 - i] = (even[i] - odd[i]) >> Shift;
    }
}

__device__ int lowHalf(std::uint32_t pair) {
    return static_cast<std::int16_t>(pair);
}

__device__ int highHalf(std::uint32_t pair) {
    return static_cast<std::int32_t>(pair) >> 16;
}

__device__ std::uint32_t saturatedPair(int low, int high) {
    std::uint32_t pair = 0;
    asm("cvt.pack.sat.s16.s32 %0, %1, %2;" : "=r"(pair) : "r"(high), "r"(low));
    return pair;
}

__device__ std::uint32_t saturatedBytes(const int* four) {
    std::uint32_t bytes = 0;
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(bytes) : "r"(four[3]), "r"(four[2]));
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(bytes) : "r"(four[1]), "r"(four[0]));
    return bytes;
}

/// Two neighbours of a row. A thread's pairs all lie in one bank of shared memory.
struct alignas(4) Pair {
    std::int16_t coefficients[2];
};
using Pairs = Pair[jpegBlockSamples / 2][threads];

/// Columns first, and in 16 bits between the two passes, as libjpeg-turbo has it.
__device__ void transform(const Pairs& pairs, std::uint8_t* samples, int pitch) {
    std::uint32_t between[side][side / 2];
#pragma unroll
    for (int pair = 0; pair < side / 2; ++pair) {
        int left[side];
        int right[side];
        for (int row = 0; row < side; ++row) {
            const Pair both = pairs[row * side / 2 + pair][threadIdx.x];
            left[row] = both.coefficients[0];
            right[row] = both.coefficients[1];
        }
        inverseDct<11>(left);
        inverseDct<11>(right);
        for (int row = 0; row < side; ++row) between[row][pair] = saturatedPair(left[row], right[row]);
    }
#pragma unroll
    for (int row = 0; row < side; ++row) {
        int x[side];
        for (int i = 0; i < side; ++i) x[i] = i % 2 == 0 ? lowHalf(between[row][i / 2]) : highHalf(between[row][i / 2]);
        inverseDct<18>(x, 128);
        *reinterpret_cast<uint2*>(samples + row * pitch) = {saturatedBytes(x), saturatedBytes(x + 4)};
    }
}

__global__ void __launch_bounds__(threads, 4) reconstruct(TaskOwners<JpegPlane> planes) {
    struct alignas(4) Coded {
        std::uint16_t index;
        std::uint16_t quantizer;
    };
    __shared__ Pairs pairs;
    __shared__ HuffmanSteps steps;
    __shared__ Coded order[jpegBlockSamples];
    pdlWait();
    const JpegPlane& plane = planes.of(blockIdx.x);
    const JpegTables& tables = *plane.scan.tables;
    const JpegLayout layout = plane.scan.layout;
    const int component = plane.component;

    const int choice = layout.acChoices >> layout.firstBlockOf(component) & 1;
    static_assert(sizeof steps == threads * sizeof(uint4));
    reinterpret_cast<uint4*>(&steps)[threadIdx.x] =
        reinterpret_cast<const uint4*>(plane.scan.acSteps + choice)[threadIdx.x];
    if (threadIdx.x < jpegBlockSamples) {
        const auto index = static_cast<std::uint16_t>(unzigzag(threadIdx.x));
        order[threadIdx.x] = {index, tables.quantizers[component][index]};
    }
    for (Pair(&ofThreads)[threads] : pairs) ofThreads[threadIdx.x] = {};
    __syncthreads();

    const int number = (blockIdx.x - plane.firstTask) * threads + threadIdx.x;
    const int column = number % plane.blocks.width;
    const int row = number / plane.blocks.width;
    if (row >= plane.blocks.height) return;
    const int x = plane.blocks.left + column;
    const int y = plane.blocks.top + row;
    const int across = component == 0 ? layout.lumaAcross : 1;
    const int down = component == 0 ? layout.lumaDown : 1;
    const int unit = y / down * layout.unitsAcross + x / across;
    const JpegBlock block =
        plane.scan
            .blocks[unit * layout.blocksInUnit() + layout.firstBlockOf(component) + y % down * across + x % across];

    const auto put = [&](int place, int value) {
        const Coded coded = order[place];
        pairs[coded.index / 2][threadIdx.x].coefficients[coded.index % 2] = value * coded.quantizer;
    };
    put(0, block.dc);
    BitReader reader{plane.scan.codes, block.firstAcBit};
    for (int place = 0; place < jpegBlockSamples - 1;) {
        const std::uint32_t window = reader.window();
        const Step step = stepAt(steps, tables, JpegTables::firstAc + choice, window);
        reader.skip(step.bits());
        place += step.coefficients();
        if (place < jpegBlockSamples) put(place, step.valueIn(window));
    }
    const int pitch = plane.blocks.width * side;
    transform(pairs, plane.samples + std::int64_t{row} * side * pitch + column * side, pitch);
}

}  // namespace

void reconstructJpegPlanes(const KernelContext& context, std::span<JpegPlane> planes) {
    std::int64_t tasks = 0;
    for (JpegPlane& plane : planes) {
        plane.firstTask = tasks;
        tasks += ceilDiv(plane.blocks.height * plane.blocks.width, threads);
    }
    launchKernel(CudaQueue{context.gpu.stream, context.gpu.multiprocessors}, reconstruct, {tasks, threads},
                 TaskOwners<JpegPlane>{context.scratchpad->toGpu(planes), static_cast<int>(planes.size())});
}

}  // namespace keel::kernels
