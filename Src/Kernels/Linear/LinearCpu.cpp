#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "Compute/ThreadPool.h"
#include "Kernels/Linear/LinearCpu.h"

#define KEEL_WANTS_BF16_TARGETS
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Linear/LinearCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"
#include "Kernels/Cpu/PackedGemm-inl.h"
#include "Kernels/Linear/Fp4Block-inl.h"
#include "Kernels/Linear/WeightBlocks-inl.h"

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

// Streaming (GEMV): the weights pass x just as they lie, and each block is decoded once for a few rows. An output's sum
// has the same terms in the same order whatever is computed beside it, so a row's bits do not depend on its batch.

constexpr int rowsPerPass = 4;
constexpr int mostBandWidth = 512;
constexpr int prefetchBytes = 4096;
constexpr int cacheLineBytes = 64;

/// Where the rows of the weight and of the staged x lie.
struct Operands {
    explicit Operands(const LinearProblem& problem)
        : codes(static_cast<const std::uint8_t*>(problem.weight)),
          staged(static_cast<std::byte*>(problem.scratch)),
          rowBytes(problem.inputs * static_cast<std::int64_t>(sizeOf(problem.type))),
          stagedBytes(stagedRowBytes(problem)) {
        if (problem.quantization == Quantization::None) return;
        QuantizedMatrix layout = problem.quantized();
        layout.rows += problem.rowsBefore + problem.rowsAfter;
        rowBytes = layout.rowBytes();
        scalesPerRow = layout.scalesPerRow();
        scales = layout.scales<float>(codes) + problem.rowsBefore * scalesPerRow;
        if (layout.format == Quantization::Nvfp4) rowFactors = layout.rowFactors(codes) + problem.rowsBefore;
        codes += problem.rowsBefore * rowBytes;
    }

    float factorOf(std::int64_t output) const { return rowFactors != nullptr ? rowFactors[output] : 1; }
    float& scaleOfX(std::int64_t row) const { return *reinterpret_cast<float*>(staged + row * stagedBytes); }
    template <class Block>
    auto* x(std::int64_t row) const {
        return reinterpret_cast<typename Block::Input*>(staged + row * stagedBytes + stagedHeaderBytes);
    }

    const std::uint8_t* codes;
    const float* scales = nullptr;  ///< Or words of any other scales.
    const float* rowFactors = nullptr;
    std::byte* staged;
    std::int64_t rowBytes;
    std::int64_t stagedBytes;
    std::int64_t scalesPerRow = 0;
};

/// The dot products of some rows of x with some rows of the weight, in registers.
template <class Block, int rows>
struct DotTile {
    /// Weight rows read at once: enough sums to hide an addition's latency.
    static constexpr int streams = rows == 1 ? 4 : 2;

    /// Calls body(row, stream) for each sum.
    template <class Body>
    HWY_INLINE static void forSums(const Body& body) {
        HWY_UNROLL(8)
        for (int n = 0; n < rows * streams; ++n) body(n / streams, n % streams);
    }

    HWY_INLINE void multiply(std::int64_t rowBytes) {
        const std::int64_t blocks = rowBytes / Block::bytes;
        forSums([&](int row, int s) { sums[row][s] = splat(0); });
        for (std::int64_t block = 0; block < blocks; ++block) {
            HWY_UNROLL(4)
            for (const std::uint8_t* stream : codes) {
                for (int i = 0; i < Block::bytes; i += cacheLineBytes)
                    hwy::Prefetch(stream + block * Block::bytes + prefetchBytes + i);
            }
            addBlock(block, [&](int s) { return codes[s] + block * Block::bytes; });
        }
        if constexpr (requires { Block::groupsPerBlock; }) {
            subtractZeroPoints(blocks);
        } else if (rowBytes % Block::bytes > 0) {
            addPartOfBlock(blocks, rowBytes % Block::bytes);
        }
    }

    /// Two streams at a time, since more decoded blocks would not fit the registers.
    template <class CodesOf>
    HWY_INLINE void addBlock(std::int64_t block, const CodesOf& codesOf) {
        HWY_UNROLL(2)
        for (int first = 0; first < streams; first += 2) {
            Block pair[2];
            pair[0].decode(codesOf(first), scales[first], block);
            pair[1].decode(codesOf(first + 1), scales[first + 1], block);
            HWY_UNROLL(8)
            for (int n = 0; n < 2 * rows; ++n) {
                Vector& sum = sums[n / 2][first + n % 2];
                sum = pair[n % 2].addProduct(x[n / 2][block], sum);
            }
        }
    }

