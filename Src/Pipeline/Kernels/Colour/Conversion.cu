// A thread converts a group of pixels, which it moves in words if the run is aligned.

#include "Devices/Cuda/Launch.cuh"
#include "Pipeline/Kernels/Batch/Tasks.h"
#include "Pipeline/Kernels/Colour/Conversion.h"

namespace keel::kernels {
namespace {

constexpr int threads = 256;
constexpr int groupPixels = sizeof(uint2);

template <ColourSpace Space>
struct Group {
    static constexpr int channels = channelsOf(Space);

    __device__ std::uint8_t* pixel(int index) { return reinterpret_cast<std::uint8_t*>(words) + index * channels; }

    uint2 words[channels];
};

template <ColourSpace From, ColourSpace To>
__global__ __launch_bounds__(threads) void conversionKernel(TaskOwners<PixelRun> runs) {
    pdlWaitAndTrigger();
    const PixelRun run = runs.of(blockIdx.x);
    const std::int64_t first = ((blockIdx.x - run.firstTask) * threads + threadIdx.x) * groupPixels;
    const std::uint8_t* const from = run.from + first * channelsOf(From);
    std::uint8_t* const to = run.to + first * channelsOf(To);
    const std::uintptr_t addresses = reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to);
    if (first + groupPixels > run.pixels || addresses % alignof(uint2) != 0) {
#pragma unroll 1
        for (int i = 0; i < groupPixels && first + i < run.pixels; ++i)
            convertPixel<From, To>(from + i * channelsOf(From), to + i * channelsOf(To));
        return;
    }
    Group<From> before = *reinterpret_cast<const Group<From>*>(from);
    Group<To> after;
#pragma unroll
    for (int i = 0; i < groupPixels; ++i) convertPixel<From, To>(before.pixel(i), after.pixel(i));
    *reinterpret_cast<Group<To>*>(to) = after;
}

}  // namespace

void launch(const CudaQueue& queue, Scratchpad& scratchpad, const ColourConversion& conversion) {
    const std::int64_t tasks = conversion.assignTasks(threads * groupPixels);
    const TaskOwners<PixelRun> runs{scratchpad.toGpu(conversion.runs), static_cast<int>(conversion.runs.size())};
    withSpacesOf(conversion, [&]<ColourSpace From, ColourSpace To>() {
        launchKernel(queue, conversionKernel<From, To>, {tasks, threads}, runs);
    });
}

}  // namespace keel::kernels
