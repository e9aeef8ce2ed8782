#include <algorithm>

#include "Compute/ThreadPool.h"
#include "Pipeline/Kernels/Batch/Tasks.h"
#include "Pipeline/Kernels/Colour/Conversion.h"

namespace keel::kernels {
namespace {

constexpr std::int64_t pixelsInTask = 1 << 15;

template <ColourSpace From, ColourSpace To>
void convertPixels(PixelRun run, std::int64_t first) {
    const std::int64_t end = std::min(first + pixelsInTask, run.pixels);
    for (std::int64_t i = first; i < end; ++i) {
        convertPixel<From, To>(run.from + i * channelsOf(From), run.to + i * channelsOf(To));
    }
}

}  // namespace

void launch(ThreadPool& threads, const ColourConversion& conversion) {
    void (*kernel)(PixelRun, std::int64_t) = nullptr;
    withSpacesOf(conversion, [&]<ColourSpace From, ColourSpace To>() { kernel = convertPixels<From, To>; });
    const TaskOwners<PixelRun> runs{conversion.runs.data(), static_cast<int>(conversion.runs.size())};
    threads.forEach(conversion.assignTasks(pixelsInTask), [&](std::int64_t task, int) {
        const PixelRun& run = runs.of(task);
        kernel(run, (task - run.firstTask) * pixelsInTask);
    });
}

}  // namespace keel::kernels
