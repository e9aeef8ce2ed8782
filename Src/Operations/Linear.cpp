module;

#include <algorithm>
#include <format>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Compute/Require.h"
#include "Kernels/Linear/Linear.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;

namespace keel {
namespace {

// Kernels count the bytes of a row, and the rows, in 32 bits.
constexpr std::int64_t largestSide = 1 << 28;

struct Layer {
    std::string name;
    std::vector<Projection> projections;
    LinearOptions options;
    bool gated = false;

    std::int64_t storedRows() const {
        std::int64_t rows = 0;
        for (const Projection& projection : projections) rows += projection.features;
        return rows;
    }

    WeightOptions stored(const std::string& suffix, WeightOptions weight = {}) const {
        for (const auto& [part, features] : projections) weight.parts.push_back({part + suffix, features});
        return weight;
    }

    /// All but the addresses.
    kernels::LinearProblem problemFor(const Value& x) const {
        return {.type = x.type(),
                .outputType = options.fp32Output ? DType::F32 : x.type(),
                .rows = x.shape().rows(),
                .inputs = x.shape().width(),
                .outputs = storedRows() / (gated ? 2 : 1),
                .activation = options.activation,
                .quantization = options.quantization,
                .architecture = x.graph().target().architecture,
                .gated = gated,
                .normKind = options.norm ? options.norm->kind : NormKind::Rms,
                .normEpsilon = options.norm ? options.norm->epsilon : 0,
                .normGainOffset = options.norm ? options.norm->gainOffset : 0};
    }
};

/// This comes first, because choosing a kernel multiplies them.
void checkSides(const Value& x, const Layer& layer) {
    const auto check = [&](std::int64_t side) {
        require(side <= largestSide, "node '{}': the weight has a side past 2^28", layer.name);
    };
    require(!layer.projections.empty(), "node '{}': expected one projection or more", layer.name);
    for (const auto& [name, features] : layer.projections) {
        require(features > 0, "node '{}': expected one feature or more, found {}", name, features);
        check(features);
    }
    check(layer.storedRows());
    check(x.shape().width());
}

Value addProduct(const Value& x, const Layer& layer) {
    return addNode(x, layer.name, [&](NodeSetup& node) -> Launch {
        const LinearOptions& options = layer.options;
        kernels::LinearProblem sizes = layer.problemFor(x);
        requireRows(node, "the input", x);
        const TensorShape shape = x.shape().withWidth(sizes.outputs);
        if (options.residual) node.require("the residual", *options.residual, sizes.outputType, shape);
        if (options.quantization != Quantization::None && x.type() == DType::F32) {
            node.fail("quantized weights need an input of bf16 or fp16, found fp32");
        }

        const auto plan = targetsCuda(node) ? kernels::planCudaLinear(sizes, node.target().multiprocessors)
                                            : kernels::CudaLinearPlan{};
        const Slot scratch = plan.scratchBytes > 0 ? node.scratch(DType::U8, {plan.scratchBytes}) : Slot{};
        sizes.splits = plan.splits;
        Graph graph = x.graph();
        const NormSlots norm = options.norm ? readNorm(node, x, sizes.inputs, *options.norm) : NormSlots{};
        const Slot weight = node.read(graph.weight(
            layer.name + ".weight", x.type(), {layer.storedRows(), sizes.inputs},
            layer.stored(".weight", {.transposed = options.transposed, .quantization = options.quantization})));
        const Slot bias = options.bias ? node.read(graph.weight(layer.name + ".bias", sizes.outputType,
                                                                {layer.storedRows()}, layer.stored(".bias")))
                                       : Slot{};
        return [=, in = node.read(x), residual = node.read(options.residual),
                y = node.output(sizes.outputType, shape)](const LaunchContext& at) {
            kernels::LinearProblem problem = sizes;
            problem.x = at[in];
            problem.weight = at[weight];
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

/// One node where CUDA's few-row kernel takes the whole layer. Elsewhere the norm and the gate are nodes of their own.
Value addLayer(Value x, Layer layer) {
    checkSides(x, layer);
    const detail::GraphRollback rollback{x.graph()};
    if (x.graph().target().type == DeviceType::Cuda &&
        kernels::cudaPathFor(layer.problemFor(x)) == kernels::LinearPath::FewRows) {
        return addProduct(x, layer);
    }
    if (const auto norm = std::exchange(layer.options.norm, std::nullopt)) x = normalize(x, *norm);
    if (!std::exchange(layer.gated, false)) return addProduct(x, layer);

    const std::string name = layer.name + ".gated";
    const Activation activation = std::exchange(layer.options.activation, Activation::None);
    const std::optional<Value> residual = std::exchange(layer.options.residual, std::nullopt);
    const Value y = gate(addProduct(x, layer), activation, name);
    return residual ? add(y, *residual, name + ".sum") : y;
}

}  // namespace

Value linear(const Value& x, std::string_view name, const LinearOptions& options) {
    return joinedLinear(x, name, {{std::string{name}, options.features}}, options);
}

Value joinedLinear(const Value& x, std::string_view name, const std::vector<Projection>& projections,
                   const LinearOptions& options) {
    return addLayer(x, {std::string{name}, projections, options});
}

Value gatedLinear(const Value& x, std::string_view gateName, std::string_view upName, const LinearOptions& options) {
    return addLayer(
        x, {.name = std::string{gateName},
            .projections = {{std::string{gateName}, options.features}, {std::string{upName}, options.features}},
            .options = options,
            .gated = true});
}

}  // namespace keel
