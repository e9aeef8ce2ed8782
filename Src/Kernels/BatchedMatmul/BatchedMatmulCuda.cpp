#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "Common/Format.h"
#include "Devices/Cuda/CublasLt.h"
#include "Devices/Cuda/LibraryError.h"
#include "Kernels/BatchedMatmul/BatchedMatmul.h"

namespace keel::kernels {

void launch(const CudaQueue& queue, const BatchedMatmulProblem& p) {
    constexpr std::int64_t mostBatches = 1
                                         << 15;  // Many of the library's kernels count them along a grid's short axis.
    for (std::int64_t first = 0; first < p.batches; first += mostBatches) {
        const auto startOf = [&](const BatchedMatmulProblem::Operand& operand) {
            return static_cast<const std::byte*>(operand.data) + first * operand.stride * sizeOf(p.type);
        };
        const std::size_t skipped = first * p.rows * p.pitchOfY() * sizeOf(p.outputType);
        const Matmul product{
            .type = p.type,
            .outputType = p.outputType,
            .rows = p.rows,
            .inputs = p.depth,
            .outputs = p.columns,
            .x = startOf(p.a),
            .weight = startOf(p.b),
            .addend = p.addend != nullptr ? static_cast<const std::byte*>(p.addend) + skipped : nullptr,
            .y = static_cast<std::byte*>(p.y) + skipped,
            .batches = std::min(mostBatches, p.batches - first),
            .xStride = p.a.stride,
            .weightStride = p.b.stride,
            .isXTransposed = p.a.isTransposed,
            .isWeightTransposed = !p.b.isTransposed,
            .xPitch = p.a.pitch,
            .weightPitch = p.b.pitch,
            .yPitch = p.yPitch,
            .scale = p.scale};
        if (queue.cublasLt->tryEnqueue(queue.stream, product)) continue;
        throwLibraryError("cuBLASLt", "choosing a kernel",
                          formatted("it has none for {} {} products of [{}, {}] and [{}, {}]", product.batches,
                                    toString(p.type), p.rows, p.depth, p.depth, p.columns));
    }
}

}  // namespace keel::kernels
