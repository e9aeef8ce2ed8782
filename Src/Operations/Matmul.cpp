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
import :PointwiseRules;
import :Products;
import :Rules;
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
    requireQuantizedInput(name, x, weight);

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
    const bool keepsSums = options.gated && learnsThrough(x, weight, options);
    const std::vector<Value> outputs = x.graph().add(name, [&](NodeSetup& node) -> Launch {
        kernels::LinearProblem sizes = checkedProblem(x, weight, options, name);
        const TensorShape shape = x.shape().withWidth(sizes.outputs);
        if (options.residual) node.require("the residual", *options.residual, sizes.outputType, shape);

        const auto plan = targetsCuda(node) ? kernels::planCudaLinear(sizes, node.target().multiprocessors)
                                            : kernels::CudaLinearPlan{kernels::cpuScratchBytes(sizes)};
        const Slot scratch = plan.scratchBytes > 0 ? node.scratch(DType::U8, {plan.scratchBytes}) : Slot{};
        sizes.splits = plan.splits;
        const NormSlots norm = options.norm ? readNorm(node, x, sizes.inputs, *options.norm) : NormSlots{};
        const Slot y = node.output(sizes.outputType, shape);
        const Slot sums = keepsSums ? node.output(sizes.type, shape.withWidth(2 * sizes.outputs)) : Slot{};
        return [=, matrix = node.read(weight), bias = node.read(options.bias), in = node.read(x),
                residual = node.read(options.residual)](const LaunchContext& at) {
            kernels::LinearProblem problem = sizes;
            problem.x = at[in];
            problem.weight = at[matrix];
            problem.bias = at[bias];
            problem.residual = at[residual];
            problem.y = at[y];
            problem.sums = at[sums];
            problem.scratch = at[scratch];
            problem.normGain = at[norm.gain];
            problem.normBias = at[norm.bias];
            kernels::run(at.context(), problem);
        };
    });
    return withGradient(outputs.front(), [=](Backward& pass, const Value& dy) {
        if (options.residual) pass.add(*options.residual, dy);
        const Value ofSums = keepsSums ? activationGradient(outputs.back(), dy, options.activation, true) : dy;
        addProductGradients(pass, ofSums, x, weight, options.bias);
    });
}

}  // namespace

void requireQuantizedInput(std::string_view node, const Value& x, const Value& weight) {
    require(weight.weightLayout().value_or(WeightLayout{}).quantization == Quantization::None || x.type() != DType::F32,
            "node '{}': quantized weights need an input of bf16 or fp16, found fp32", node);
}

Value finishProduct(const Value& sums, const MatmulOptions& options, std::string_view name) {
    const std::string own = std::string{name} + (options.gated ? ".gated" : ".activated");
    const Value y = options.gated ? gate(sums, options.activation, own) : activate(sums, options.activation, own);
    return addResidual(y, options.residual, own);
}

Value addResidual(const Value& y, const std::optional<Value>& residual, const std::string& name) {
    if (!residual) return y;
    if (residual->type() != y.type() || residual->shape() != y.shape()) {
        refuse("node '{}': expected the residual to be {} {}, found {} {}", name, toString(y.type()),
               toString(y.shape()), toString(residual->type()), toString(residual->shape()));
    }
    return add(y, *residual, name + ".sum");
}

// One node where a CUDA kernel takes all of it. Elsewhere the gate, and the norm, are nodes of their own. A backward
// pass needs the inputs of the norm, the activation and the gate, of which only one kernel can keep the last.
Value matmul(const Value& x, const Value& weight, const MatmulOptions& options, std::string_view name) {
    const kernels::LinearPath path = kernels::cudaPathFor(checkedProblem(x, weight, options, name));
    const detail::GraphRollback rollback{x.graph()};
    const bool learns = learnsThrough(x, weight, options);
    const bool onCuda = x.graph().target().type == DeviceType::Cuda;
    const bool fusesGate = onCuda && (learns ? path == kernels::LinearPath::Gated : kernels::takesGate(path));
    if (options.gated ? !fusesGate : learns && options.activation != Activation::None) {
        const MatmulOptions bare{.bias = options.bias, .norm = options.norm, .fp32Output = options.fp32Output};
        return finishProduct(matmul(x, weight, bare, name), options, name);
    }
    if (options.norm && (learns || !onCuda || !kernels::takesNorm(path))) {
        MatmulOptions rest = options;
        rest.norm.reset();
        return addProduct(normalize(x, *options.norm), weight, rest, name);
    }
    return addProduct(x, weight, options, name);
}

}  // namespace keel
