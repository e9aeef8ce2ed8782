module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"

module Keel.Operations;

import :Products;
import :Support;

namespace keel {
namespace {

/// Declares a layer's parameters, and hands them to matmul.
struct Layer {
    Value addTo(const Value& x) const {
        const Graph graph = x.graph();
        const detail::GraphRollback rollback{graph};
        const LayerWeights weights = declare(x);
        const bool mayDrop = options.residual && graph.purpose() == Purpose::Training;
        const float rate = mayDrop ? jointChoice(graph, &ParameterPolicy::dropout) : 0;
        if (rate == 0) return apply(x, weights, options.residual);
        const std::string dropped = name + ".dropout";
        return addResidual(dropout(apply(x, weights, std::nullopt), rate, dropped), options.residual, dropped);
    }

    LayerWeights declare(const Value& x) const {
        const std::int64_t rows = checkedRows();
        const std::int64_t inputs = x.shape().width();
        requireRows(name, "the input", x);
        requireMatrixSide(name, inputs);

        Graph graph = x.graph();
        if (options.norm) declareNorm(x, inputs, *options.norm);  // So that weights lie in the order of their use.
        LayerWeights weights{graph.weight(name + ".weight", x.type(), {rows, inputs}, storedWeight(graph, inputs))};
        if (options.bias) weights.bias = graph.weight(name + ".bias", outputType(x), {rows}, storedBias());
        return weights;
    }

    Value apply(const Value& x, const LayerWeights& weights, const std::optional<Value>& residual) const {
        const MatmulOptions whole{weights.bias, options.activation, gated, options.norm, residual, options.fp32Output};
        const auto isAdapted = [&](const Projection& projection) { return hasAdapter(x.graph(), projection); };
        if (std::ranges::none_of(projections, isAdapted)) return matmul(x, weights.weight, whole, name);

        // The adapters come after the norm, and ahead of the activation.
        const Value input = options.norm ? normalize(x, *options.norm) : x;
        const bool activates = gated || options.activation != Activation::None;
        const std::optional<Value> addend =
            addAdapters(input, name, projections, outputType(x), activates ? std::nullopt : residual);
        const Value sums = matmul(input, weights.weight,
                                  {.bias = weights.bias, .residual = addend, .fp32Output = options.fp32Output}, name);
        return activates ? finishProduct(sums, whole, name) : sums;
    }

    DType outputType(const Value& x) const { return options.fp32Output ? DType::F32 : x.type(); }

    std::int64_t checkedRows() const {
        require(!projections.empty(), "node '{}': expected one projection or more", name);
        std::int64_t rows = 0;
        for (const Projection& projection : projections) {
            require(projection.features > 0, "node '{}': expected one feature or more, found {}", projection.name,
                    projection.features);
            requireMatrixSide(name, projection.features);
            rows += projection.features;
        }
        requireMatrixSide(name, rows);
        return rows;
    }

    WeightOptions storedWeight(const Graph& graph, std::int64_t inputs) const {
        WeightOptions weight{.transposed = options.transposed};
        for (const auto& [layer, features, slice] : projections) {
            weight.parts.push_back(
                {layer + ".weight", features, slice ? sliceOfMatrix(name, *slice, inputs, options.transposed) : slice});
        }
        weight.quantization =
            options.quantization ? *options.quantization : jointChoice(graph, &ParameterPolicy::quantization);
        return weight;
    }

    WeightOptions storedBias() const {
        WeightOptions bias;
        for (const auto& [layer, features, slice] : projections)
            bias.parts.push_back({layer + ".bias", features, slice});
        return bias;
    }

    /// A choice of the policy's that all the projections must share.
    template <class Choice>
    Choice jointChoice(const Graph& graph, Choice ParameterPolicy::* field) const {
        const std::string first = projections.front().name + ".weight";
        const Choice choice = graph.policyFor(first).*field;
        for (const Projection& projection : projections | std::views::drop(1)) {
            const std::string other = projection.name + ".weight";
            require(graph.policyFor(other).*field == choice,
                    "node '{}': '{}' and '{}' are joined, so they need one policy", name, first, other);
        }
        return choice;
    }

    std::string name;
    const std::vector<Projection>& projections;
    const LinearOptions& options;
    bool gated = false;
};

}  // namespace

Slice sliceOfMatrix(std::string_view node, const Slice& outputs, std::int64_t length, bool isTransposed) {
    require(outputs.axis >= 0 && outputs.axis < outputs.shape.rank(), "node '{}': {} has no axis {} to slice", node,
            toString(outputs.shape), outputs.axis);
    std::vector extents(outputs.shape.extents().begin(), outputs.shape.extents().end());
    extents.insert(isTransposed ? extents.begin() : extents.end(), length);
    return {TensorShape{extents}, outputs.axis + (isTransposed ? 1 : 0), outputs.first};
}

LayerWeights declareLayer(const Value& x, std::string_view name, const LinearOptions& options) {
    const std::vector<Projection> only{{std::string{name}, options.features}};
    return Layer{std::string{name}, only, options}.declare(x);
}

Value linear(const Value& x, std::string_view name, const LinearOptions& options) {
    return joinedLinear(x, name, {{std::string{name}, options.features}}, options);
}

Value joinedLinear(const Value& x, std::string_view name, const std::vector<Projection>& projections,
                   const LinearOptions& options) {
    return Layer{std::string{name}, projections, options}.addTo(x);
}

Value gatedLinear(const Value& x, std::string_view gateName, std::string_view upName, const LinearOptions& options) {
    const std::vector<Projection> both{{std::string{gateName}, options.features},
                                       {std::string{upName}, options.features}};
    return Layer{std::string{gateName}, both, options, true}.addTo(x);
}

Value gatedLinear(const Value& x, std::string_view name, const LinearOptions& options) {
    requireMatrixSide(name, options.features);
    const std::vector<Projection> whole{{std::string{name}, 2 * options.features}};
    return Layer{std::string{name}, whole, options, true}.addTo(x);
}

}  // namespace keel
