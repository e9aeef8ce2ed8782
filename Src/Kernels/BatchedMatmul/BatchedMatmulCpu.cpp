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

// A task is a block of y. For each stretch of the depth it packs a panel of b, and passes bands of a by it. The panel
// and the band stay in the second-level cache, and one micropanel in the first.
constexpr std::int64_t bandRows = 8 * std::int64_t{tileRows};
constexpr std::int64_t mostRows = 8 * bandRows;
constexpr std::int64_t mostColumns = 192;
constexpr std::int64_t columnGrain = 64;
constexpr std::int64_t mostDepth = 256;
/// Not a power of two, which would crowd a band into few of a cache's sets.
constexpr std::int64_t bandPitch = mostDepth + 16;

static_assert(bandRows % lanes == 0 && columnGrain % micropanelWidth == 0);

struct ProductWorkspace {
    float panel[mostColumns * mostDepth];
    float sums[mostRows][mostColumns];
    float band[bandRows][bandPitch];
};

struct Block {
    std::int64_t batch;
    std::int64_t top;
    std::int64_t left;
    int rows;
    int columns;
};

/// Makes the first `rows` columns of a matrix the rows of a band.
HWY_NOINLINE void turnBand(Source matrix, std::int64_t pitch, int rows, int depth, float (*band)[bandPitch]) {
    forVectors(depth, [&](std::int64_t k, int deep) {
        forVectors(rows, [&](std::int64_t row, int count) {
            Vector square[lanes];
            HWY_UNROLL(16)
            for (int i = 0; i < lanes; ++i) square[i] = i < deep ? matrix.load((k + i) * pitch + row, count) : splat(0);
            transpose(square);
            HWY_UNROLL(16)
            for (int i = 0; i < lanes; ++i) storeVector(square[i], band[row + i] + k);
        });
    });
}

void packPanel(const BatchedMatmulProblem& problem, const Block& block, std::int64_t k, int depth, float* panel) {
    const Source b = Source{problem.b.data, problem.type} + block.batch * problem.b.stride;
    const std::int64_t pitch = problem.pitchOfB();
    for (int c = 0; c < block.columns; c += micropanelWidth) {
        float* const micropanel = panel + c * roundUp<std::int64_t>(depth, lanes);
        if (problem.b.isTransposed) {
            packTransposed(b + ((block.left + c) * pitch + k), pitch, block.columns - c, depth, micropanel);
        } else {
            packAsIs(b + (k * pitch + block.left + c), pitch, block.columns - c, depth, micropanel);
        }
    }
}

/// Adds one stretch of the depth to the sums of the band that starts at this row of the block.
void multiplyBand(const BatchedMatmulProblem& problem, const Block& block, int first, std::int64_t k, int depth,
                  ProductWorkspace& work) {
    const Source a = Source{problem.a.data, problem.type} + block.batch * problem.a.stride;
    const int rows = std::min<int>(bandRows, block.rows - first);
    const std::int64_t top = block.top + first;
    const float* band = work.band[0];
    std::int64_t pitch = bandPitch;
    if (problem.a.isTransposed) {
        turnBand(a + (k * problem.pitchOfA() + top), problem.pitchOfA(), rows, depth, work.band);
    } else if (problem.type == DType::F32) {
        pitch = problem.pitchOfA();
        band = (a + (top * pitch + k)).as<float>();
    } else {
        for (int row = 0; row < rows; ++row) {
            copyElements(a + ((top + row) * problem.pitchOfA() + k), {work.band[row], DType::F32}, depth);
        }
    }
    for (int c = 0; c < block.columns; c += micropanelWidth) {
        const float* const micropanel = work.panel + c * roundUp<std::int64_t>(depth, lanes);
        for (int row = 0; row < rows; row += tileRows) {
            multiplyTile({band + row * pitch, pitch, micropanel, depth, work.sums[first + row] + c, mostColumns, k > 0},
                         std::min(tileRows, rows - row));
        }
    }
}

void storeRow(const BatchedMatmulProblem& problem, const Block& block, int row, const float* sums) {
    const std::int64_t start = (block.batch * problem.rows + block.top + row) * problem.pitchOfY() + block.left;
    const Source addend = Source{problem.addend, problem.outputType} + start;
    const Destination y = Destination{problem.y, problem.outputType} + start;
    const Vector scale = splat(problem.scale);
    forVectors(block.columns, [&](std::int64_t i, int count) {
        const Vector values = loadVector(sums + i);
        y.store(addend ? hn::MulAdd(values, scale, addend.load(i, count)) : values * scale, i, count);
    });
}

void multiplyBlock(const BatchedMatmulProblem& problem, const Block& block, ProductWorkspace& work) {
    const std::int64_t step = roundUp(ceilDiv(problem.depth, ceilDiv(problem.depth, mostDepth)), lanes);
    for (std::int64_t k = 0; k < problem.depth; k += step) {
        const auto depth = static_cast<int>(std::min(step, problem.depth - k));
        packPanel(problem, block, k, depth, work.panel);
        for (int first = 0; first < block.rows; first += bandRows) multiplyBand(problem, block, first, k, depth, work);
    }
    for (int row = 0; row < block.rows; ++row) storeRow(problem, block, row, work.sums[row]);
}

/// How y is cut into blocks: as large as fit, unless smaller ones share out more evenly.
struct Cut {
    Cut(const BatchedMatmulProblem& problem, std::int64_t rows, std::int64_t columns)
        : height(roundUp(ceilDiv(problem.rows, ceilDiv(problem.rows, rows)), tileRows)),
          width(std::min(columns, problem.columns)),
          down(ceilDiv(problem.rows, height)),
          across(ceilDiv(problem.columns, width)),
          blocks(problem.batches * down * across) {}

    /// Each block packs its own panels and fetches its own bands, which costs about as much as some more of either.
    std::int64_t timeOn(int threads) const { return ceilDiv(blocks, threads) * (height + 24) * (width + 8); }

    std::int64_t height;
    std::int64_t width;
    std::int64_t down;
    std::int64_t across;
    std::int64_t blocks;
};

Cut fastestCut(const BatchedMatmulProblem& problem, int threads) {
    Cut best{problem, mostRows, mostColumns};
    for (std::int64_t rows = mostRows; rows >= bandRows; rows -= bandRows) {
        for (std::int64_t columns = mostColumns; columns > 0; columns -= columnGrain) {
            if (const Cut cut{problem, rows, columns}; cut.timeOn(threads) < best.timeOn(threads)) best = cut;
        }
    }
    return best;
}

void batchedMatmul(ThreadPool& threads, const BatchedMatmulProblem& problem) {
    constexpr std::int64_t termsWorthSharing = 1 << 18;
    const Cut cut = fastestCut(problem, threads.size());
    const std::int64_t together =
        ceilDiv(termsWorthSharing, cut.height * roundUp(cut.width, columnGrain) * problem.depth);
    threads.forEach(ceilDiv(cut.blocks, together), [&](std::int64_t task, int thread) {
        for (std::int64_t index = task * together; index < std::min(cut.blocks, (task + 1) * together); ++index) {
            const std::int64_t top = index / cut.across % cut.down * cut.height;
            const std::int64_t left = index % cut.across * cut.width;
            multiplyBlock(
                problem,
                {index / cut.across / cut.down, top, left, static_cast<int>(std::min(cut.height, problem.rows - top)),
                 static_cast<int>(std::min(cut.width, problem.columns - left))},
                threads.workspace<ProductWorkspace>(thread));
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
