#include <algorithm>
#include <type_traits>

#include "Compute/ThreadPool.h"
#include "Kernels/Linear/Linear.h"

#define KEEL_WANTS_BF16_TARGETS
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Linear/LinearCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"
#include "Kernels/Cpu/PackedGemm-inl.h"
#include "Kernels/Linear/WeightRows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// The epilogue: adds the bias to a stretch of a row's sums, activates them, adds the residual and stores them.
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

// Few rows (GEMV): memory bandwidth is the limit, so the weights stream past x once, just as they lie.

constexpr int mostStreamedRows = 8;
constexpr int rowsPerPass = 4;
/// Weight rows read at once, from the two halves of a band of outputs: long, separate streams arrive fastest.
constexpr int streams = 2;
constexpr int bandWidth = 256 * streams;

/// The dot products of up to rowsPerPass rows of x with each stream's weights.
template <class T, class Row>
struct Pass {
    const T* x;
    std::int64_t inputs;
    Row weights[streams];
    float dots[rowsPerPass][streams];
};

/// Adds the products of a block's first `length` weights, a whole number of vectors, and scales them together.
template <class T, class Row, int count>
HWY_INLINE void addBlock(const Pass<T, Row>& pass, std::int64_t block, int length, Vector (&sums)[count]) {
    HWY_UNROLL(2)
    for (const Row& row : pass.weights) row.prefetch(block);
    Vector parts[count];
    HWY_UNROLL(8)
    for (int n = 0; n < count; ++n) parts[n] = Row::quantized ? splat(0) : sums[n];
    HWY_UNROLL(8)
    for (int i = 0; i < length; i += lanes) {
        HWY_UNROLL(8)
        for (int n = 0; n < count; ++n) {
            const Vector x = loadVector(pass.x + n / streams * pass.inputs + block * Row::blockSize + i);
            parts[n] = hn::MulAdd(x, pass.weights[n % streams].steps(block, i), parts[n]);
        }
    }
    HWY_UNROLL(8)
    for (int n = 0; n < count; ++n) {
        if constexpr (Row::quantized)
            parts[n] = hn::MulAdd(parts[n], splat(pass.weights[n % streams].scale(block)), sums[n]);
        sums[n] = parts[n];
    }
}

template <class T, class Row, int rows = rowsPerPass>
HWY_INLINE void multiplyPass(Pass<T, Row>& pass, int liveRows, DType type) {
    if constexpr (rows > 1) {
        if (liveRows < rows) return multiplyPass<T, Row, rows - 1>(pass, liveRows, type);
    }
    const std::int64_t inputs = pass.inputs;
    const std::int64_t blocks = inputs / Row::blockSize;
    const int left = static_cast<int>(inputs % Row::blockSize);
    const int rest = left % lanes;

    Vector sums[rows * streams];
    HWY_UNROLL(8)
    for (Vector& sum : sums) sum = splat(0);
    for (std::int64_t block = 0; block < blocks; ++block) addBlock(pass, block, Row::blockSize, sums);
    if (left > rest) addBlock(pass, blocks, left - rest, sums);
    HWY_UNROLL(8)
    for (int n = 0; n < rows * streams; ++n) pass.dots[n / streams][n % streams] = hn::ReduceSum(floats, sums[n]);

    for (int n = 0; rest > 0 && n < rows * streams; ++n) {
        const Row& row = pass.weights[n % streams];
        Vector terms = Source{pass.x + n / streams * inputs, type}.load(inputs - rest, rest);
        if constexpr (Row::quantized) {
            terms *= row.steps(blocks, left - rest) * splat(row.scale(blocks));
        } else {
            terms *= Source{row.values, type}.load(inputs - rest, rest);
        }
        pass.dots[n / streams][n % streams] += hn::ReduceSum(floats, terms);
    }
}

template <class T, class Row>
HWY_NOINLINE void streamBand(const LinearProblem& problem, std::int64_t column, int width) {
    const int rows = static_cast<int>(problem.rows);
    const int spacing = ceilDiv(width, streams);
    HWY_ALIGN float sums[mostStreamedRows][bandWidth];
    std::fill_n(sums[0], rows * bandWidth, 0.0F);
    for (int i = 0; i < spacing; ++i) {
        // A stream that would pass the end repeats the last output.
        const auto outputOf = [&](int stream) { return std::min(i + stream * spacing, width - 1); };
        Pass<T, Row> pass{.inputs = problem.inputs};
        for (int s = 0; s < streams; ++s) pass.weights[s] = Row::of(problem, column + outputOf(s));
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
            Source{problem.x, problem.type}.visit([&]<class T>(const T*) {
                if constexpr (sizeof(T) == 2) {
                    if (problem.quantization == Quantization::Fp8) return streamBand<T, Fp8Row>(problem, column, width);
                    if (problem.quantization == Quantization::Int4)
                        return streamBand<T, Int4Row>(problem, column, width);
                }
                streamBand<T, PlainRow<T>>(problem, column, width);
            });
        }
    });
}

