#include <hwy/cache_control.h>

#include <algorithm>

#include "Compute/ThreadPool.h"
#include "Kernels/Linear/Linear.h"

#define KEEL_WANTS_BF16_TARGETS
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Linear/LinearCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"
#include "Kernels/Cpu/Strips-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// Adds the bias to a stretch of a row's sums, activates them, adds the residual and stores them.
HWY_NOINLINE void finish(const LinearProblem& problem, std::int64_t row, std::int64_t column, int width,
                         const float* sums) {
    const Source bias = Source{problem.bias, problem.outputType} + column;
    const Source residual = Source{problem.residual, problem.outputType} + (row * problem.outputs + column);
    const Destination y = Destination{problem.y, problem.outputType} + (row * problem.outputs + column);
    forVectors(width, [&](std::int64_t i, int count) {
        Vector values = loadVector(sums + i);
        if (bias) values += bias.load(i, count);
        values = activate(problem.activation, values);
        if (residual) values += residual.load(i, count);
        y.store(values, i, count);
    });
}

// Few rows: memory sets the pace, so the weights stream past x once, just as they lie.

constexpr int mostStreamedRows = 8;
constexpr int rowsPerPass = 4;
/// Weight rows read at once, from the two halves of a band of outputs: long, separate streams arrive fastest.
constexpr int streams = 2;
constexpr int bandWidth = 256 * streams;
template <class T>
constexpr int prefetchDistance = 4096 / sizeof(T);

/// The dot products of up to rowsPerPass rows of x with each stream's weights.
template <class T>
struct Pass {
    const T* x;
    std::int64_t inputs;
    const T* weights[streams];
    float dots[rowsPerPass][streams];
};

template <class T, int rows = rowsPerPass>
HWY_INLINE void multiplyPass(Pass<T>& pass, int liveRows, DType type) {
    if constexpr (rows > 1) {
        if (liveRows < rows) return multiplyPass<T, rows - 1>(pass, liveRows, type);
    }
    const std::int64_t inputs = pass.inputs;
    const int rest = static_cast<int>(inputs % lanes);

    Vector sums[rows * streams];
    HWY_UNROLL(8)
    for (Vector& sum : sums) sum = splat(0);
    for (std::int64_t k = 0; k < inputs - rest; k += lanes) {
        HWY_UNROLL(2)
        for (const T* weights : pass.weights) hwy::Prefetch(weights + k + prefetchDistance<T>);
        HWY_UNROLL(8)
        for (int i = 0; i < rows * streams; ++i) {
            const Vector x = loadVector(pass.x + i / streams * inputs + k);
            sums[i] = hn::MulAdd(x, loadVector(pass.weights[i % streams] + k), sums[i]);
        }
    }
    HWY_UNROLL(8)
    for (int i = 0; i < rows * streams; ++i) pass.dots[i / streams][i % streams] = hn::ReduceSum(floats, sums[i]);

    for (int i = 0; rest > 0 && i < rows * streams; ++i) {
        const Vector x = Source{pass.x + i / streams * inputs, type}.load(inputs - rest, rest);
        const Vector weight = Source{pass.weights[i % streams], type}.load(inputs - rest, rest);
        pass.dots[i / streams][i % streams] += hn::ReduceSum(floats, x * weight);
    }
}

template <class T>
void streamBand(const LinearProblem& problem, const T* weight, std::int64_t column, int width) {
    const int rows = static_cast<int>(problem.rows);
    const int spacing = ceilDiv(width, streams);
    HWY_ALIGN float sums[mostStreamedRows][bandWidth];
    std::fill_n(sums[0], rows * bandWidth, 0.0F);
    for (int i = 0; i < spacing; ++i) {
        // A stream that would pass the end repeats the last output.
        const auto outputOf = [&](int stream) { return std::min(i + stream * spacing, width - 1); };
        Pass<T> pass{.inputs = problem.inputs};
        for (int s = 0; s < streams; ++s) pass.weights[s] = weight + (column + outputOf(s)) * problem.inputs;
        for (int top = 0; top < rows; top += rowsPerPass) {
            pass.x = static_cast<const T*>(problem.x) + top * problem.inputs;
            multiplyPass(pass, rows - top, problem.type);
            for (int row = top; row < std::min(rows, top + rowsPerPass); ++row) {
                for (int s = 0; s < streams; ++s) sums[row][outputOf(s)] = pass.dots[row - top][s];
            }
        }
    }
    for (int row = 0; row < rows; ++row) finish(problem, row, column, width, sums[row]);
}

