// The packed GEMM of linear layers, whose left-hand rows are gathered from the image a tile at a time. So the matrix of
// all the windows (im2col) never exists.

#include <algorithm>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Convolution/Convolution.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Convolution/ConvolutionCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Convolution/Windows-inl.h"
#include "Kernels/Cpu/Math-inl.h"
#include "Kernels/Cpu/PackedGemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

constexpr int panelWidth = 64;
constexpr int mostBlockPlaces = 86 * tileRows;
constexpr int mostDepth = 768;

struct Workspace {
    float panel[panelWidth * mostDepth];
    float sums[mostBlockPlaces][panelWidth];
    float gathered[tileRows][mostDepth];
    Run runs[mostDepth];
};

/// One task: some places, and up to a panel of features.
struct Block {
    int place;
    int places;
    int feature;
    int width;
};

/// The epilogue of one place.
HWY_NOINLINE void finish(const ConvolutionProblem& problem, const Block& block, int place, const float* sums) {
    const std::int64_t start = std::int64_t{place} * problem.features() + block.feature;
    const Source bias = Source{problem.bias, DType::F32} + block.feature;
    const Source residual = Source{problem.residual, problem.type} + start;
    const Destination y = Destination{problem.y, problem.type} + start;
    const Activation activation = problem.activation;
    forVectors(block.width, [&](std::int64_t i, int count) {
        Vector values = loadVector(sums + i);
        if (bias) values += bias.load(i, count);
        if (residual) values += residual.load(i, count);
        y.store(activate(activation, values), i, count);
    });
}

/// Packs `depth` elements of the block's filters from k on, as micropanels that are `step` deep.
void packFilters(const ConvolutionProblem& problem, const Block& block, int k, int depth, std::int64_t step,
                 float* panel) {
    const std::int64_t stride = problem.filterStride();
    const Source filters = Source{problem.filters, problem.type} + (block.feature * stride + k);
    for (int c = 0; c < block.width; c += micropanelWidth)
        packTransposed(filters + c * stride, stride, block.width - c, depth, panel + c * step);
}

void multiplyBlock(const ConvolutionProblem& problem, const Block& block, Workspace& work) {
    const int step = roundUp(ceilDiv(problem.depth(), ceilDiv(problem.depth(), mostDepth)), lanes);
    for (int k = 0; k < problem.depth(); k += step) {
        const int depth = std::min(step, problem.depth() - k);
        packFilters(problem, block, k, depth, step, work.panel);
        const Run* const end = listRuns(problem, block.feature / problem.groupFeatures, k, k + depth, work.runs);
        for (int row = 0; row < block.places; row += tileRows) {
            const int live = std::min(tileRows, block.places - row);
            for (int i = 0; i < live; ++i)
                gatherWindow(problem, block.place + row + i, work.runs, end, work.gathered[i]);
            for (std::int64_t c = 0; c < block.width; c += micropanelWidth) {
                multiplyTile(
                    {work.gathered[0], mostDepth, work.panel + c * step, depth, work.sums[row] + c, panelWidth, k > 0},
                    live);
            }
            if (k + depth < problem.depth()) continue;
            for (int i = row; i < row + live; ++i) finish(problem, block, block.place + i, work.sums[i]);
        }
    }
}

/// Where each channel is a group of its own, a product would fill one lane. Here the lanes are channels instead.
void convolveDepthwise(const ConvolutionProblem& problem, const Block& block, Workspace& work) {
    const int depth = problem.depth();
    const std::int64_t step = roundUp(depth, lanes);
    packFilters(problem, block, 0, depth, step, work.panel);
    listRuns(problem, block.feature, 0, depth, work.runs);
    const SlidingWindow window = problem.window;
    const Source x{problem.x, problem.type};
    for (int place = block.place; place < block.place + block.places; ++place) {
        const SlidingWindow::Corner corner = window.cornerAt(place);
        forVectors(block.width, [&](std::int64_t c, int count) {
            const float* const filters = work.panel + (c - c % micropanelWidth) * step + c % micropanelWidth;
            Vector sums = splat(0);
            for (std::int64_t k = 0; k < depth; ++k) {
                if (!window.reaches(corner, work.runs[k].tap)) continue;
                const Vector values = x.load(corner.index + work.runs[k].tap.index + c, count);
                sums = hn::MulAdd(values, loadVector(filters + k * micropanelWidth), sums);
            }
            storeVector(sums, work.sums[0] + c);
        });
        finish(problem, block, place, work.sums[0]);
    }
}

void convolve(ThreadPool& threads, const ConvolutionProblem& problem) {
    const int places = problem.window.places();
    if (places == 0) return;
    const bool isDepthwise = problem.isDepthwise() && problem.depth() <= mostDepth;
    // A panel of a product stays within one group.
    const int bandWidth = isDepthwise ? problem.features() : problem.groupFeatures;
    const int bandPanels = ceilDiv(bandWidth, panelWidth);
    const std::int64_t panels = std::int64_t{problem.features() / bandWidth} * bandPanels;
    // Each block packs its panel again, so there are only as many as give the threads equal shares.
    const std::int64_t blocks = ceilDiv(roundUp(ceilDiv(places, mostBlockPlaces) * panels, threads.size()), panels);
    const int height = roundUp(ceilDiv(places, static_cast<int>(blocks)), tileRows);

    threads.forEach(ceilDiv(places, height) * panels, [&](std::int64_t task, int thread) {
        const int place = static_cast<int>(task / panels) * height;
        const auto panel = static_cast<int>(task % panels);
        const int inBand = panel % bandPanels * panelWidth;
        const Block block{place, std::min(height, places - place), panel / bandPanels * bandWidth + inBand,
                          std::min(panelWidth, bandWidth - inBand)};
        (isDepthwise ? convolveDepthwise : multiplyBlock)(problem, block, threads.workspace<Workspace>(thread));
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const ConvolutionProblem& problem) {
    KEEL_DISPATCH(convolve)(threads, problem);
}
#endif
