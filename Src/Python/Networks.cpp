// Graphs of the user's own, and the networks that run them.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Python/Batches.h"

import Keel.ByName;

namespace keel::python {
namespace {

using Extents = std::vector<std::int64_t>;
using Bytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ConstBytes = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::span<const std::byte> bytesOf(const ConstBytes& array) {
    return std::as_bytes(std::span{array.data(), array.size()});
}

std::vector<Value> addOperation(std::string_view operation, std::string_view name, const nb::list& inputs,
                                std::string_view options) {
    std::vector<ValueOrNumber> operands;
    for (const nb::handle input : inputs) {
        operands.push_back(nb::isinstance<Value>(input) ? ValueOrNumber{nb::cast<Value>(input)}
                                                        : ValueOrNumber{nb::cast<double>(input)});
    }
    return addByName(operation, name, operands, options);
}

struct LoadedNetwork : OwnedNetwork {
    using OwnedNetwork::OwnedNetwork;

    /// From the host, or from the network's GPU.
    void write(std::string_view name, const nb::ndarray<nb::ro>& array) {
        const bool isOnHost = array.device_type() == nb::device::cpu::value;
        const TensorView given = viewOf(array, isOnHost ? DeviceId::cpu() : context->getDeviceId());
        const TensorView wanted = network.view(name);
        require(given.type == wanted.type && given.shape == wanted.shape, "expected '{}' to be {} {}, found {} {}",
                name, toString(wanted.type), toString(wanted.shape), toString(given.type), toString(given.shape));
        const std::span<const std::byte> bytes{given.as<std::byte>(), given.bytes()};
        withoutGil([&] { isOnHost ? network.write(name, bytes) : writeFromDevice(name, bytes); });
    }

    /// A batch of one sample, on the network's device.
    std::shared_ptr<Batch> copyOf(std::string_view name) {
        const TensorView tensor = network.view(name);
        if (!store) store = std::make_shared<Store>(context->getDeviceId());
        auto batch = std::make_shared<Batch>(store, store->context->allocate(tensor.bytes()));
        batch->view = {batch->buffer.data(), tensor.type, TensorListShape::uniform(1, tensor.shape)};
        readToDevice(name, {batch->view[0].as<std::byte>(), tensor.bytes()});
        return batch;
    }

    std::shared_ptr<Store> store;
};

void bindGraph(nb::module_& module) {
    nb::class_<Value>(module, "Value")
        .def_prop_ro("type", [](const Value& self) { return toString(self.type()); })
        .def_prop_ro("shape", [](const Value& self) {
            return Extents(self.shape().extents().begin(), self.shape().extents().end());
        });

    using Self = TargetedGraph&;
    const auto make = [](TargetedGraph* self, std::string_view target, int threads) {
        new (self) TargetedGraph{withoutGil([&] { return TargetedGraph{target, threads}; })};
    };
    const auto input = [](Self self, std::string_view name, std::string_view type, const Extents& shape) {
        return self.graph.input(name, typeNamed(type), TensorShape{shape});
    };
    const auto weight = [](Self self, std::string_view name, std::string_view type, const Extents& shape) {
        return self.graph.weight(name, typeNamed(type), TensorShape{shape});
    };
    const auto constant = [](Self self, std::string_view name, std::string_view type, const Extents& shape,
                             const ConstBytes& data) {
        return self.graph.constant(name, typeNamed(type), TensorShape{shape}, bytesOf(data));
    };
    const auto output = [](Self self, std::string_view name, const Value& value) { self.graph.output(name, value); };
    nb::class_<TargetedGraph>(module, "NetworkGraph")
        .def("__init__", make, "target"_a, "threads"_a)
        .def("input", input, "name"_a, "type"_a, "shape"_a)
        .def("weight", weight, "name"_a, "type"_a, "shape"_a)
        .def("constant", constant, "name"_a, "type"_a, "shape"_a, "data"_a)
        .def("output", output, "name"_a, "value"_a)
        .def_prop_ro("footprint",
                     [](Self self) { return fieldsOf(Plan{self.graph}.footprint(), self.graph.target()); });
}

}  // namespace

void bindNetworks(nb::module_& module) {
    bindGraph(module);
    module.def("add_operation", addOperation, "operation"_a, "name"_a, "inputs"_a, "options"_a);

    using Self = const Held<LoadedNetwork>&;
    const auto load = [](Held<LoadedNetwork>* self, const TargetedGraph& graph,
                         const std::optional<std::filesystem::path>& weights) {
        const Plan plan{graph.graph};  // Once the GIL is released, another thread may add to the graph.
        const NetworkOptions options{.onProgress = [](std::size_t, std::size_t) { checkInterrupts(); }};
        new (self) Held<LoadedNetwork>{
            withoutGil([&] { return std::make_shared<LoadedNetwork>(graph, plan, weights, options); })};
    };
    const auto write = [](Self self, std::string_view name, const nb::ndarray<nb::ro>& array) {
        self->write(name, array);
    };
    const auto read = [](Self self, std::string_view name, const Bytes& data) {
        const std::span to = std::as_writable_bytes(std::span{data.data(), data.size()});
        withoutGil([&] { self->context->download(to, self->addressOf(name, to.size())); });
    };
    const auto copy = [](Self self, std::string_view name) {
        return Held<Batch>{withoutGil([&] { return self->copyOf(name); })};
    };
    nb::class_<Held<LoadedNetwork>>(module, "Network")
        .def("__init__", load, "graph"_a, "weights"_a.none())
        .def("write", write, "name"_a, "capsule"_a)
        .def("run", [](Self self) { withoutGil([&] { self->network.run(); }); })
        .def("read", read, "name"_a, "data"_a)
        .def("copy", copy, "name"_a)
        .def_prop_ro("device", [](Self self) { return toString(self->context->getDeviceId()); })
        .def_prop_ro("footprint",
                     [](Self self) { return fieldsOf(self->network.plan().footprint(), self->context->getSpec()); });
}

}  // namespace keel::python