    HWY_INLINE void addPartOfBlock(std::int64_t block, std::size_t bytes) {
        HWY_ALIGN std::uint8_t padded[streams][Block::bytes] = {};
        for (int s = 0; s < streams; ++s) std::memcpy(padded[s], codes[s] + block * Block::bytes, bytes);
        addBlock(block, [&](int s) { return padded[s]; });
    }

    HWY_INLINE void subtractZeroPoints(std::int64_t blocks) {
        forVectors(blocks * Block::groupsPerBlock, [&](std::int64_t first, int count) {
            Vector offsets[streams];
            for (int s = 0; s < streams; ++s) offsets[s] = Block::offsetsOf(scales[s], first, count);
            forSums([&](int row, int s) {
                const auto* const totals = reinterpret_cast<const float*>(x[row] + blocks);
                sums[row][s] = hn::NegMulAdd(offsets[s], loadVector(totals + first), sums[row][s]);
            });
        });
    }

    const typename Block::Input* x[rows];
    const std::uint8_t* codes[streams];
    const float* scales[streams];
    Vector sums[rows][streams];
};

/// Computes `width` outputs from `column` on, for up to rowsPerPass rows from `top` on.
template <class Block, int rows = rowsPerPass>
HWY_NOINLINE HWY_FLATTEN void streamBand(const LinearProblem& problem, std::int64_t top, std::int64_t column,
                                         int width) {
    if constexpr (rows > 1) {
        if (problem.rows - top < rows) return streamBand<Block, rows - 1>(problem, top, column, width);
    }
    const Operands operands{problem};
    DotTile<Block, rows> tile;
    HWY_ALIGN float dots[rows][mostBandWidth];
    for (int row = 0; row < rows; ++row) {
        tile.x[row] = operands.x<Block>(top + row);
        storeVector(splat(0), dots[row] + roundUp(width, lanes) - lanes);
    }
    // Each stream has its own part of the band, since long, separate streams arrive fastest. One that would pass the
    // end repeats the last output.
    const int spacing = ceilDiv(width, tile.streams);
    for (int i = 0; i < spacing; ++i) {
        const auto outputOf = [&](int stream) { return std::min(i + stream * spacing, width - 1); };
        for (int s = 0; s < tile.streams; ++s) {
            tile.codes[s] = operands.codes + (column + outputOf(s)) * operands.rowBytes;
            tile.scales[s] = operands.scales + (column + outputOf(s)) * operands.scalesPerRow;
        }
        tile.multiply(operands.rowBytes);
        tile.forSums([&](int row, int s) {
            dots[row][outputOf(s)] = hn::ReduceSum(floats, tile.sums[row][s]) * Block::rowScale(tile.scales[s]) *
                                     operands.factorOf(column + outputOf(s)) * operands.scaleOfX(top + row);
        });
    }
    for (int row = 0; row < rows; ++row) finish(problem, top + row, column, width, dots[row]);
}

template <class Block>
void streamWeights(ThreadPool& threads, const LinearProblem& problem) {
    const Operands operands{problem};
    threads.forRows(problem.rows, problem.inputs, [&](std::int64_t row) {
        const PaddedRow x{Source{problem.x, problem.type} + row * problem.inputs, problem.inputs};
        operands.scaleOfX(row) = Block::stage(x, operands.x<Block>(row));
    });

    // A band that several passes read must stay in the second-level cache.
    constexpr std::int64_t cachedBytes = 128 << 10;
    constexpr std::int64_t grain = 16;
    const std::int64_t cachedWidth = roundUp(ceilDiv(cachedBytes, operands.rowBytes), grain);
    const std::int64_t bandWidth =
        problem.rows > rowsPerPass ? std::min<std::int64_t>(cachedWidth, mostBandWidth) : mostBandWidth;
    threads.forRanges(problem.outputs, grain, [&](std::int64_t begin, std::int64_t end) {
        for (std::int64_t column = begin; column < end; column += bandWidth) {
            const int width = static_cast<int>(std::min(bandWidth, end - column));
            for (std::int64_t top = 0; top < problem.rows; top += rowsPerPass)
                streamBand<Block>(problem, top, column, width);
        }
    });
}

