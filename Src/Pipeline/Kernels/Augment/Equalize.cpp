#include "Pipeline/Kernels/Augment/Equalize.h"

#include <algorithm>

#include "Pipeline/Kernels/Batch/Jobs.h"

namespace keel::kernels {
namespace {

void countLevels(const KernelContext& context, const std::vector<EqualizedImage>& images,
                 [[maybe_unused]] std::int64_t channels) {
#if KEEL_HAS_CUDA
    if (context.onGpu()) return countLevelsOnGpu(context, images, channels);
#endif
    context.cpu.threads->forEach(std::ssize(images), [&](std::int64_t index, int) {
        const EqualizedImage image = images[index];
        std::fill_n(image.counts, image.channels * byteLevels, 0);
        const std::uint8_t* level = image.from;
        for (std::int64_t pixel = 0; pixel < image.items; ++pixel) {
            for (std::int64_t channel = 0; channel < image.channels; ++channel) {
                ++image.counts[channel * byteLevels + *level++];
            }
        }
    });
}

}  // namespace

void equalize(const KernelContext& context, std::vector<EqualizedImage> images) {
    if (images.empty()) return;
    std::int64_t channels = 0;
    for (const EqualizedImage& image : images) channels += image.channels;
    auto* const counts = allocateFor<LevelCount>(context, channels * byteLevels);
    auto* const tables = allocateFor<std::uint8_t>(context, channels * byteLevels);
    std::int64_t first = 0;
    for (EqualizedImage& image : images) {
        image.counts = counts + first;
        image.tables = tables + first;
        first += image.channels * byteLevels;
    }
    countLevels(context, images, channels);
    launchJobs(context, std::vector{EqualizedTables{counts, tables, channels}});
    launchJobs(context, images);
}

}  // namespace keel::kernels
