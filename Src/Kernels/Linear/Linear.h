#pragma once

#include <algorithm>
#include <cstdint>

#include "Compute/LayerOptions.h"
#include "Compute/QuantizedMatrix.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// y = activation(x * weight^T + bias) + residual, accumulated in fp32.
struct LinearProblem {
    DType type = DType::F32;        ///< Of x, the norm's parameters and a weight that is not quantized.
    DType outputType = DType::F32;  ///< Of y, bias and residual: `type` or F32.
    std::int64_t rows = 0;
    std::int64_t inputs = 0;
    std::int64_t outputs = 0;
    Activation activation = Activation::None;
    const void* x = nullptr;         ///< [rows, inputs]
    const void* weight = nullptr;    ///< [outputs, inputs]
    const void* bias = nullptr;      ///< [outputs], or null
    const void* residual = nullptr;  ///< [rows, outputs], or null
    void* y = nullptr;               ///< [rows, outputs]
    /// If it is quantized, the weight is a QuantizedMatrix aligned to 16 bytes, and `type` has 16 bits.
    Quantization quantization = Quantization::None;

    // The rest is only for CUDA.

    int architecture = 0;      ///< Of the plan's target, so that the path is the one that was planned.
    bool hasScaledFp8 = true;  ///< Whether cuBLASLt is new enough for LinearPath::ScaledFp8.
    int splits = 1;            ///< What planCudaLinear chose.
    void* scratch = nullptr;   ///< As much as it asked for.

    // These need a path that takesGate, or takesNorm.

    /// Weight and bias hold `outputs` gate rows and then as many more; the activated gate multiplies the second half.
    bool gated = false;
    bool hasNorm = false;  ///< Whether x is normalized first.
    const void* normGain = nullptr;
    const void* normBias = nullptr;
    NormKind normKind = NormKind::Rms;
    float normEpsilon = 0;
    float normGainOffset = 0;

    /// [rows, 2 * outputs], or null. On LinearPath::Gated it receives the gate's input, for a backward pass.
    void* sums = nullptr;

    // Only the CPU takes a part of a quantized matrix, such as one expert's: `outputs` rows, between these.

    std::int64_t rowsBefore = 0;
    std::int64_t rowsAfter = 0;

    KEEL_HOST_DEVICE QuantizedMatrix quantized() const { return {quantization, gated ? 2 * outputs : outputs, inputs}; }
    /// The layout of x in the scratch, where it is rounded to FP8.
    KEEL_HOST_DEVICE QuantizedMatrix roundedInput() const { return {Quantization::Fp8, rows, inputs}; }
};

enum class LinearPath : std::uint8_t {
    FewRows,    ///< Streams the weights past x held in shared memory, and fuses the norm and the gate.
    Swapped,    ///< Hopper's wgmma with the weights as its rows, dequantized on the way, and the gate fused in.
    Gated,      ///< Hopper's wgmma on large tiles, with the gate fused in.
    Dense,      ///< Hopper's wgmma, with the bias and the residual or the exact GELU fused in.
    Library,    ///< cuBLASLt.
    Tiled,      ///< Dequantizes weights straight into the tensor cores.
    ScaledFp8,  ///< Rounds x to FP8 in scratch, with a scale for each row, for cuBLASLt.
    Expanded,   ///< Dequantizes the weights into scratch, for cuBLASLt.
};

constexpr bool takesGate(LinearPath path) {
    return path == LinearPath::FewRows || path == LinearPath::Swapped || path == LinearPath::Gated;
}

constexpr bool takesNorm(LinearPath path) {
    return takesGate(path) || path == LinearPath::ScaledFp8;
}

inline constexpr std::int64_t fewRowLimit = 8;
/// The part of y that a block of the tiled kernel computes.
inline constexpr int tiledRows = 64;
inline constexpr int tiledOutputs = 128;
/// The rows of x in a tile of the gated kernel.
inline constexpr int gatedRows = 256;
/// The dense kernel takes outputs in whole groups of this many.
inline constexpr int denseGroup = 32;

/// Whether the dense kernel can take an unquantized product, and is then faster than cuBLASLt.
inline bool suitsDenseKernel(const LinearProblem& p) {
    if (p.architecture != 90 || p.type == DType::F32 || p.outputType != p.type) return false;
    if (p.inputs < 64 || p.inputs % 8 != 0 || p.outputs % denseGroup != 0) return false;
    // cuBLASLt lacks the exact GELU, and a second pass costs more than it could make up.
    if (p.activation != Activation::None) return p.activation == Activation::Gelu;
    // Otherwise the gain is at a product's start and end, which matter only while it is short.
    const std::int64_t mostWeights = (p.rows <= 256 ? 4 : 3) << 20;
    return p.inputs * p.outputs <= mostWeights;
}

/// The most bytes of x that the few-row kernel can hold beside its ring. A block has 163 KiB of shared memory or more
/// on the A100, H100 and B200, and 99 KiB on the others.
constexpr std::int64_t mostHeldBytes(int architecture) {
    return (architecture == 80 || architecture == 90 || architecture / 10 == 10 ? 64 : 40) << 10;
}

inline bool fitsFewRowKernel(const LinearProblem& p) {
    const auto elementBytes = static_cast<std::int64_t>(sizeOf(p.type));
    const std::int64_t forSmallGroups = p.quantization == Quantization::Int4Group32 ? 4 << 10 : 0;
    return p.rows <= fewRowLimit && p.inputs * elementBytes % 16 == 0 &&
           p.rows * roundUp(p.inputs, 256) * elementBytes + forSmallGroups <= mostHeldBytes(p.architecture);
}

