// The packed GEMM again. Its depth is the places, its left-hand rows are the features of dy, and its micropanels are
// gathered windows.

#include <algorithm>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Convolution/FilterGradient.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Convolution/FilterGradientCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Convolution/Windows-inl.h"
#include "Kernels/Cpu/PackedGemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

constexpr int blockFeatures = 128;
constexpr int blockDepth = 192;
constexpr int chunkPlaces = 128;
/// Rows a power of two apart would share their sets in the cache.
constexpr int gradientStride = chunkPlaces + 16;

struct Workspace {
    float sums[blockFeatures * blockDepth];
    float gradients[blockFeatures][gradientStride];
    float windows[blockDepth / micropanelWidth][chunkPlaces][micropanelWidth];
    float gathered[blockDepth];
    Run runs[blockDepth];
};

/// One task: some terms of some filters, over one split.
struct Block {
    int split;
    int feature;
    int features;
    int k;
    int depth;
};

void transposeGradients(const FilterGradientProblem& problem, const Block& block, int first, int places,
                        Workspace& work) {
    const std::int64_t stride = problem.forward.features();
    const Source dy = Source{problem.dy, problem.forward.type} + (first * stride + block.feature);
    for (int place = 0; place < places; place += lanes) {
        forVectors(block.features, [&](std::int64_t feature, int count) {
            Vector square[lanes];
            for (int i = 0; i < lanes; ++i)
                square[i] = place + i < places ? dy.load((place + i) * stride + feature, count) : splat(0);
            transpose(square);
            for (int i = 0; i < lanes; ++i) storeVector(square[i], &work.gradients[feature + i][place]);
        });
    }
}

void multiplyBlock(const FilterGradientProblem& problem, const Block& block, Workspace& work) {
    const ConvolutionProblem& sizes = problem.forward;
    const Run* const endRun =
        listRuns(sizes, block.feature / sizes.groupFeatures, block.k, block.k + block.depth, work.runs);
    const int micropanels = ceilDiv(block.depth, micropanelWidth);
    std::ranges::fill(work.gathered, 0.0F);
    const auto sumsOf = [&](std::int64_t feature) { return work.sums + feature * blockDepth; };
    std::fill(sumsOf(0), sumsOf(block.features), 0.0F);

    const FilterGradientProblem::Split split = problem.splitAt(block.split);
    for (int first = split.begin; first < split.end; first += chunkPlaces) {
        const int places = std::min(chunkPlaces, split.end - first);
        transposeGradients(problem, block, first, places, work);
        for (int place = 0; place < places; ++place) {
            gatherWindow(sizes, first + place, work.runs, endRun, work.gathered);
            for (std::int64_t i = 0; i < micropanels; ++i)
                std::copy_n(work.gathered + i * micropanelWidth, micropanelWidth, work.windows[i][place]);
        }
        for (std::int64_t i = 0; i < micropanels; ++i) {
            for (int row = 0; row < block.features; row += tileRows) {
                multiplyTile({work.gradients[row], gradientStride, work.windows[i][0], places,
                              sumsOf(row) + i * micropanelWidth, blockDepth, true},
                             std::min(tileRows, block.features - row));
            }
        }
    }
    for (int i = 0; i < block.features; ++i)
        std::copy_n(sumsOf(i), block.depth, problem.partOf(block.split, block.feature + i) + block.k);
}

/// Where each channel is a group of its own, a product would fill one lane. Here the lanes are channels instead, and
/// the sums lie the other way round.
void multiplyDepthwise(const FilterGradientProblem& problem, const Block& block, Workspace& work) {
    const ConvolutionProblem& sizes = problem.forward;
    const SlidingWindow window = sizes.window;
    const auto sumsOf = [&](std::int64_t k) { return work.sums + k * blockFeatures; };
    listRuns(sizes, block.feature, block.k, block.k + block.depth, work.runs);
    std::fill(sumsOf(0), sumsOf(block.depth), 0.0F);

    for (auto [place, end] = problem.splitAt(block.split); place < end; ++place) {
        const SlidingWindow::Corner corner = window.cornerAt(place);
        const Source dy = Source{problem.dy, sizes.type} + (std::int64_t{place} * window.channels + block.feature);
        for (int k = 0; k < block.depth; ++k) {
            if (!window.reaches(corner, work.runs[k].tap)) continue;
            const Source x = Source{sizes.x, sizes.type} + (corner.index + work.runs[k].tap.index);
            forVectors(block.features, [&](std::int64_t i, int count) {
                storeVector(hn::MulAdd(x.load(i, count), dy.load(i, count), loadVector(sumsOf(k) + i)), sumsOf(k) + i);
            });
        }
    }
    for (int i = 0; i < block.features; ++i) {
        float* const part = problem.partOf(block.split, block.feature + i) + block.k;
        for (int k = 0; k < block.depth; ++k) part[k] = sumsOf(k)[i];
    }
}

void addParts(const FilterGradientProblem& problem, int feature) {
    const ConvolutionProblem& sizes = problem.forward;
    float* const sums = problem.partOf(0, feature);
    for (int split = 1; split < problem.splits; ++split) {
        const float* const part = problem.partOf(split, feature);
        for (int k = 0; k < sizes.depth(); ++k) sums[k] += part[k];
    }
    const FilterLayout layout = FilterLayout::stored(sizes);
    for (int k = 0; k < sizes.depth(); k += sizes.groupChannels) {
        std::int64_t index = layout.indexOf(sizes, feature, k);
        for (int channel = 0; channel < sizes.groupChannels; ++channel, index += layout.channel)
            problem.gradient[index] = sums[k + channel] + (problem.addend != nullptr ? problem.addend[index] : 0);
    }
}

void differentiateFilters(ThreadPool& threads, const FilterGradientProblem& problem) {
    const ConvolutionProblem& sizes = problem.forward;
    // A block of a product stays within one group.
    const int bandWidth = sizes.isDepthwise() ? sizes.features() : sizes.groupFeatures;
    const int bandBlocks = ceilDiv(bandWidth, blockFeatures);
    const std::int64_t down = std::int64_t{sizes.features() / bandWidth} * bandBlocks;
    const int across = ceilDiv(sizes.depth(), blockDepth);
    threads.forEach(problem.splits * down * across, [&](std::int64_t task, int thread) {
        const auto line = static_cast<int>(task / across % down);
        const int inBand = line % bandBlocks * blockFeatures;
        const int k = static_cast<int>(task % across) * blockDepth;
        const Block block{static_cast<int>(task / across / down), line / bandBlocks * bandWidth + inBand,
                          std::min(blockFeatures, bandWidth - inBand), k, std::min(blockDepth, sizes.depth() - k)};
        (sizes.isDepthwise() ? multiplyDepthwise : multiplyBlock)(problem, block, threads.workspace<Workspace>(thread));
    });
    threads.forRows(sizes.features(), std::int64_t{problem.splits} * sizes.depth(),
                    [&](std::int64_t feature) { addParts(problem, static_cast<int>(feature)); });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const FilterGradientProblem& problem) {
    KEEL_DISPATCH(differentiateFilters)(threads, problem);
}
#endif
