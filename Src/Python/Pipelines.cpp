// Data pipelines: their graphs, and running them.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/variant.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <variant>
#include <vector>

#include "Python/Batches.h"

namespace keel::python {
namespace {

using Scalar = std::variant<bool, std::int64_t, double, std::string>;
using Arguments = std::map<std::string, std::variant<Scalar, std::vector<Scalar>, Edge>>;

OperatorArguments argumentsOf(const Arguments& given) {
    const auto narrow = [](const Scalar& scalar) {
        return std::visit([](const auto& value) { return std::get<Argument::Scalar>(Argument(value).value); }, scalar);
    };
    OperatorArguments arguments;
    for (const auto& [name, value] : given) {
        auto& argument = arguments[name].value;
        if (const auto* const scalar = std::get_if<Scalar>(&value)) {
            argument = narrow(*scalar);
        } else if (const auto* const list = std::get_if<std::vector<Scalar>>(&value)) {
            auto& narrowed = argument.emplace<Argument::List>();
            for (const Scalar& element : *list) narrowed.push_back(narrow(element));
        } else {
            argument = std::get<Edge>(value).cpu();
        }
    }
    return arguments;
}

std::int64_t codeOfType(std::string_view name) {
    return detail::codeOfType(typeNamed(name));
}

PipelineOptions optionsOf(PipelineOptions options, const nb::dict& given) {
    Keywords keywords{given};
    options.batchSize = keywords.take<int>("batch_size").value_or(options.batchSize);
    options.threads = keywords.take<int>("threads").value_or(options.threads);
    options.depth = keywords.take<int>("depth").value_or(options.depth);
    if (const auto device = keywords.take<std::string>("device")) options.device = DeviceId::parse(*device);
    if (const auto seed = keywords.take<std::uint64_t>("seed")) options.seed = seed;
    if (const auto depth = keywords.take<int>("host_depth")) options.hostDepth = depth;
    options.deviceBytesCap = keywords.take<std::size_t>("device_bytes_cap");
    options.hostBytesCap = keywords.take<std::size_t>("host_bytes_cap");
    options.checkpoints = true;
    keywords.finish("a pipeline");
    return options;
}

/// Keeps a pipeline's queue as full as its inputs allow.
class Runner {
public:
    Runner(const PipelineGraph& graph, const PipelineOptions& options) : pipeline(graph, options) {}

    /// Feeding is part of the call so that no Ctrl-C comes between the two, and leaves later outputs a batch behind.
    std::vector<std::shared_ptr<Batch>> run(std::span<const Feed> feeds) {
        for (const Feed& feed : feeds) requireInStep(feeds.front().input, feed.input);
        for (const Feed& feed : feeds) feed.copyTo(pipeline);
        while (scheduled_ == 0 && std::ranges::any_of(pipeline.inputs(), std::bind_front(&Runner::isAwaited, this))) {
            std::this_thread::sleep_for(std::chrono::milliseconds{1});
            checkInterrupts();
        }
        const auto isFed = [&](const PipelineInput& input) { return pipeline.queuedBatches(input.name) > 0; };
        while (scheduled_ == 0 ||
               (scheduled_ < pipeline.prefetchCount() && std::ranges::all_of(pipeline.inputs(), isFed))) {
            pipeline.run();
            ++scheduled_;
            hasRun_ = true;
        }
        --scheduled_;
        const PipelineOutputs outputs = pipeline.next();
        std::vector<std::shared_ptr<Batch>> batches;
        for (std::size_t output = 0; output < outputs.size(); ++output) batches.push_back(copyOf(outputs, output));
        return batches;
    }

    Pipeline pipeline;

private:
    /// If one input's batch was refused, another's may be left over, and must not be paired with a later one.
    void requireInStep(std::string_view first, std::string_view second) const {
        const std::size_t ofFirst = pipeline.queuedBatches(first);
        const std::size_t ofSecond = pipeline.queuedBatches(second);
        if (ofFirst == ofSecond) return;
        throw std::logic_error(formatted("the input '{}' has {} batches queued and '{}' has {}: feed the one that lags",
                                         first, ofFirst, second, ofSecond));
    }

    /// Whether next() would wait for another thread to feed this input, which nothing could interrupt.
    bool isAwaited(const PipelineInput& input) const {
        if (pipeline.queuedBatches(input.name) > 0 || (input.repeatsLast && hasRun_)) return false;
        const OperatorSpec& spec = *std::ranges::find(pipeline.graph().operators, input.name, &OperatorSpec::name);
        return OperatorSetup{spec, 0, {}}.flag("blocking", false);
    }

