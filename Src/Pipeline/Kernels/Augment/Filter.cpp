// The CPU takes a stretch of a row at a time. Each tap is then a plain loop, which the compiler vectorizes.

#include "Pipeline/Kernels/Augment/Filter.h"

#include <algorithm>

#include "Pipeline/Kernels/Batch/Jobs.h"

namespace keel::kernels {
namespace {

constexpr std::int64_t stretchElements = 1 << 10;
constexpr std::int64_t tileElements = 16 * stretchElements;

/// Adds one tap's products to the sums of the elements from `begin` to `end` of an output row.
template <class T>
void addTap(const FilteredVolume& volume, const T* row, std::int64_t tap, float weight, std::int64_t begin,
            std::int64_t end, float* __restrict sums) {
    const std::int64_t channels = volume.channels;
    const std::int64_t shift = (tap - volume.width.anchor) * channels;
    const std::int64_t first = std::clamp(-shift, begin, end);
    const std::int64_t last = std::clamp(volume.width.inputs * channels - shift, first, end);
    const auto addOutside = [&](std::int64_t i) {
        const std::int64_t x = volume.width.sourceOf(i / channels, tap, volume.border);
        sums[i - begin] +=
            weight * (x < 0 ? volume.filling() : convertElement<float>(row[x * channels + i % channels]));
    };
    for (std::int64_t i = begin; i < first; ++i) addOutside(i);
    for (std::int64_t i = first; i < last; ++i) sums[i - begin] += weight * convertElement<float>(row[i + shift]);
    for (std::int64_t i = last; i < end; ++i) addOutside(i);
}

void filterStretch(const FilteredVolume& volume, std::int64_t row, std::int64_t begin, std::int64_t end) {
    float sums[stretchElements];
    std::fill_n(sums, end - begin, 0.F);
    volume.forRowsUnder(row, [&](std::int64_t source, const float* weights) {
        for (std::int64_t tap = 0; tap < volume.width.taps; ++tap) {
            if (source < 0) {
                const float product = weights[tap] * volume.filling();
                for (std::int64_t i = 0; i < end - begin; ++i) sums[i] += product;
                continue;
            }
            withElementOf(volume.fromType, [&]<class T>(T) {
                const T* const from =
                    static_cast<const T*>(volume.from) + source * volume.width.inputs * volume.channels;
                addTap(volume, from, tap, weights[tap], begin, end, sums);
            });
        }
    });
    withElementOf(volume.toType, [&]<class T>(T) {
        T* const to = static_cast<T*>(volume.to) + row * volume.width.outputs * volume.channels + begin;
        std::transform(sums, sums + (end - begin), to, FilteredVolume::resultOf<T>);
    });
}

}  // namespace

void launch(const KernelContext& context, const std::vector<FilteredVolume>& volumes) {
#if KEEL_HAS_CUDA
    if (context.onGpu()) return launchJobsOnGpu(context, volumes);
#endif
    const TiledJobs<FilteredVolume> tiled{volumes, tileElements};
    const TaskOwners<TiledJob<FilteredVolume>> owners{tiled.jobs.data(), static_cast<int>(tiled.jobs.size())};
    context.cpu.threads->forEach(tiled.tasks, [&](std::int64_t task, int) {
        const auto& [firstTask, volume] = owners.of(task);
        const std::int64_t rowElements = volume.width.outputs * volume.channels;
        const std::int64_t end = std::min(volume.items, (task - firstTask + 1) * tileElements);
        for (std::int64_t item = (task - firstTask) * tileElements; item < end;) {
            const std::int64_t begin = item % rowElements;
            const std::int64_t length = std::min({stretchElements, rowElements - begin, end - item});
            filterStretch(volume, item / rowElements, begin, begin + length);
            item += length;
        }
    });
}

}  // namespace keel::kernels
