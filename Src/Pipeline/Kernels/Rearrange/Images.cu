// Neighbouring lanes write neighbouring elements, so no width or address needs a special case. For planar output a
// thread takes whole pixels, and for interleaved output one channel of each.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "Devices/Cuda/Launch.cuh"
#include "Kernels/Reciprocal.h"
#include "Pipeline/Kernels/Batch/Tasks.h"
#include "Pipeline/Kernels/Rearrange/Bits.h"
#include "Pipeline/Kernels/Rearrange/Parts.h"

namespace keel::kernels {
namespace {

constexpr int colours = ImageWindow::colours;
constexpr int threads = 192;  // Whole pixels at either depth.
constexpr int planarSteps = 8;
constexpr int interleavedSteps = 16;

struct Image {
    std::int64_t firstTask;
    const std::uint8_t* from;
    void* to;
    std::int64_t rowSkip;  ///< From past the end of one row to the start of the next.
    int pixelStride;
    int pixels;
    int depth;
    bool isPlanar;
    Reciprocal perRow;
    Channel channels[colours + 1];

    __device__ const std::uint8_t* pixelAt(int pixel) const {
        return from + perRow.quotientOf(pixel) * rowSkip + pixel * pixelStride;
    }
};

template <class To>
__device__ To narrowed(float value) {
    if constexpr (std::is_same_v<To, Half>) {
        return {__half_as_ushort(__float2half_rn(__uint_as_float(__float_as_uint(value) | 1)))};
    } else if constexpr (std::is_same_v<To, BrainHalf>) {
        return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
    } else {
        return value;
    }
}

template <class To>
__device__ void writePlanar(const Image image, int block) {
    const int first = block * threads * planarSteps + threadIdx.x;
    std::uint8_t bytes[planarSteps][colours];
#pragma unroll
    for (int step = 0; step < planarSteps; ++step) {
        const std::uint8_t* const pixel = image.pixelAt(min(first + step * threads, image.pixels - 1));
#pragma unroll
        for (int i = 0; i < colours; ++i) bytes[step][i] = __ldg(pixel + i);
    }
#pragma unroll
    for (int i = 0; i <= colours; ++i) {
        if (i == image.depth) return;
        To* const to = static_cast<To*>(image.to) + i * image.pixels + first;
#pragma unroll
        for (int step = 0; step < planarSteps; ++step) {
            const To value = i < colours ? narrowed<To>(image.channels[i].normalized(bytes[step][i]))
                                         : elementOfBits<To>(image.channels[i].fill);
            if (first + step * threads < image.pixels) to[step * threads] = value;
        }
    }
}

template <class To, int Depth>
__device__ void writeInterleaved(const Image& shared, int block) {
    constexpr int pixelsPerStep = threads / Depth;
    const Image image = shared;
    const int colour = threadIdx.x % Depth;
    const Channel channel = shared.channels[colour];
    const int first = block * pixelsPerStep * interleavedSteps + threadIdx.x / Depth;
    std::uint8_t bytes[interleavedSteps];
#pragma unroll
    for (int step = 0; step < interleavedSteps; ++step) {
        bytes[step] =
            __ldg(image.pixelAt(min(first + step * pixelsPerStep, image.pixels - 1)) + min(colour, colours - 1));
    }
    To* const to = static_cast<To*>(image.to) + first * Depth + colour;
#pragma unroll
    for (int step = 0; step < interleavedSteps; ++step) {
        const To value =
            colour < colours ? narrowed<To>(channel.normalized(bytes[step])) : elementOfBits<To>(channel.fill);
        if (first + step * pixelsPerStep < image.pixels) to[step * threads] = value;
    }
}

template <class To>
__global__ __launch_bounds__(threads) void imagesKernel(TaskOwners<Image> images) {
    pdlWaitAndTrigger();
    const Image& image = images.of(blockIdx.x);
    const int block = blockIdx.x - image.firstTask;
    if (image.isPlanar) return writePlanar<To>(image, block);
    if (image.depth == colours) return writeInterleaved<To, colours>(image, block);
    writeInterleaved<To, colours + 1>(image, block);
}

}  // namespace

void launch(const CudaQueue& queue, Scratchpad& scratchpad, DType to, std::span<const ImageWindow> windows) {
    if (windows.empty()) return;
    std::vector<Image> images;
    images.reserve(windows.size());
    std::int64_t blocks = 0;
    for (const ImageWindow& window : windows) {
        const int pixels = window.height * window.width;
        Image& image = images.emplace_back(
            Image{blocks, window.from, window.to, window.rowStride - window.width * window.pixelStride,
                  window.pixelStride, pixels, window.depth, window.isPlanar, Reciprocal{window.width}});
        std::ranges::copy(window.channels, image.channels);
        blocks += ceilDiv(pixels, window.isPlanar ? threads * planarSteps : threads / window.depth * interleavedSteps);
    }
    const auto kernel = to == DType::F32   ? imagesKernel<float>
                        : to == DType::F16 ? imagesKernel<Half>
                                           : imagesKernel<BrainHalf>;
    launchKernel(queue, kernel, {blocks, threads},
                 TaskOwners<Image>{scratchpad.toGpu(images), static_cast<int>(images.size())});
}

}  // namespace keel::kernels
