#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "CApi/NetworkGraph.h"

using namespace keel;
using namespace keel::capi;

struct KeelNetwork : OwnedNetwork {
    using OwnedNetwork::OwnedNetwork;
};

namespace {

/// `declare` is given the graph, the name, the type and the shape.
template <class Declare>
KeelStatus addTensor(KeelNetworkGraph* graph, const char* name, KeelType type, const int64_t* shape, size_t rank,
                     KeelValue* value, const Declare& declare) {
    return guarded([&] {
        *required(value, "value") = 0;
        const std::optional<DType> known = detail::typeOfCode(type);
        if (!known) refuse("{} is not a type of element", type);
        const TensorShape extents{arrayOf(shape, rank, "shape")};
        *value = required(graph, "graph")->keep(declare(graph->graph, required(name, "name"), *known, extents));
    });
}

}  // namespace

KeelStatus keelNetworkGraphCreate(const char* target, int32_t threads, KeelNetworkGraph** graph) {
    return guarded([&] {
        KeelNetworkGraph*& made = handleSlot(graph, "graph");
        made = new KeelNetworkGraph{target != nullptr ? target : "auto", threads};
    });
}

void keelNetworkGraphDestroy(KeelNetworkGraph* graph) {
    delete graph;
}

KeelStatus keelNetworkGraphAddInput(KeelNetworkGraph* graph, const char* name, KeelType type, const int64_t* shape,
                                    size_t rank, KeelValue* value) {
    return addTensor(graph, name, type, shape, rank, value,
                     [](Graph& to, const auto&... tensor) { return to.input(tensor...); });
}

KeelStatus keelNetworkGraphAddWeight(KeelNetworkGraph* graph, const char* name, KeelType type, const int64_t* shape,
                                     size_t rank, KeelValue* value) {
    return addTensor(graph, name, type, shape, rank, value,
                     [](Graph& to, const auto&... tensor) { return to.weight(tensor...); });
}

KeelStatus keelNetworkGraphAddConstant(KeelNetworkGraph* graph, const char* name, KeelType type, const int64_t* shape,
                                       size_t rank, const void* data, size_t size, KeelValue* value) {
    return addTensor(graph, name, type, shape, rank, value, [&](Graph& to, const auto&... tensor) {
        return to.constant(tensor..., arrayOf(static_cast<const std::byte*>(data), size, "data"));
    });
}

KeelStatus keelNetworkGraphAddNumber(KeelNetworkGraph* graph, double number, KeelValue* value) {
    return guarded([&] {
        *required(value, "value") = 0;
        *value = required(graph, "graph")->keep(number);
    });
}

KeelStatus keelNetworkGraphAddOperation(KeelNetworkGraph* graph, const char* operation, const char* name,
                                        const KeelValue* inputs, size_t inputCount, const char* options,
                                        KeelValue* outputs, size_t outputCount) {
    return guarded([&] {
        const detail::GraphRollback rollback{required(graph, "graph")->graph};
        const std::span places = arrayOf(outputs, outputCount, "outputs");
        std::vector<ValueOrNumber> operands;
        for (const KeelValue input : arrayOf(inputs, inputCount, "inputs")) operands.push_back(graph->operand(input));
        const std::vector<Value> results = addByName(required(operation, "operation"), name != nullptr ? name : "",
                                                     operands, options != nullptr ? options : "{}");
        require(results.size() == outputCount, "'{}' has {} outputs, not {}", operation, results.size(), outputCount);
        for (std::size_t i = 0; i < outputCount; ++i) places[i] = graph->keep(results[i]);
    });
}

KeelStatus keelNetworkGraphAddOutput(KeelNetworkGraph* graph, const char* name, KeelValue value) {
    return guarded([&] { required(graph, "graph")->graph.output(required(name, "name"), graph->tensor(value)); });
}

KeelStatus keelNetworkGraphGetValue(const KeelNetworkGraph* graph, KeelValue value, KeelValueInfo* info) {
    return guarded([&] {
        const Value tensor = required(graph, "graph")->tensor(value);
        KeelValueInfo found{.type = static_cast<KeelType>(detail::codeOfType(tensor.type())),
                            .rank = tensor.shape().extents().size(),
                            .bytes = TensorView{nullptr, tensor.type(), tensor.shape()}.bytes()};
        static_assert(sizeof found.shape == TensorShape::maxRank * sizeof(std::int64_t));
        std::ranges::copy(tensor.shape().extents(), found.shape);
        writeStruct(info, "info", found);
    });
}

KeelStatus keelNetworkGraphFootprint(const KeelNetworkGraph* graph, KeelFootprint* footprint) {
    return guarded([&] {
        const Plan plan{required(graph, "graph")->graph};
        writeFootprint(footprint, plan.footprint(), plan.target());
    });
}

KeelStatus keelNetworkLoad(const KeelNetworkGraph* graph, const char* weights, KeelNetwork** network) {
    return guarded([&] {
        KeelNetwork*& made = handleSlot(network, "network");
        made = new KeelNetwork{*required(graph, "graph"), Plan{graph->graph},
                               weights != nullptr ? std::optional<std::filesystem::path>{weights} : std::nullopt};
    });
}

void keelNetworkDestroy(KeelNetwork* network) {
    delete network;
}

KeelStatus keelNetworkWrite(KeelNetwork* network, const char* name, const void* data, size_t size) {
    return guarded([&] {
        const std::span bytes = arrayOf(static_cast<const std::byte*>(data), size, "data");
        required(network, "network")->network.write(required(name, "name"), bytes);
    });
}

KeelStatus keelNetworkRun(KeelNetwork* network) {
    return guarded([&] { required(network, "network")->network.run(); });
}

KeelStatus keelNetworkRead(KeelNetwork* network, const char* name, void* data, size_t size) {
    return guarded([&] {
        const void* const from = required(network, "network")->addressOf(required(name, "name"), size);
        network->context->download(arrayOf(static_cast<std::byte*>(data), size, "data"), from);
    });
}

KeelStatus keelNetworkWriteFromDevice(KeelNetwork* network, const char* name, const void* data, size_t size,
                                      KeelStream stream) {
    return guarded([&] {
        const std::span bytes = arrayOf(static_cast<const std::byte*>(data), size, "data");
        required(network, "network")->writeFromDevice(required(name, "name"), bytes, stream);
    });
}

KeelStatus keelNetworkReadToDevice(KeelNetwork* network, const char* name, void* data, size_t size, KeelStream stream) {
    return guarded([&] {
        const std::span bytes = arrayOf(static_cast<std::byte*>(data), size, "data");
        required(network, "network")->readToDevice(required(name, "name"), bytes, stream);
    });
}