void streamWeights(ThreadPool& threads, const LinearProblem& problem) {
    threads.forRanges(problem.outputs, 8 * streams, [&](std::int64_t begin, std::int64_t end) {
        for (std::int64_t column = begin; column < end; column += bandWidth) {
            const int width = static_cast<int>(std::min<std::int64_t>(bandWidth, end - column));
            Source{problem.weight, problem.type}.visit(
                [&](const auto* weight) { streamBand(problem, weight, column, width); });
        }
    });
}

// Many rows: arithmetic sets the pace, so a panel of weights is packed in the cache and used by a block of rows.

constexpr int panelWidth = 64;
constexpr int mostBlockRows = 86 * tileRows;
constexpr int mostDepth = 768;

struct LinearWorkspace {
    float panel[panelWidth * mostDepth];
    float sums[mostBlockRows][panelWidth];
    float widened[tileRows][mostDepth];
};

template <Words words>
void multiplyBlock(const LinearProblem& problem, std::int64_t top, int rows, std::int64_t column,
                   LinearWorkspace& work) {
    const DType type = words == Words::Float ? problem.type : DType::F32;
    const std::int64_t inputs = words == Words::Float ? problem.inputs : problem.inputs / 2;
    const Source x = Source{problem.x, type} + top * inputs;
    const Source weight = Source{problem.weight, type} + column * inputs;
    const int width = static_cast<int>(std::min<std::int64_t>(panelWidth, problem.outputs - column));
    const std::int64_t passes = std::max<std::int64_t>(ceilDiv(inputs, mostDepth), 1);
    const std::int64_t step = roundUp(ceilDiv(inputs, passes), lanes);

    for (std::int64_t pass = 0; pass < passes; ++pass) {
        const std::int64_t k = pass * step;
        const int depth = static_cast<int>(std::min(step, inputs - k));
        for (int c = 0; c < width; c += stripWidth) {
            packTransposed(weight + (c * inputs + k), inputs, width - c, depth, work.panel + c * step);
        }
        for (int row = 0; row < rows; row += tileRows) {
            const int live = std::min(tileRows, rows - row);
            const Source left = x + (row * inputs + k);
            TileProduct product{left.as<float>(), inputs, nullptr, depth, nullptr, panelWidth, k > 0};
            if (type != DType::F32) {
                for (int i = 0; i < live; ++i) copyElements(left + i * inputs, {work.widened[i], DType::F32}, depth);
                product.left = work.widened[0];
                product.leftStride = mostDepth;
            }
            for (int c = 0; c < width; c += stripWidth) {
                product.strip = work.panel + c * step;
                product.sums = work.sums[row] + c;
                multiplyTile<words>(product, live);
            }
            if (k + depth < inputs) continue;
            for (int i = row; i < row + live; ++i) finish(problem, top + i, column, width, work.sums[i]);
        }
    }
}

/// The block height that finishes soonest: shorter blocks share out more evenly, but each packs its panel again.
int rowsPerBlock(std::int64_t rows, std::int64_t panels, int threads) {
    constexpr std::int64_t packingCostInRows = 16;
    const auto heightOf = [&](std::int64_t blocks) { return roundUp(ceilDiv(rows, blocks), tileRows); };
    const auto timeOf = [&](std::int64_t blocks) {
        return ceilDiv(blocks * panels, threads) * (heightOf(blocks) + packingCostInRows);
    };
    const std::int64_t fewest = ceilDiv(rows, mostBlockRows);
    std::int64_t best = fewest;
    for (std::int64_t blocks = fewest + 1; blocks < fewest + threads; ++blocks) {
        if (timeOf(blocks) < timeOf(best)) best = blocks;
    }
    return static_cast<int>(heightOf(best));
}

template <Words words>
void multiplyPanels(ThreadPool& threads, const LinearProblem& problem) {
    const std::int64_t panels = ceilDiv(problem.outputs, panelWidth);
    const std::int64_t height = rowsPerBlock(problem.rows, panels, threads.size());
    threads.forEach(ceilDiv(problem.rows, height) * panels, [&](std::int64_t task, int thread) {
        const std::int64_t top = task / panels * height;
        multiplyBlock<words>(problem, top, static_cast<int>(std::min(height, problem.rows - top)),
                             task % panels * panelWidth, threads.workspace<LinearWorkspace>(thread));
    });
}

void linear(ThreadPool& threads, const LinearProblem& problem) {
    if (problem.rows == 0) return;
    if (problem.rows <= mostStreamedRows) return streamWeights(threads, problem);
#if HWY_NATIVE_DOT_BF16
    if (problem.type == DType::BF16 && problem.inputs % 2 == 0)
        return multiplyPanels<Words::Bf16Pair>(threads, problem);
#endif
    multiplyPanels<Words::Float>(threads, problem);
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const LinearProblem& problem) {
    KEEL_DISPATCH(linear)(threads, problem);
}
#endif
