module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Kernels/Pointwise/Unary.h"

module Keel.Operations;

import Keel.Kernels;
import :Products;
import :Rules;
import :Splitting;
import :Support;

namespace keel {
namespace {

Value softCapped(const Value& x, float cap, const std::string& name) {
    require(std::isnormal(cap) && cap > 0, "node '{}': expected a soft cap above zero, found {}", name, cap);
    const Value y = addNode(x, name + ".softCap", [&](NodeSetup& node) -> Launch {
        return [=, in = node.read(x), out = node.output(x.type(), x.shape())](const LaunchContext& at) {
            kernels::run(at.context(), kernels::UnaryProblem{x.type(), x.type(), Unary::Tanh, x.shape().elements(),
                                                             at[in], at[out], cap});
        };
    });
    // From x, since a rounded y near the cap says little of the slope there.
    return withGradient(y, [=](Backward& pass, const Value& dy) {
        const Value squashed = unary(inType(x, DType::F32) / cap, Unary::Tanh);
        pass.add(x, inType(dy, DType::F32) * (1.0 - squashed * squashed));
    });
}

/// Column j of the result is column order[j] of x.
Value pickColumns(const Value& x, const Value& order, const std::string& name) {
    const TensorShape shape = x.shape();
    if (shape.rows() == 0) return x;
    const Value columns = transpose(reshape(x, {shape.rows(), shape.width()}, name), {1, 0}, name);
    return reshape(transpose(pickRows(columns, order, name), {1, 0}, name), shape.withWidth(order.shape()[0]), name);
}

/// How a projection's matrix is kept. Only those that agree can be joined.
struct Storage {
    Quantization quantization = Quantization::None;
    bool reordersInputs = false;

    bool operator==(const Storage&) const = default;
};

/// One product of a layer: neighbouring projections, joined.
struct Product {
    std::string name;
    LayerWeights weights;
    std::optional<Value> inputOrder;

    Value apply(const Value& x, MatmulOptions options) const {
        options.bias = weights.bias;
        return matmul(inputOrder ? pickColumns(x, *inputOrder, name + ".reordered") : x, weights.weight, options, name);
    }
};

/// Declares a layer's parameters, and hands them to matmul.
struct Layer {
    Value addTo(const Value& x) const {
        const Value y = options.inputShare.isSplit() ? sumOfShares(x) : applyWithDropout(x, declare(x));
        return options.softCap ? softCapped(y, *options.softCap, name) : y;
    }

    std::vector<Product> declare(const Value& x) const {
        checkRows();
        const std::int64_t inputs = x.shape().width();
        requireRows(name, "the input", x);
        requireMatrixSide(name, inputs);

        if (options.norm) declareNorm(x, inputs, *options.norm);  // So that weights lie in the order of their use.
        std::vector<Product> products;
        for (std::span rest{projections}; !rest.empty();) {
            const Storage storage = storageOf(x.graph(), rest.front());
            std::size_t count = 1;
            while (count < rest.size() && storageOf(x.graph(), rest[count]) == storage) ++count;
            const std::string own = count == projections.size() ? name : formatted("{}.{}", name, products.size());
            products.push_back(declareProduct(x, own, rest.first(count), storage));
            rest = rest.subspan(count);
        }
        return products;
    }

    Storage storageOf(const Graph& graph, const Projection& projection) const {
        const ParameterPolicy policy = graph.policyFor(projection.name + ".weight");
        const Quantization format = options.quantization.value_or(policy.quantization);
        return {format, policy.reordersInputs && format == policy.quantization && format != Quantization::None};
    }