/// It rounds weights that have groups to the type of x, which an fp32 result would show.
inline bool fitsSwappedKernel(const LinearProblem& p) {
    return p.architecture == 90 && p.type != DType::F32 && p.inputs >= 128 && p.inputs % 8 == 0 && p.outputs % 8 == 0 &&
           (p.outputType == p.type || p.quantization == Quantization::Fp8);
}

/// Whether x is rounded to FP8 for each row, so that the tensor cores work at twice the rate. That adds about 1% to a
/// small model's perplexity, and its products are too short to gain much by it. Logits are spared a second rounding.
inline bool roundsInputToFp8(const LinearProblem& p) {
    const bool isFp8 = p.quantization == Quantization::Fp8 || p.quantization == Quantization::Fp8Block;
    return isFp8 && p.rows > 64 && p.inputs >= 2048 && p.outputType == p.type && fitsSwappedKernel(p);
}

/// Whether the swapped kernel can take a product, and is then the fastest.
inline bool suitsSwappedKernel(const LinearProblem& p) {
    if (!fitsSwappedKernel(p)) return false;
    const std::int64_t weights = p.quantized().rows * p.inputs;
    // The few-row kernel spares the norm a kernel, but each of its blocks takes longer to start with each row.
    if (fitsFewRowKernel(p) && (p.rows <= 2 || p.inputs < 4096 || weights < 16 << 20)) return false;
    if (p.quantization == Quantization::None) {
        // At the most rows it leads cuBLASLt only by its gate, or by splitting the inputs of a narrow product.
        const std::int64_t mostRows = p.gated || p.outputs <= 4096 ? 256 : 192;
        return p.rows <= mostRows && weights > 4 << 20 && p.activation != Activation::Gelu;
    }
    // cuBLASLt's kernels for blocks' scales are slower.
    if (roundsInputToFp8(p)) return p.rows <= 256 || !p.hasScaledFp8 || p.quantized().hasGroups();
    // Many rows share the cost of expanding the weights, and a short tile is mostly its start and its end. An output
    // projection would be a great deal to expand.
    return p.rows <= std::max<std::int64_t>(256, p.inputs / 2) || p.outputType == DType::F32;
}

/// Whether the gated kernel can take a product, and has tiles enough for most multiprocessors.
inline bool suitsGatedKernel(const LinearProblem& p) {
    if (!p.gated || !fitsSwappedKernel(p) || p.outputType != p.type) return false;
    if (p.quantization != Quantization::None && (p.quantized().hasGroups() || !roundsInputToFp8(p))) return false;
    // A second tile that is half empty costs more than the fusion saves, unless the products are FP8's.
    if (p.quantization == Quantization::None && p.rows > gatedRows && p.rows <= gatedRows + gatedRows / 2) return false;
    const bool isUsual =
        p.activation == Activation::Silu || p.activation == Activation::GeluTanh || p.activation == Activation::Gelu;
    return isUsual && p.rows > 192 && ceilDiv(p.rows, gatedRows) * p.outputs >= 6144;
}

inline LinearPath cudaPathFor(const LinearProblem& p) {
    if (suitsGatedKernel(p)) return LinearPath::Gated;
    if (suitsSwappedKernel(p)) return LinearPath::Swapped;
    if (fitsFewRowKernel(p)) return LinearPath::FewRows;
    if (p.quantization == Quantization::None) return suitsDenseKernel(p) ? LinearPath::Dense : LinearPath::Library;
    if (roundsInputToFp8(p)) return LinearPath::ScaledFp8;
    return p.rows <= 256 || p.outputType == DType::F32 ? LinearPath::Tiled : LinearPath::Expanded;
}

struct CudaLinearPlan {
    std::int64_t scratchBytes = 0;
    int splits = 1;  ///< The tiled kernel's split-K factor, to have a block for every multiprocessor.
};

inline CudaLinearPlan planCudaLinear(const LinearProblem& p, int multiprocessors) {
    if (roundsInputToFp8(p)) return {p.roundedInput().bytes()};
    switch (cudaPathFor(p)) {
        case LinearPath::Swapped:
        case LinearPath::Gated: return {p.hasNorm ? p.rows * p.inputs * static_cast<std::int64_t>(sizeOf(p.type)) : 0};
        case LinearPath::Expanded: return {p.outputs * p.inputs * static_cast<std::int64_t>(sizeOf(p.type))};
        case LinearPath::Tiled: {
            const std::int64_t blocks =
                std::max<std::int64_t>(ceilDiv(p.rows, tiledRows) * ceilDiv(p.outputs, tiledOutputs), 1);
            const std::int64_t splits = std::min(multiprocessors / blocks, p.inputs / 512);
            if (splits <= 1) return {};
            return {splits * p.rows * p.outputs * static_cast<std::int64_t>(sizeof(float)), static_cast<int>(splits)};
        }
        default: return {};
    }
}

/// For LinearProblem::hasScaledFp8. It needs a build with CUDA, but no GPU.
bool libraryHasScaledFp8();

void launch(const CudaQueue& queue, const LinearProblem& problem);
void launch(ThreadPool& threads, const LinearProblem& problem);

}  // namespace keel::kernels