// Many rows (packed GEMM): compute is the limit, so a cache-sized panel of weights is packed for a block of rows.

constexpr int panelWidth = 64;
constexpr int mostBlockRows = 86 * tileRows;
constexpr int mostDepth = 768;

struct LinearWorkspace {
    float panel[panelWidth * mostDepth];
    float sums[mostBlockRows][panelWidth];
    float widened[tileRows][mostDepth];
    float unpacked[panelWidth][mostDepth];
    float scales[2 * mostDepth / Int4Group::size][panelWidth];
};

template <Words words>
constexpr int inputsPerWord = words == Words::Float ? 1 : 2;

/// Unpacks `depth` words from word k of a panel's rows. The scales stay apart, so that bf16 holds the rest exactly.
template <Words words, class Row>
HWY_NOINLINE void unpack(const LinearProblem& problem, std::int64_t column, int width, std::int64_t k, int depth,
                         LinearWorkspace& work) {
    using Element = std::conditional_t<words == Words::Float, float, hwy::bfloat16_t>;
    const int count = depth * inputsPerWord<words>;
    for (auto& scales : work.scales) std::fill(scales + width, scales + panelWidth, 0.0F);
    for (int c = 0; c < width; ++c) {
        const Row row = Row::of(problem, column + c);
        auto* const to = reinterpret_cast<Element*>(work.unpacked[c]);
        for (int first = 0; first < count; first += Row::blockSize) {
            const std::int64_t block = (k * inputsPerWord<words> + first) / Row::blockSize;
            work.scales[first / Int4Group::size][c] = row.scale(block);
            HWY_UNROLL(8)
            for (int i = 0; i < Row::blockSize; i += lanes) {
                if (first + i < count) storeVector(row.steps(block, i), to + first + i);
            }
        }
    }
}

/// Like multiplyTile, but the product of each `groupDepth` words is multiplied by the next of its columns' scales.
template <Words words>
void multiplyScaledTile(const TileProduct& whole, int liveRows, int groupDepth, const float* scales) {
    HWY_ALIGN float part[tileRows][micropanelWidth];
    for (std::int64_t k = 0; k < whole.depth; k += groupDepth, scales += panelWidth) {
        const int depth = static_cast<int>(std::min<std::int64_t>(groupDepth, whole.depth - k));
        multiplyTile<words>({whole.left + k, whole.leftStride, whole.micropanel + k * micropanelWidth, depth, part[0],
                             micropanelWidth, false},
                            liveRows);
        for (int row = 0; row < liveRows; ++row) {
            float* const sums = whole.sums + row * whole.sumStride;
            HWY_UNROLL(4)
            for (int c = 0; c < micropanelWidth; c += lanes) {
                const Vector before = whole.accumulates || k > 0 ? loadVector(sums + c) : splat(0);
                storeVector(hn::MulAdd(loadVector(part[row] + c), loadVector(scales + c), before), sums + c);
            }
        }
    }
}

template <Words words>
void multiplyBlock(const LinearProblem& problem, std::int64_t top, int rows, std::int64_t column,
                   LinearWorkspace& work) {
    const DType type = words == Words::Float ? problem.type : DType::F32;
    const std::int64_t inputs = problem.inputs / inputsPerWord<words>;
    const Source x = Source{problem.x, type} + top * inputs;
    const bool quantized = problem.quantization != Quantization::None && inputs > 0;
    const bool grouped = problem.quantization == Quantization::Int4;
    constexpr int groupDepth = Int4Group::size / inputsPerWord<words>;
    const int width = static_cast<int>(std::min<std::int64_t>(panelWidth, problem.outputs - column));
    const std::int64_t passes = std::max<std::int64_t>(ceilDiv(inputs, mostDepth), 1);
    const std::int64_t step = roundUp(ceilDiv(inputs, passes), quantized ? groupDepth : lanes);

    for (std::int64_t pass = 0; pass < passes; ++pass) {
        const std::int64_t k = pass * step;
        const int depth = static_cast<int>(std::min(step, inputs - k));
        if (quantized)
            (grouped ? unpack<words, Int4Row> : unpack<words, Fp8Row>)(problem, column, width, k, depth, work);
        const Source weight =
            quantized ? Source{work.unpacked, DType::F32} : Source{problem.weight, type} + (column * inputs + k);
        const std::int64_t stride = quantized ? mostDepth : inputs;
        for (int c = 0; c < width; c += micropanelWidth) {
            packTransposed(weight + c * stride, stride, width - c, depth, work.panel + c * step);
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
            for (int c = 0; c < width; c += micropanelWidth) {
                product.micropanel = work.panel + c * step;
                product.sums = work.sums[row] + c;
                if (quantized) {
                    multiplyScaledTile<words>(product, live, grouped ? groupDepth : depth, work.scales[0] + c);
                } else {
                    multiplyTile<words>(product, live);
                }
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
