// Training a graph of the user's own.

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

import Keel.ByName.Training;

namespace keel::python {
namespace {

using Path = std::filesystem::path;
using Self = const Held<OwnedTrainer>&;

/// For use without the GIL, while the caller keeps the function alive.
TargetedLoss lossOf(nb::handle build, std::string_view target, int threads, std::string_view options) {
    const auto buildInPython = [build](const TargetedGraph& place) {
        const RetakenGil retaken;
        return nb::cast<Value>(build(TargetedGraph{place}, place.graph.purpose() == Purpose::Training));
    };
    return {{target, threads}, buildInPython, options};
}

nb::dict fieldsOfTraining(const TrainingFootprint& footprint, const DeviceSpec& target) {
    nb::dict fields;
    fields["weights"] = footprint.weights;
    fields["gradients"] = footprint.gradients;
    fields["optimizer"] = footprint.optimizer;
    fields["activations"] = footprint.activations;
    fields["parameters"] = footprint.parameters;
    fields["whole"] = fieldsOf(footprint.whole, target);
    return fields;
}

nb::dict planFootprint(nb::handle build, std::string_view target, int threads, int ranks, std::string_view options) {
    const TargetedLoss loss = withoutGil([&] { return lossOf(build, target, threads, options); });
    return fieldsOfTraining(withoutGil([&] { return loss.footprint(ranks); }),
                            asRank(loss.place.graph.target(), {0, ranks}));
}

void load(Held<OwnedTrainer>* self, nb::handle build, std::string_view device, int threads, std::string_view options,
          const std::optional<Path>& weights, const std::optional<Path>& checkpoint, bool joinsLaunched,
          std::optional<double> timeout) {
    const LoadProgress onProgress = [](std::size_t, std::size_t) { checkInterrupts(); };
    new (self) Held<OwnedTrainer>{withoutGil([&] {
        auto joined = joinsLaunched ? contextOn(device, groupOptionsOf(threads, timeout), true) : nullptr;
        const std::string own{joined ? toString(joined->getDeviceId()) : device};
        return std::make_shared<OwnedTrainer>(lossOf(build, own, threads, options), std::move(joined), weights,
                                              checkpoint, onProgress);
    })};
}

/// From the host, or from the trainer's GPU.
void writeInput(Self self, std::string_view name, const nb::ndarray<nb::ro>& array, bool isForTraining) {
    const bool isOnHost = array.device_type() == nb::device::cpu::value;
    const TensorView given = viewOf(array, isOnHost ? DeviceId::cpu() : self->context->getDeviceId());
    const std::vector<TensorView> views = self->trainer.views(name);
    const TensorView& wanted = isForTraining ? views.front() : views.back();
    require(given.type == wanted.type && given.shape == wanted.shape, "expected '{}' to be {} {}, found {} {}", name,
            toString(wanted.type), toString(wanted.shape), toString(given.type), toString(given.shape));
    withoutGil([&] {
        if (isOnHost) return self->trainer.write(name, std::span{given.as<const std::byte>(), given.bytes()});
        copyInOrder(*self->context, wanted.data, given.data, given.bytes(), nullptr);
    });
}

void readOutput(Self self, std::string_view name,
                const nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>& data) {
    const TensorView tensor = self->trainer.view(name);
    require(data.size() == tensor.bytes(), "'{}' has {} bytes, not {}", name, tensor.bytes(), data.size());
    withoutGil(
        [&] { self->context->download(std::as_writable_bytes(std::span{data.data(), data.size()}), tensor.data); });
}

nb::tuple resultOf(Self self, std::int64_t step) {
    const StepResult result = withoutGil([&] { return self->trainer.result(step); });
    return nb::make_tuple(result.loss, result.gradientNorm, result.learningRate, result.skipped);
}

}  // namespace

void bindTrainers(nb::module_& module) {
    module.def("training_footprint", planFootprint, "build"_a, "target"_a, "threads"_a, "ranks"_a, "options"_a);

    const auto step = [](Self self, std::optional<double> rate) {
        return withoutGil([&] { return self->trainer.step(rate); });
    };
    const auto save = [](Self self, const Path& path, const nb::bytes& notes) {
        const std::string_view text{notes.c_str(), notes.size()};
        withoutGil([&] { self->trainer.save(path, text); });
    };
    const auto saveWeights = [](Self self, const Path& path, bool trainedOnly) {
        withoutGil([&] { self->trainer.saveWeights(path, trainedOnly); });
    };
    nb::class_<Held<OwnedTrainer>>(module, "Trainer")
        .def("__init__", load, "build"_a, "device"_a, "threads"_a, "options"_a, "weights"_a.none(),
             "checkpoint"_a.none(), "launched"_a, "rank_timeout"_a.none())
        .def("write", writeInput, "name"_a, "capsule"_a, "training"_a)
        .def("read", readOutput, "name"_a, "data"_a)
        .def("accumulate", [](Self self) { withoutGil([&] { self->trainer.accumulate(); }); })
        .def("step", step, "learning_rate"_a.none())
        .def("result", resultOf, "step"_a)
        .def("validate", [](Self self) { return withoutGil([&] { return self->trainer.validate(); }); })
        .def("save", save, "path"_a, "notes"_a)
        .def("save_weights", saveWeights, "path"_a, "trained_only"_a)
        .def_prop_ro("steps", [](Self self) { return self->trainer.steps(); })
        .def_prop_ro("notes", [](Self self) { return nb::bytes{self->notes.data(), self->notes.size()}; })
        .def_prop_ro("device", [](Self self) { return toString(self->context->getDeviceId()); })
        .def_prop_ro("footprint",
                     [](Self self) { return fieldsOfTraining(self->trainer.footprint(), self->context->getSpec()); });
}

}  // namespace keel::python