    /// If `columns` is split, the matrix has only those.
    Product declareProduct(const Value& x, const std::string& own, std::span<const Projection> joined,
                           const Storage& storage, const Share& columns = {}) const {
        Graph graph = x.graph();
        const std::int64_t inputs = columns.isSplit() ? columns.whole : x.shape().width();
        WeightOptions matrix{.transposed = options.transposed, .quantization = storage.quantization};
        WeightOptions bias;
        std::int64_t rows = 0;
        for (const auto& [layer, features, slice, shares] : joined) {
            std::optional<Slice> ofMatrix = slice ? sliceOfMatrix(name, *slice, inputs, options.transposed) : slice;
            if (columns.isSplit()) {
                ofMatrix = options.transposed ? Slice{{inputs, features}, 0, columns.first}
                                              : Slice{{features, inputs}, 1, columns.first};
            }
            matrix.parts.push_back({layer + ".weight", features, ofMatrix});
            bias.parts.push_back({layer + ".bias", features, slice});
            rows += features;
        }
        const TensorShape shape{rows, columns.isSplit() ? columns.count : inputs};
        Product product{own, {graph.weight(own + ".weight", x.type(), shape, matrix)}};
        if (options.bias) product.weights.bias = graph.weight(own + ".bias", outputType(x), {rows}, bias);
        if (storage.reordersInputs) {
            product.inputOrder =
                graph.weight(own + ".input_order", DType::I32, {inputs},
                             {.parts = {{joined.front().name + ".input_order", inputs}}, .isStatistic = true});
        }
        return product;
    }

    /// The layer, where x has only one rank's share of its inputs.
    Value sumOfShares(const Value& x) const {
        checkInputShare(x);
        const Share& inputs = options.inputShare;
        const Storage storage = storageOf(x.graph(), projections.front());
        // An activation order scatters a rank's inputs over all the groups, so ranks exchange them first.
        const Share columns = storage.reordersInputs ? divideFeatures(inputs.whole, inputs.rank, storage.quantization)
                                                     : columnsFor(inputs, storage.quantization);
        Product product = declareProduct(x, name, projections, storage, columns);
        product.weights.bias = addedOnce(product.weights.bias, inputs);
        if (product.inputOrder) product.inputOrder = slice(*product.inputOrder, 0, columns.first, columns.count, name);
        const Value input =
            storage.reordersInputs ? allInputs(x) : padColumns(x, inputs.first - columns.first, columns.count, name);

        const std::optional<Value> residual =
            options.leavesSum ? options.residual : addedOnce(options.residual, inputs);
        const TensorShape shape = x.shape().withWidth(product.weights.weight.weightLayout().value().shape[0]);
        const Value term = columns.isSpare
                               ? spareTerm(x.graph(), residual, outputType(x), shape, name)
                               : product.apply(input, {.residual = residual, .fp32Output = options.fp32Output});
        return options.leavesSum ? term : sumOverRanks(term, inputs, name);
    }

    /// An all-gather would need equal shares.
    Value allInputs(const Value& x) const {
        const Share& inputs = options.inputShare;
        const std::string own = name + ".inputs";
        return sumOverRanks(inputs.isSpare ? spareTerm(x.graph(), {}, x.type(), x.shape().withWidth(inputs.whole), own)
                                           : padColumns(x, inputs.first, inputs.whole, own),
                            inputs, own);
    }

    void checkInputShare(const Value& x) const {
        checkRows();
        requireRows(name, "the input", x);
        require(projections.size() == 1 && !projections.front().slice && !options.norm &&
                    options.activation == Activation::None && !gated && !(options.leavesSum && options.softCap),
                "node '{}': only one whole stored layer, with no norm and no activation, can be split by its inputs",
                name);
        requireSplittable(x.graph(), projections.front().name + ".weight", options.inputShare);
        require(x.shape().width() == options.inputShare.count, "node '{}': expected its share of {} inputs, found {}",
                name, options.inputShare.count, x.shape().width());
    }

    Value applyWithDropout(const Value& x, const std::vector<Product>& products) const {
        const bool mayDrop = options.residual && x.graph().purpose() == Purpose::Training;
        const float rate = mayDrop ? jointDropout(x.graph()) : 0;
        if (rate == 0) return apply(x, products, options.residual);
        const std::string dropped = name + ".dropout";
        return addResidual(dropout(apply(x, products, std::nullopt), rate, dropped), options.residual, dropped);
    }

