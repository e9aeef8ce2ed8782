// Low-rank adapters. One product with their joined A matrices narrows the input. Each B then writes its own columns of
// an addend, which the layer's product takes as its residual.
module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Kernels/BatchedMatmul/BatchedMatmul.h"

module Keel.Operations;

import Keel.Kernels;
import :Products;
import :Rules;
import :Support;

namespace keel {
namespace {

/// One adapter's B, which takes some columns of the narrowed input to some of the layer's outputs.
struct Widening {
    Value matrix;
    float scale;
    std::int64_t firstRank;
    std::int64_t firstOutput;

    std::int64_t outputs() const { return matrix.shape()[0]; }
    std::int64_t rank() const { return matrix.shape()[1]; }
};

/// Adapters that share one product with their A matrices, and the dropout ahead of it.
struct AdapterGroup {
    std::string name;
    float dropout = 0;
    bool isSliced = false;
    std::vector<WeightOptions::Part> narrowing;
    std::int64_t ranks = 0;
    std::vector<Widening> widenings;
};

std::optional<Lora> loraOf(const Graph& graph, const Projection& projection) {
    const std::optional<Lora> lora = graph.policyFor(projection.name + ".weight").lora;
    if (lora && (lora->rank <= 0 || !std::isfinite(lora->alpha) || !(lora->dropout >= 0 && lora->dropout < 1))) {
        refuse(
            "node '{}': expected a LoRA with a rank of one or more, a finite alpha and a dropout from 0 to below 1, "
            "found {}, {} and {}",
            projection.name, lora->rank, lora->alpha, lora->dropout);
    }
    return lora;
}

/// Declares the B matrices. A sliced layer has a group to itself, because whatever reads its other slices must share
/// its A.
std::vector<AdapterGroup> groupAdapters(const Value& x, const std::string& name,
                                        const std::vector<Projection>& projections) {
    Graph graph = x.graph();
    std::vector<AdapterGroup> groups;
    std::int64_t outputs = 0;
    for (const Projection& projection : projections) {
        const auto& [layer, features, slice, shares] = projection;
        const std::int64_t firstOutput = std::exchange(outputs, outputs + features);
        const std::optional<Lora> lora = loraOf(graph, projection);
        if (!lora) continue;

        const std::string& groupName = slice ? layer : name;
        auto group = std::ranges::find(groups, groupName, &AdapterGroup::name);
        if (group == groups.end()) group = groups.insert(group, {groupName, lora->dropout, slice.has_value()});
        require(group->isSliced == slice.has_value(),
                "node '{}': it needs a name other than that of the layer that it slices", name);
        require(group->dropout == lora->dropout, "node '{}': its adapters are joined, so they need one dropout", name);
        if (!slice || group->narrowing.empty()) {
            group->narrowing.push_back({layer + ".lora_A.weight", lora->rank});
            group->ranks += lora->rank;
        }

        WeightOptions::Part part{layer + ".lora_B.weight", features};
        if (slice) part.slice = sliceOfMatrix(name, *slice, lora->rank);
        const std::string own = slice ? formatted("{}.lora_B.{}.weight", name, firstOutput) : part.name;
        group->widenings.push_back(
            {graph.weight(own, x.type(), {features, lora->rank}, {.parts = {part}, .deviation = 0}),
             lora->alpha / static_cast<float>(lora->rank), group->ranks - lora->rank, firstOutput});
    }
    return groups;
}

Value narrow(const Value& x, const AdapterGroup& group) {
    // PEFT draws A evenly from within one over the root of the inputs, and this is the deviation of that.
    const std::int64_t inputs = x.shape().width();
    const Value matrix =
        x.graph().weight(group.name + ".lora_A.weight", x.type(), {group.ranks, inputs},
                         {.parts = group.narrowing, .deviation = 1 / std::sqrt(3 * static_cast<float>(inputs))});
    const Value kept = group.dropout > 0 ? dropout(x, group.dropout, group.name + ".lora_dropout") : x;
    return matmul(kept, matrix, {}, group.name + ".lora_A");
}

Value gradientOfNarrowed(const Value& narrowed, const std::vector<Widening>& widenings, const Value& dy) {
    return addNode(dy, "input", [&](NodeSetup& node) -> Launch {
        std::vector<Slot> matrices;
        matrices.reserve(widenings.size());
        for (const Widening& widening : widenings) matrices.push_back(node.read(widening.matrix));
        return [=, from = node.read(dy), to = node.output(dy.type(), narrowed.shape())](const LaunchContext& at) {
            if (at.memory(to).empty()) return;
            for (std::size_t i = 0; i < widenings.size(); ++i) {
                const Widening& own = widenings[i];
                void* const columns = elementAt(at[to], dy.type(), own.firstRank);
                const bool sharesRanks = i > 0 && widenings[i - 1].firstRank == own.firstRank;
                kernels::run(at.context(), kernels::BatchedMatmulProblem{
                                               .type = dy.type(),
                                               .outputType = dy.type(),
                                               .rows = dy.shape().rows(),
                                               .depth = own.outputs(),
                                               .columns = own.rank(),
                                               .a = {.data = elementAt(at[from], dy.type(), own.firstOutput),
                                                     .pitch = dy.shape().width()},
                                               .b = {.data = at[matrices[i]]},
                                               .y = columns,
                                               .addend = sharesRanks ? columns : nullptr,
                                               .yPitch = narrowed.shape().width(),
                                               .scale = own.scale});
            }
        };
    });
}

GradientRule wideningRule(const Value& y, const Value& narrowed, const std::vector<Widening>& widenings,
                          const std::optional<Value>& addend) {
    return [=](Backward& pass) {
        if (addend) pass.add(*addend, pass.of(y));
        const Value dy = inType(pass.of(y), narrowed.type());
        for (const Widening& own : widenings) {
            addMatrixGradient(pass, own.matrix, {dy, own.firstOutput, own.outputs()},
                              {narrowed, own.firstRank, own.rank()}, own.scale);
        }
        if (pass.wants(narrowed)) pass.add(narrowed, gradientOfNarrowed(narrowed, widenings, dy));
    };
}

Value widen(const Value& narrowed, const AdapterGroup& group, DType type, std::int64_t outputs,
            const std::optional<Value>& addend) {
    const std::vector<Widening>& widenings = group.widenings;
    Value y = addNode(narrowed, group.name + ".lora_B", [&](NodeSetup& node) -> Launch {
        const TensorShape shape = narrowed.shape().withWidth(outputs);
        if (addend) node.require("the residual", *addend, type, shape);
        std::vector<Slot> matrices;
        std::int64_t unadapted = outputs;
        for (const Widening& widening : widenings) {
            matrices.push_back(node.read(widening.matrix));
            unadapted -= widening.outputs();
        }
        return [=, from = node.read(narrowed), added = node.read(addend),
                to = node.output(type, shape)](const LaunchContext& at) {
            const std::size_t bytes = at.memory(to).size();
            if (bytes == 0) return;
            if (unadapted > 0 && addend) at.context().copy(at[to], at[added], bytes);
            if (unadapted > 0 && !addend) at.context().fillBytes(at[to], 0, bytes);
            for (std::size_t i = 0; i < widenings.size(); ++i) {
                const Widening& own = widenings[i];
                kernels::run(at.context(), kernels::BatchedMatmulProblem{
                                               .type = narrowed.type(),
                                               .outputType = type,
                                               .rows = shape.rows(),
                                               .depth = own.rank(),
                                               .columns = own.outputs(),
                                               .a = {.data = elementAt(at[from], narrowed.type(), own.firstRank),
                                                     .pitch = narrowed.shape().width()},
                                               .b = {.data = at[matrices[i]], .isTransposed = true},
                                               .y = elementAt(at[to], type, own.firstOutput),
                                               .addend = elementAt(at[added], type, own.firstOutput),
                                               .yPitch = outputs,
                                               .scale = own.scale});
            }
        };
    });
    y.graph().defineGradient(y, wideningRule(y, narrowed, widenings, addend));
    return y;
}

}  // namespace

bool hasAdapter(const Graph& graph, const Projection& projection) {
    return loraOf(graph, projection).has_value();
}

std::optional<Value> addAdapters(const Value& x, const std::string& name, const std::vector<Projection>& projections,
                                 DType outputType, std::optional<Value> addend) {
    std::int64_t outputs = 0;
    for (const Projection& projection : projections) outputs += projection.features;
    for (const AdapterGroup& group : groupAdapters(x, name, projections)) {
        addend = widen(narrow(x, group), group, outputType, outputs, addend);
    }
    return addend;
}

}  // namespace keel