void streamAnyFormat(ThreadPool& threads, const LinearProblem& problem) {
    switch (problem.quantization) {
        case Quantization::Fp8: return streamWeights<Fp8RowBlock>(threads, problem);
        case Quantization::Fp8Block: return streamWeights<Fp8GroupBlock>(threads, problem);
        case Quantization::Int8: return streamWeights<Int8Block>(threads, problem);
        case Quantization::Int4: return streamWeights<Int4Block<1>>(threads, problem);
        case Quantization::Int4Group64: return streamWeights<Int4Block<2>>(threads, problem);
        case Quantization::Int4Group32: return streamWeights<Int4Block<4>>(threads, problem);
        case Quantization::Mxfp4: return streamWeights<Fp4Block<Quantization::Mxfp4>>(threads, problem);
        case Quantization::Nvfp4: return streamWeights<Fp4Block<Quantization::Nvfp4>>(threads, problem);
        default:
            Source{problem.x, problem.type}.visit(
                [&]<class T>(const T*) { streamWeights<PlainBlock<T>>(threads, problem); });
    }
}

// Many rows in floating point (packed GEMM): compute is the limit, so a cache-sized panel of weights is packed for a
// block of rows.

constexpr int panelWidth = 64;
constexpr int mostBlockRows = 86 * tileRows;
constexpr int mostDepth = 768;

struct LinearWorkspace {
    float panel[panelWidth * mostDepth];
    float sums[mostBlockRows][panelWidth];
    float widened[tileRows][mostDepth];
    float unpacked[panelWidth][mostDepth];
    float scales[panelWidth];
};

template <Words words>
constexpr int inputsPerWord = words == Words::Float ? 1 : 2;

/// Unpacks `depth` words from word k of a panel's FP8 rows. A row's scale stays apart, so that bf16 holds the rest
/// exactly. A block's cannot, and so needs fp32.
template <Words words>
HWY_NOINLINE void unpack(const LinearProblem& problem, std::int64_t column, int width, std::int64_t k, int depth,
                         LinearWorkspace& work) {
    using Element = std::conditional_t<words == Words::Float, float, hwy::bfloat16_t>;
    const Operands operands{problem};
    const bool hasBlocks = problem.quantization == Quantization::Fp8Block;
    std::fill(work.scales + width, work.scales + panelWidth, 0.0F);
    for (int c = 0; c < width; ++c) {
        const float* const scales = operands.scales + (column + c) * operands.scalesPerRow;
        work.scales[c] = hasBlocks ? Fp8GroupBlock::rowScale(scales) : Fp8RowBlock::rowScale(scales);
        const std::uint8_t* const codes = operands.codes + (column + c) * operands.rowBytes + k * inputsPerWord<words>;
        auto* const to = reinterpret_cast<Element*>(work.unpacked[c]);
        for (int i = 0; i < depth * inputsPerWord<words>; i += lanes) {
            const Vector values = Fp8RowBlock::inOrder(codes + i);
            storeVector(hasBlocks ? values * splat(scales[(k + i) / Int4Group::size]) : values, to + i);
        }
    }
}

void scaleSums(float* sums, const float* scales, int width) {
    for (int c = 0; c < width; c += lanes) storeVector(loadVector(sums + c) * loadVector(scales + c), sums + c);
}

template <Words words>
void multiplyBlock(const LinearProblem& problem, std::int64_t top, int rows, std::int64_t column,
                   LinearWorkspace& work) {
    const DType type = words == Words::Float ? problem.type : DType::F32;
    const std::int64_t inputs = problem.inputs / inputsPerWord<words>;
    const Source x = Source{problem.x, type} + top * inputs;
    const bool quantized = problem.quantization != Quantization::None;
    const int width = static_cast<int>(std::min<std::int64_t>(panelWidth, problem.outputs - column));
    const std::int64_t passes = std::max<std::int64_t>(ceilDiv(inputs, mostDepth), 1);
    const std::int64_t step = roundUp(ceilDiv(inputs, passes), lanes);

    for (std::int64_t pass = 0; pass < passes; ++pass) {
        const std::int64_t k = pass * step;
        const int depth = static_cast<int>(std::min(step, inputs - k));
        if (quantized) unpack<words>(problem, column, width, k, depth, work);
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
                multiplyTile<words>(product, live);
            }
            if (k + depth < inputs) continue;
            for (int i = row; i < row + live; ++i) {
                if (quantized) scaleSums(work.sums[i], work.scales, width);
                finish(problem, top + i, column, width, work.sums[i]);
            }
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
    if (streamsWeights(problem)) return streamAnyFormat(threads, problem);
#if HWY_NATIVE_DOT_BF16
    if (problem.type == DType::BF16 && problem.inputs % 2 == 0 && problem.quantization != Quantization::Fp8Block)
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