    std::shared_ptr<Batch> copyOf(const PipelineOutputs& outputs, std::size_t output) {
        const bool onGpu = outputs.isOnGpu(output);
        std::shared_ptr<Store>& store = onGpu ? gpu_ : host_;
        if (!store) store = std::make_shared<Store>(onGpu ? pipeline.options().device : DeviceId::cpu());
        const TensorListView& from = outputs[output];
        auto batch = std::make_shared<Batch>(store, store->context->allocate(from.bytes()));
        batch->view = {batch->buffer.data(), from.type(), from.shape(), from.layout()};
        outputs.copy(output, batch->buffer.data(), {.onGpu = onGpu});
        return batch;
    }

    std::shared_ptr<Store> host_;
    std::shared_ptr<Store> gpu_;
    int scheduled_ = 0;
    bool hasRun_ = false;
};

void bindGraph(nb::module_& module) {
    nb::class_<Edge>(module, "Edge", "The batches that flow from one operator's output.")
        .def_ro("name", &Edge::name)
        .def("gpu", &Edge::gpu, "The same batches on the GPU.")
        .def("cpu", &Edge::cpu, "The same batches on the host.");

    // The options are those that a serialized pipeline came with.
    using Graph = SerializedPipeline;
    const auto parse = [](const nb::bytes& bytes) {
        const std::string_view view{bytes.c_str(), bytes.size()};
        return withoutGil([&] { return parsePipeline(view); });
    };
    const auto add = [](Graph& self, const std::string& type, const std::vector<Edge>& inputs, std::size_t outputs,
                        const Arguments& arguments) {
        return self.graph.addWithOutputs(outputs, type, inputs, argumentsOf(arguments));
    };
    const auto serialize = [](const Graph& self, const nb::dict& options) {
        const std::string bytes = serializePipeline(self.graph, optionsOf(self.options, options));
        return nb::bytes{bytes.data(), bytes.size()};
    };
    nb::class_<Graph>(module, "Graph")
        .def(nb::init<>())
        .def("add", add, "type"_a, "inputs"_a, "outputs"_a, "arguments"_a)
        .def(
            "output", [](Graph& self, const Edge& edge) { self.graph.output(edge); }, "edge"_a)
        .def("serialize", serialize, "options"_a);
    module.def("parse_pipeline", parse, "serialized"_a);
    module.def("code_of_type", codeOfType, "name"_a);
}

}  // namespace

void bindPipelines(nb::module_& module) {
    bindGraph(module);
    bindBatches(module);

    using Self = const Held<Runner>&;
    const auto make = [](Held<Runner>* self, const SerializedPipeline& given, const nb::dict& options) {
        // Another thread may go on adding to the graph.
        const SerializedPipeline own{given.graph, optionsOf(given.options, options)};
        new (self) Held<Runner>{withoutGil([&] { return std::make_shared<Runner>(own.graph, own.options); })};
    };
    const auto feed = [](Self self, const nb::tuple& given) {
        const Feed one{given, self->pipeline.options()};
        withoutGil([&] { one.copyTo(self->pipeline); });
    };
    const auto run = [](Self self, const std::vector<nb::tuple>& given) {
        std::vector<Feed> feeds;
        for (const nb::tuple& each : given) feeds.emplace_back(each, self->pipeline.options());
        nb::list batches;
        for (auto& batch : withoutGil([&] { return self->run(feeds); })) batches.append(Held<Batch>{std::move(batch)});
        return batches;
    };
    const auto checkpoint = [](Self self, const nb::bytes& userData) {
        const std::string bytes = self->pipeline.checkpoint({userData.c_str(), userData.size()});
        return nb::bytes{bytes.data(), bytes.size()};
    };
    const auto restore = [](Self self, const nb::bytes& saved) {
        const std::string userData = self->pipeline.restore({saved.c_str(), saved.size()});
        return nb::bytes{userData.data(), userData.size()};
    };
    const auto inputsOf = [](Self self) {
        std::vector<std::string> names;
        for (const PipelineInput& input : self->pipeline.inputs()) names.push_back(input.name);
        return names;
    };
    const auto epochSize = [](Self self, std::string_view reader) { return self->pipeline.readerInfo(reader).samples; };
    nb::class_<Held<Runner>>(module, "Pipeline")
        .def("__init__", make, "graph"_a, "options"_a)
        .def("feed", feed, "batch"_a)
        .def("run", run, "batches"_a)
        .def("checkpoint", checkpoint, "user_data"_a)
        .def("restore", restore, "checkpoint"_a)
        .def("epoch_size", epochSize, "reader"_a)
        .def_prop_ro("inputs", inputsOf)
        .def_prop_ro("batch_size", [](Self self) { return self->pipeline.options().batchSize; });
}

}  // namespace keel::python
