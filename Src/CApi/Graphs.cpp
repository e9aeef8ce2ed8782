#include <algorithm>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CApi/Boundary.h"

using namespace keel;
using namespace keel::capi;

namespace {

Edge edgeOf(std::span<const OperatorSpec> producers, std::string_view name) {
    for (const OperatorSpec& producer : producers) {
        const auto found = std::ranges::find(producer.outputs, name, &Edge::name);
        if (found != producer.outputs.end()) return *found;
    }
    throw std::invalid_argument(formatted("no earlier operator writes '{}'", name));
}

/// `make` is given the operators that come before this one.
template <class Make>
KeelStatus setArgument(KeelGraph* graph, const char* name, const char* argument, const Make& make) {
    return guarded([&] {
        std::vector<OperatorSpec>& operators = required(graph, "graph")->graph.operators;
        OperatorSpec& spec = entryNamed(operators, name, "operator");
        spec.arguments.insert_or_assign(required(argument, "argument"), make(std::span{operators.data(), &spec}));
    });
}

template <class T>
Argument listOf(const T* values, std::size_t count) {
    const std::span list = arrayOf(values, count, "values");
    return std::vector(list.begin(), list.end());
}

}  // namespace

PipelineOptions KeelGraph::optionsWith(const KeelPipelineOptions* overrides) const {
    const KeelPipelineOptions given = readStruct(overrides, "options");
    PipelineOptions merged = options;
    if (given.device != nullptr) merged.device = DeviceId::parse(given.device);
    if (given.stream != nullptr) merged.stream = given.stream;
    if (given.batchSize != 0) merged.batchSize = given.batchSize;
    if (given.threads != 0) merged.threads = given.threads;
    if (choiceOf(given.mode, KEEL_SYNC, "mode") != KEEL_DEFAULT_MODE) merged.async = given.mode == KEEL_ASYNC;
    if (given.depth != 0) merged.depth = given.depth;
    if (given.hostDepth != 0) merged.hostDepth = given.hostDepth;
    if (given.hasSeed != 0) merged.seed = given.seed;
    if (given.deviceBytesCap != 0) merged.deviceBytesCap = given.deviceBytesCap;
    if (given.hostBytesCap != 0) merged.hostBytesCap = given.hostBytesCap;
    merged.checkpoints = true;
    return merged;
}

KeelStatus keelGraphCreate(KeelGraph** graph) {
    return guarded([&] {
        KeelGraph*& made = handleSlot(graph, "graph");
        made = new KeelGraph;
    });
}

KeelStatus keelGraphParse(const void* bytes, size_t size, KeelGraph** graph) {
    return guarded([&] {
        KeelGraph*& made = handleSlot(graph, "graph");
        made = new KeelGraph{parsePipeline(bytesOf(bytes, size, "bytes"))};
    });
}

KeelStatus keelGraphSerialize(const KeelGraph* graph, const KeelPipelineOptions* options, void** bytes, size_t* size) {
    return guarded([&] {
        const ArraySlot result{bytes, size, "bytes"};
        required(graph, "graph");
        result.fill(serializePipeline(graph->graph, graph->optionsWith(options)));
    });
}

void keelGraphDestroy(KeelGraph* graph) {
    delete graph;
}

KeelStatus keelGraphLoadPlugin(KeelGraph* graph, const char* path) {
    return guarded([&] {
        std::vector<OperatorType>& types = required(graph, "graph")->graph.types;
        for (OperatorType& type : loadPlugin(required(path, "path"))) types.push_back(std::move(type));
    });
}

KeelStatus keelGraphAddOperator(KeelGraph* graph, const char* name, const char* type, const char* backend,
                                const char* const* inputs, size_t inputCount, size_t outputCount) {
    return guarded([&] {
        PipelineGraph& to = required(graph, "graph")->graph;
        const std::string_view newName = required(name, "name");
        if (std::ranges::find(to.operators, newName, &OperatorSpec::name) != to.operators.end()) {
            throw std::invalid_argument(formatted("the graph has an operator '{}' already", name));
        }
        OperatorArguments arguments{{"name", name}};
        if (backend != nullptr) arguments.emplace("device", backend);
        std::vector<Edge> edges;
        for (const char* const input : arrayOf(inputs, inputCount, "inputs")) {
            edges.push_back(edgeOf(to.operators, required(input, "input")));
        }
        to.addWithOutputs(outputCount, required(type, "type"), std::move(edges), std::move(arguments));
    });
}

KeelStatus keelGraphSetIntegers(KeelGraph* graph, const char* name, const char* argument, const int64_t* values,
                                size_t count) {
    return setArgument(graph, name, argument, [&](auto) { return listOf(values, count); });
}

KeelStatus keelGraphSetReals(KeelGraph* graph, const char* name, const char* argument, const float* values,
                             size_t count) {
    return setArgument(graph, name, argument, [&](auto) { return listOf(values, count); });
}

KeelStatus keelGraphSetTexts(KeelGraph* graph, const char* name, const char* argument, const char* const* values,
                             size_t count) {
    return setArgument(graph, name, argument, [&](auto) {
        for (const char* const value : arrayOf(values, count, "values")) required(value, "value");
        return listOf(values, count);
    });
}

KeelStatus keelGraphSetEdge(KeelGraph* graph, const char* name, const char* argument, const char* edge) {
    return setArgument(graph, name, argument,
                       [&](auto earlier) { return Argument{edgeOf(earlier, required(edge, "edge")).cpu()}; });
}

KeelStatus keelGraphAddOutput(KeelGraph* graph, const char* edge, KeelPlace place) {
    return guarded([&] {
        PipelineGraph& to = required(graph, "graph")->graph;
        to.output({edgeOf(to.operators, required(edge, "edge")).name, isGpu(place)});
    });
}
