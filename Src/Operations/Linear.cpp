module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"

module Keel.Operations;

import :Support;

namespace keel {
namespace {

/// Declares a layer's parameters, and hands them to matmul.
struct Layer {
    Value addTo(const Value& x) const {
        const std::int64_t rows = checkedRows();
        const std::int64_t inputs = x.shape().width();
        requireRows(name, "the input", x);
        requireMatrixSide(name, inputs);

        Graph graph = x.graph();
        const detail::GraphRollback rollback{graph};
        if (options.norm) declareNorm(x, inputs, *options.norm);  // So that weights lie in the order of their use.
        const Value weight = graph.weight(name + ".weight", x.type(), {rows, inputs}, storedWeight(graph, inputs));
        std::optional<Value> bias;
        if (options.bias) {
            bias = graph.weight(name + ".bias", options.fp32Output ? DType::F32 : x.type(), {rows}, storedBias());
        }
        return matmul(x, weight, {bias, options.activation, gated, options.norm, options.residual, options.fp32Output},
                      name);
    }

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
            weight.parts.push_back({layer + ".weight", features, slice ? withInputs(*slice, inputs) : slice});
        }
        weight.quantization = options.quantization ? *options.quantization : policyFor(graph, weight).quantization;
        return weight;
    }

    WeightOptions storedBias() const {
        WeightOptions bias;
        for (const auto& [layer, features, slice] : projections)
            bias.parts.push_back({layer + ".bias", features, slice});
        return bias;
    }

    /// From a slice of the stored layer's outputs, that of its weight.
    Slice withInputs(const Slice& outputs, std::int64_t inputs) const {
        require(outputs.axis >= 0 && outputs.axis < outputs.shape.rank(), "node '{}': {} has no axis {} to slice", name,
                toString(outputs.shape), outputs.axis);
        std::vector extents(outputs.shape.extents().begin(), outputs.shape.extents().end());
        extents.insert(options.transposed ? extents.begin() : extents.end(), inputs);
        return {TensorShape{extents}, outputs.axis + (options.transposed ? 1 : 0), outputs.first};
    }

    ParameterPolicy policyFor(const Graph& graph, const WeightOptions& weight) const {
        const std::string& first = weight.parts.front().name;
        const ParameterPolicy policy = graph.policyFor(first);
        for (const WeightOptions::Part& part : weight.parts) {
            require(graph.policyFor(part.name) == policy,
                    "node '{}': '{}' and '{}' are joined, so they need one policy", name, first, part.name);
        }
        return policy;
    }

    std::string name;
    const std::vector<Projection>& projections;
    const LinearOptions& options;
    bool gated = false;
};

}  // namespace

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