    Value apply(const Value& x, const std::vector<Product>& products, const std::optional<Value>& residual) const {
        MatmulOptions whole{std::nullopt, options.activation, gated, options.norm, residual, options.fp32Output};
        const auto isAdapted = [&](const Projection& projection) { return hasAdapter(x.graph(), projection); };
        const bool isOneProduct = products.size() == 1 && std::ranges::none_of(projections, isAdapted);
        if (isOneProduct && !products.front().inputOrder) return products.front().apply(x, whole);

        const Value input = options.norm ? normalize(x, *options.norm) : x;
        whole.norm.reset();
        if (isOneProduct) return products.front().apply(input, whole);

        // The adapters come after the norm, and ahead of the activation.
        const bool activates = gated || options.activation != Activation::None;
        const std::optional<Value> addend =
            addAdapters(input, name, projections, outputType(x), activates ? std::nullopt : residual);
        const Value sums = sumsOf(input, products, addend);
        return activates ? finishProduct(sums, whole, name) : sums;
    }

    Value sumsOf(const Value& x, const std::vector<Product>& products, const std::optional<Value>& addend) const {
        if (products.size() == 1)
            return products.front().apply(x, {.residual = addend, .fp32Output = options.fp32Output});
        std::vector<Value> parts;
        parts.reserve(products.size());
        for (const Product& product : products) parts.push_back(product.apply(x, {.fp32Output = options.fp32Output}));
        return addResidual(concatenate(parts, -1, name), addend, name);
    }

    DType outputType(const Value& x) const { return options.fp32Output ? DType::F32 : x.type(); }

    void checkRows() const {
        require(!projections.empty(), "node '{}': expected one projection or more", name);
        std::int64_t rows = 0;
        for (const Projection& projection : projections) {
            require(projection.features > 0, "node '{}': expected one feature or more, found {}", projection.name,
                    projection.features);
            requireMatrixSide(name, projection.features);
            rows += projection.features;
        }
        requireMatrixSide(name, rows);
    }

    float jointDropout(const Graph& graph) const {
        const std::string first = projections.front().name + ".weight";
        const float rate = graph.policyFor(first).dropout;
        for (const Projection& projection : projections | std::views::drop(1)) {
            const std::string other = projection.name + ".weight";
            require(graph.policyFor(other).dropout == rate,
                    "node '{}': '{}' and '{}' are joined, so they need one dropout", name, first, other);
        }
        return rate;
    }

    std::string name;
    const std::vector<Projection>& projections;
    const LinearOptions& options;
    bool gated = false;
};

Value addLayer(const Value& x, std::string_view name, const std::vector<Projection>& projections,
               const LinearOptions& options, bool gated = false) {
    const Graph graph = x.graph();
    const detail::GraphRollback rollback{graph};
    std::vector<Projection> kept;
    for (Projection projection : projections) {
        if (projection.shares.empty()) projection.shares = options.outputShares;
        for (Projection& stretch : keptOutputs(graph, projection)) kept.push_back(std::move(stretch));
    }
    return Layer{std::string{name}, kept, options, gated}.addTo(x);
}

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
    const Product product = Layer{std::string{name}, only, options}.declare(x).front();
    require(!product.inputOrder, "node '{}': a layer that is fused with its loss cannot have its inputs reordered",
            name);
    return product.weights;
}

Value linear(const Value& x, std::string_view name, const LinearOptions& options) {
    const std::string layer{name};
    const Share share =
        options.splitsVocabulary ? shareOfVocabulary(x.graph(), layer + ".weight", options.features) : Share{};
    if (!share.isSplit()) return addLayer(x, name, {{layer, options.features}}, options);

    require(!options.residual && options.outputShares.empty(),
            "node '{}': a layer that splits a vocabulary takes no residual and no other shares", name);
    const detail::GraphRollback rollback{x.graph()};
    return gatherVocabulary(addLayer(x, name, {{layer, options.features, {}, {share}}}, options), share, layer);
}

Value joinedLinear(const Value& x, std::string_view name, const std::vector<Projection>& projections,
                   const LinearOptions& options) {
    return addLayer(x, name, projections, options);
}

Value gatedLinear(const Value& x, std::string_view gateName, std::string_view upName, const LinearOptions& options) {
    const std::vector<Projection> both{{std::string{gateName}, options.features},
                                       {std::string{upName}, options.features}};
    return addLayer(x, gateName, both, options, true);
}

Value gatedLinear(const Value& x, std::string_view name, const LinearOptions& options) {
    requireMatrixSide(name, options.features);
    const std::vector<Projection> whole{{std::string{name}, 2 * options.features}};
    return addLayer(x, name, whole, options, true);
}

}  // namespace keel
