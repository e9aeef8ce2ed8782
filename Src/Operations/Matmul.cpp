module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Require.h"
#include "Kernels/Linear/Linear.h"
#include "Kernels/Linear/LinearCpu.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;

namespace keel {
namespace {

/// Kernels fetch the matrix and the bias while the node before them still runs, so no node may have written those.
WeightLayout checkedLayout(std::string_view name, std::string_view role, const Value& value, DType type) {
    const std::optional<WeightLayout> layout = value.weightLayout();
    require(layout.has_value(), "node '{}': expected {} to be a weight or a constant", name, role);
    require(layout->type == type, "node '{}': expected {} to be {}, found {}", name, role, toString(type),
            toString(layout->type));
    return *layout;
}

/// All but the addresses.
kernels::LinearProblem checkedProblem(const Value& x, const Value& weight, const MatmulOptions& options,
                                      std::string_view name) {
    requireRows(name, "the input", x);
    const auto [type, shape, quantization] = checkedLayout(name, "the matrix", weight, x.type());
    const int halves = options.gated ? 2 : 1;
    if (shape.rank() != 2 || shape[0] <= 0 || shape[0] % halves != 0 || shape[1] != x.shape().width()) {
        refuse("node '{}': expected a matrix of [{}outputs, {}], found {}", name, options.gated ? "2 * " : "",
               x.shape().width(), toString(shape));
    }
    for (const std::int64_t side : shape.extents()) requireMatrixSide(name, side);
    require(quantization == Quantization::None || type != DType::F32,
            "node '{}': quantized weights need an input of bf16 or fp16, found fp32", name);

    const DType outputType = options.fp32Output ? DType::F32 : type;
    if (options.bias) {
        const TensorShape found = checkedLayout(name, "the bias", *options.bias, outputType).shape;
        if (found != TensorShape{shape[0]}) {
            refuse("node '{}': expected a bias of [{}], found {}", name, shape[0], toString(found));
        }
    }
    return {.type = type,
            .outputType = outputType,
            .rows = x.shape().rows(),
            .inputs = shape[1],
            .outputs = shape[0] / halves,
            .activation = options.activation,
            .quantization = quantization,
            .architecture = x.graph().target().architecture,
#if KEEL_HAS_CUDA
            // Asking loads the library.
            .hasScaledFp8 = quantization == Quantization::Fp8 && x.graph().target().type == DeviceType::Cuda &&
                            kernels::libraryHasScaledFp8(),
#endif
            .gated = options.gated,
            .hasNorm = options.norm.has_value(),
            .normKind = options.norm ? options.norm->kind : NormKind::Rms,
            .normEpsilon = options.norm ? options.norm->epsilon : 0,
            .normGainOffset = options.norm ? options.norm->gainOffset : 0};
}

Value addProduct(const Value& x, const Value& weight, const MatmulOptions& options, std::string_view name) {
    return addNode(x, name, [&](NodeSetup& node) -> Launch {
        kernels::LinearProblem sizes = checkedProblem(x, weight, options, name);
        const TensorShape shape = x.shape().withWidth(sizes.outputs);
        if (options.residual) node.require("the residual", *options.residual, sizes.outputType, shape);

        const auto plan = targetsCuda(node) ? kernels::planCudaLinear(sizes, node.target().multiprocessors)
                                            : kernels::CudaLinearPlan{kernels::cpuScratchBytes(sizes)};
        const Slot scratch = plan.scratchBytes > 0 ? node.scratch(DType::U8, {plan.scratchBytes}) : Slot{};
        sizes.splits = plan.splits;
        const NormSlots norm = options.norm ? readNorm(node, x, sizes.inputs, *options.norm) : NormSlots{};
        return [=, matrix = node.read(weight), bias = node.read(options.bias), in = node.read(x),
                residual = node.read(options.residual),
                y = node.output(sizes.outputType, shape)](const LaunchContext& at) {
            kernels::LinearProblem problem = sizes;
            problem.x = at[in];
            problem.weight = at[matrix];
            problem.bias = at[bias];
            problem.residual = at[residual];
            problem.y = at[y];
            problem.scratch = at[scratch];
            problem.normGain = at[norm.gain];
            problem.normBias = at[norm.bias];
            kernels::run(at.context(), problem);
        };
    });
}

}  // namespace

// One node where a CUDA kernel takes all of it. Elsewhere the gate, and the norm, are nodes of their own.
Value matmul(const Value& x, const Value& weight, const MatmulOptions& options, std::string_view name) {
    const kernels::LinearPath path = kernels::cudaPathFor(checkedProblem(x, weight, options, name));
    const bool onCuda = x.graph().target().type == DeviceType::Cuda;
    const detail::GraphRollback rollback{x.graph()};
    if (options.gated && !(onCuda && kernels::takesGate(path))) {
        const std::string gateName = std::string{name} + ".gated";
        const MatmulOptions bare{.bias = options.bias, .norm = options.norm, .fp32Output = options.fp32Output};
        const Value y = gate(matmul(x, weight, bare, name), options.activation, gateName);
        return options.residual ? add(y, *options.residual, gateName + ".sum") : y;
    }
    if (options.norm && !(onCuda && kernels::takesNorm(path))) {
        MatmulOptions rest = options;
        rest.norm.reset();
        return addProduct(normalize(x, *options.norm), weight, rest, name);
    }
    return addProduct(x, weight, options, name);
}

}  // namespace keel
