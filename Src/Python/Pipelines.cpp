// Data pipelines: their graphs, running them, and the arrays that go in and come out.

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/variant.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <variant>
#include <vector>

#include "Keel/Kernel.h"

#include "Python/Bindings.h"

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
    const auto found = std::ranges::find(everyDType, name, [](DType type) { return toString(type); });
    require(found != everyDType.end(), "Keel has no type of element called '{}'", name);
    return detail::codeOfType(*found);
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

/// Where the copies of a pipeline's outputs live. They share it, so it may outlast the pipeline.
struct Store {
    explicit Store(DeviceId device) : context(makeContext(device, 1)) {}

    std::mutex mutex;
    std::unique_ptr<IExecutionContext> context;
};

/// An output in memory of its own. The pipeline's few buffers are soon reused, and DLPack cannot say when a consumer's
/// stream has finished with one.
struct Batch {
    std::shared_ptr<Store> store;
    Buffer buffer;
    TensorListView view;
};

/// Keeps a pipeline's queue as full as its inputs allow.
class Runner {
public:
    Runner(const PipelineGraph& graph, const PipelineOptions& options) : pipeline(graph, options) {}

    std::vector<std::shared_ptr<Batch>> run() {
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

/// nanobind takes the capsule over, and Keel judges what it describes.
TensorView viewOf(const nb::ndarray<nb::ro>& array, DeviceId expected) {
    const DLTensor tensor{.data = const_cast<void*>(array.data()),
                          .device = {static_cast<DLDeviceType>(array.device_type()), array.device_id()},
                          .ndim = static_cast<std::int32_t>(array.ndim()),
                          .dtype = std::bit_cast<DLDataType>(array.dtype()),
                          .shape = const_cast<std::int64_t*>(array.shape_ptr()),
                          .strides = const_cast<std::int64_t*>(array.stride_ptr())};
    return fromDLPack(DLManagedTensor{tensor}, expected);
}

/// The arrays are the samples, or if `isStacked`, one array has them along its first axis.
void feed(const Held<Runner>& runner, std::string_view input, const std::vector<nb::ndarray<nb::ro>>& arrays,
          bool isStacked, const std::string& layout) {
    const PipelineOptions& options = runner->pipeline.options();
    require(!arrays.empty(), "the batch for '{}' has no samples", input);
    const bool onGpu = arrays.front().device_type() == kDLCUDA;
    std::vector<void*> addresses;
    std::vector<TensorShape> shapes;
    const DType type = viewOf(arrays.front(), onGpu ? options.device : DeviceId::cpu()).type;
    for (const auto& array : arrays) {
        const TensorView view = viewOf(array, onGpu ? options.device : DeviceId::cpu());
        require(view.type == type, "the batch for '{}' mixes {} and {}", input, toString(type), toString(view.type));
        addresses.push_back(view.data);
        shapes.push_back(view.shape);
    }
    TensorListView batch{addresses, type, shapes, isStacked ? "" : layout};
    if (isStacked) {
        const TensorShape& whole = shapes.front();
        require(whole.rank() > 0 && whole[0] <= options.batchSize,
                "the batch for '{}' has the shape {}; its first axis must have up to {} samples", input,
                toString(whole), options.batchSize);
        const TensorShape sample{whole.extents().subspan(1)};
        batch = {addresses.front(), type, TensorListShape::uniform(whole[0], sample), layout};
    }
    withoutGil([&] { runner->pipeline.feed(input, batch, {.from = {.onGpu = onGpu}, .borrow = false}); });
}

/// One sample, or else all of them along a new first axis.
TensorView partOf(const Batch& batch, std::optional<std::size_t> sample) {
    const TensorListView& view = batch.view;
    if (sample) {
        require(*sample < view.size(), "there is no sample {}: the batch has {}", *sample, view.size());
        return view[*sample];
    }
    require(view.shape().isUniform(), "the batch's samples differ in shape, so take them one at a time");
    std::vector<std::int64_t> extents{static_cast<std::int64_t>(view.size())};
    for (int axis = 0; axis < view.shape().rank(); ++axis) extents.push_back(view.shape()[0][axis]);
    return {batch.buffer.data(), view.type(), TensorShape{extents}};
}

/// An object with __dlpack__, which keeps the batch alive.
nb::ndarray<nb::array_api> lend(const Held<Batch>& batch, std::optional<std::size_t> sample) {
    DLManagedTensor* const managed = toLegacyDLPack(partOf(*batch, sample), batch->store->context->getDeviceId());
    const std::unique_ptr<DLManagedTensor, void (*)(DLManagedTensor*)> description{managed, managed->deleter};
    const DLTensor& tensor = managed->dl_tensor;
    const std::vector<std::size_t> shape(tensor.shape, tensor.shape + tensor.ndim);
    return {tensor.data,
            shape.size(),
            shape.data(),
            nb::find(batch),
            nullptr,
            std::bit_cast<nb::dlpack::dtype>(tensor.dtype),
            tensor.device.device_type,
            tensor.device.device_id};
}

nb::bytearray download(const Held<Batch>& batch, std::optional<std::size_t> sample) {
    const TensorView view = partOf(*batch, sample);
    nb::bytearray bytes{nullptr, view.bytes()};
    const std::span to{static_cast<std::byte*>(bytes.data()), bytes.size()};
    withoutGil([&] {
        const std::lock_guard lock{batch->store->mutex};
        batch->store->context->download(to, view.data);
    });
    return bytes;
}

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

void bindBatch(nb::module_& module) {
    using Self = const Held<Batch>&;
    const auto shapeOf = [](Self self, std::optional<std::size_t> sample) {
        const TensorShape shape = partOf(*self, sample).shape;
        return std::vector(shape.extents().begin(), shape.extents().end());
    };
    nb::class_<Held<Batch>>(module, "Batch")
        .def("shape", shapeOf, "sample"_a.none())
        .def("lend", lend, "sample"_a.none())
        .def("download", download, "sample"_a.none())
        .def_prop_ro("size", [](Self self) { return self->view.size(); })
        .def_prop_ro("type", [](Self self) { return toString(self->view.type()); })
        .def_prop_ro("layout", [](Self self) { return self->view.layout(); })
        .def_prop_ro("device", [](Self self) { return toString(self->store->context->getDeviceId()); });
}

}  // namespace

void bindPipelines(nb::module_& module) {
    bindGraph(module);
    bindBatch(module);
    module.attr("DLPACK_CPU") = int{kDLCPU};
    module.attr("DLPACK_CUDA") = int{kDLCUDA};

    using Self = const Held<Runner>&;
    const auto make = [](Held<Runner>* self, const SerializedPipeline& given, const nb::dict& options) {
        // Another thread may go on adding to the graph.
        const SerializedPipeline own{given.graph, optionsOf(given.options, options)};
        new (self) Held<Runner>{withoutGil([&] { return std::make_shared<Runner>(own.graph, own.options); })};
    };
    const auto run = [](Self self) {
        nb::list batches;
        for (auto& batch : withoutGil([&] { return self->run(); })) batches.append(Held<Batch>{std::move(batch)});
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
        .def("feed", feed, "input"_a, "arrays"_a, "is_stacked"_a, "layout"_a)
        .def("run", run)
        .def("checkpoint", checkpoint, "user_data"_a)
        .def("restore", restore, "checkpoint"_a)
        .def("epoch_size", epochSize, "reader"_a)
        .def_prop_ro("inputs", inputsOf)
        .def_prop_ro("batch_size", [](Self self) { return self->pipeline.options().batchSize; });
}

}  // namespace keel::python
