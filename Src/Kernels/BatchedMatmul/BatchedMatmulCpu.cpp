#include <algorithm>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/BatchedMatmul/BatchedMatmul.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/BatchedMatmul/BatchedMatmulCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/PackedGemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

constexpr std::int64_t panelWidth = 64;
constexpr std::int64_t blockRows = 43 * std::int64_t{tileRows};
constexpr std::int64_t blockDepth = 512;

struct ProductWorkspace {
    float panel[panelWidth * blockDepth];
    float sums[blockRows][panelWidth];
    float widened[tileRows][blockDepth];
};

/// The part of one product that starts at this row and column.
void multiplyBlock(const BatchedMatmulProblem& problem, std::int64_t batch, std::int64_t top, std::int64_t left,
                   ProductWorkspace& work) {
    const Source a = Source{problem.a.data, problem.type} + (batch * problem.a.stride + top * problem.depth);
    const Source b = Source{problem.b.data, problem.type} + batch * problem.b.stride;
    const auto rows = static_cast<int>(std::min(blockRows, problem.rows - top));
    const auto width = static_cast<int>(std::min(panelWidth, problem.columns - left));

    for (std::int64_t k = 0; k < problem.depth; k += blockDepth) {
        const auto depth = static_cast<int>(std::min(blockDepth, problem.depth - k));
        const std::int64_t room = roundUp(depth, lanes);
        for (int c = 0; c < width; c += micropanelWidth) {
            float* const micropanel = work.panel + c * room;
            if (problem.b.isTransposed) {
                packTransposed(b + ((left + c) * problem.depth + k), problem.depth, width - c, depth, micropanel);
            } else {
                packAsIs(b + (k * problem.columns + left + c), problem.columns, width - c, depth, micropanel);
            }
        }
        for (int row = 0; row < rows; row += tileRows) {
            const int live = std::min(tileRows, rows - row);
            const Source band = a + (row * problem.depth + k);
            TileProduct product{band.as<float>(), problem.depth, nullptr, depth, nullptr, panelWidth, k > 0};
            if (problem.type != DType::F32) {
                for (int i = 0; i < live; ++i) {
                    copyElements(band + i * problem.depth, {work.widened[i], DType::F32}, depth);
                }
                product.left = work.widened[0];
                product.leftStride = blockDepth;
            }
            for (int c = 0; c < width; c += micropanelWidth) {
                product.micropanel = work.panel + c * room;
                product.sums = work.sums[row] + c;
                multiplyTile(product, live);
            }
        }
    }
    const Destination y =
        Destination{problem.y, problem.outputType} + ((batch * problem.rows + top) * problem.columns + left);
    for (int row = 0; row < rows; ++row) copyElements({work.sums[row], DType::F32}, y + row * problem.columns, width);
}

void batchedMatmul(ThreadPool& threads, const BatchedMatmulProblem& problem) {
    constexpr std::int64_t termsWorthSharing = 1 << 18;
    const std::int64_t down = ceilDiv(problem.rows, blockRows);
    const std::int64_t across = ceilDiv(problem.columns, panelWidth);
    const std::int64_t blocks = problem.batches * down * across;
    const std::int64_t together =
        ceilDiv(termsWorthSharing, std::min(blockRows, problem.rows) * panelWidth * problem.depth);
    threads.forEach(ceilDiv(blocks, together), [&](std::int64_t task, int thread) {
        auto& work = threads.workspace<ProductWorkspace>(thread);
        for (std::int64_t block = task * together; block < std::min(blocks, (task + 1) * together); ++block) {
            multiplyBlock(problem, block / across / down, block / across % down * blockRows,
                          block % across * panelWidth, work);
        }
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const BatchedMatmulProblem& problem) {
    KEEL_DISPATCH(batchedMatmul)(threads, problem);
}
#endif
