// Fine-tuning a folder's model on a file.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Python/Bindings.h"

import Keel.ByName;
import Keel.FineTuning;

namespace keel::python {
namespace {

namespace fs = std::filesystem;
using Texts = std::vector<std::string>;

FineTuningOptions optionsOf(Keywords& keywords) {
    FineTuningOptions options{.model = {.context = keywords.take<std::int64_t>("context"),
                                        .sequences = keywords.take<int>("sequences"),
                                        .chunk = keywords.take<std::int64_t>("chunk"),
                                        .passes = keywords.take<int>("accumulate").value_or(0),
                                        .recomputedBlocks = keywords.take<int>("recompute"),
                                        .loraRank = keywords.take<int>("lora").value_or(0),
                                        .loraAlpha = keywords.take<float>("lora_alpha"),
                                        .loraLayers = keywords.take<Texts>("lora_layers").value_or(Texts{}),
                                        .dropout = keywords.take<float>("dropout").value_or(0),
                                        .seed = keywords.take<std::uint64_t>("seed").value_or(0),
                                        .onProgress = [](std::size_t, std::size_t) { checkInterrupts(); }},
                              .budget = keywords.take<std::size_t>("budget"),
                              .steps = keywords.take<std::int64_t>("steps"),
                              .epochs = keywords.take<int>("epochs"),
                              .learningRate = keywords.take<double>("learning_rate"),
                              .warmupSteps = keywords.take<std::int64_t>("warmup"),
                              .chatTemplate = keywords.take<std::string>("chat_template"),
                              .labels = keywords.take<Texts>("labels").value_or(Texts{}),
                              .validationFile = keywords.take<fs::path>("validate"),
                              .validateEvery = keywords.take<std::int64_t>("validate_every"),
                              .saveEvery = keywords.take<std::int64_t>("save_every"),
                              .resume = keywords.take<bool>("resume").value_or(false)};
    if (const auto weights = keywords.take<std::string>("weights")) options.model.setWeights(*weights);
    if (const auto schedule = keywords.take<std::string>("schedule")) options.setSchedule(*schedule);
    if (const auto decay = keywords.take<double>("weight_decay")) options.weightDecay = *decay;
    if (const auto clip = keywords.take<double>("clip")) options.clipNorm = *clip;
    keywords.finish("fine-tuning");
    return options;
}

/// The fields of keel.FineTuningPlan.
nb::dict fieldsOfPlan(const FineTuningPlan& plan, const DeviceSpec& target) {
    const TrainingFootprint& bytes = plan.footprint;
    nb::dict fields;
    fields["weights"] = bytes.weights;
    fields["gradients"] = bytes.gradients;
    fields["optimizer"] = bytes.optimizer;
    fields["activations"] = bytes.activations;
    fields["total"] = bytes.whole.total();
    fields["peak"] = bytes.whole.peak();
    fields["fits"] = bytes.whole.fits(target);
    fields["parameters"] = bytes.parameters;
    fields["context"] = plan.options.context;
    fields["chunk"] = plan.options.chunk;
    fields["recompute"] = plan.options.recomputedBlocks;
    fields["steps"] = plan.steps;
    fields["examples"] = plan.examples;
    fields["labels"] = plan.labels;
    fields["ranks"] = plan.ranks;
    return fields;
}

/// The fields of keel.FineTuningStep, in order.
nb::tuple fieldsOfStep(const StepRecord& record) {
    const auto& [loss, gradientNorm, learningRate, skipped] = record.result;
    return nb::make_tuple(loss, gradientNorm, learningRate, skipped, record.tokens, record.validationLoss);
}

struct Run {
    Run(const ModelSource& source, const fs::path& data, const fs::path& output, std::string_view device,
        const FineTuningOptions& options)
        : context(source.makeContext(device)), tuner(*context, source.files, data, output, options) {}

    /// Another thread may read the history while a step, which has no GIL, adds to it.
    template <class Work>
    auto use(const Work& work) {
        return withoutGil([&] {
            const auto claim = exclusiveUse.claim();
            return work(tuner);
        });
    }

    std::unique_ptr<IExecutionContext> context;
    FineTuner tuner;
    keel::detail::ExclusiveUse exclusiveUse{"this fine-tuner"};
};

void start(Held<Run>* self, const fs::path& model, const fs::path& data, const fs::path& output,
           std::string_view device, const nb::dict& given) {
    Keywords keywords{given};
    const ModelSource source{model, keywords};
    const FineTuningOptions options = optionsOf(keywords);
    new (self) Held<Run>{withoutGil([&] { return std::make_shared<Run>(source, data, output, device, options); })};
}

nb::dict planOf(const fs::path& model, const std::optional<fs::path>& data, std::string_view targetName, int ranks,
                const nb::dict& given) {
    Keywords keywords{given};
    const ModelSource source{model, keywords};
    const FineTuningOptions options = optionsOf(keywords);
    const DeviceSpec target =
        asRank(withoutGil([&] { return describeTarget(targetName, source.threads); }), {0, ranks});
    return fieldsOfPlan(withoutGil([&] { return FineTuner::plan(target, source.files, data, options); }), target);
}

nb::list historyOf(const Held<Run>& self) {
    nb::list steps;
    for (const StepRecord& record : self->use([](FineTuner& tuner) { return tuner.history(); }))
        steps.append(fieldsOfStep(record));
    return steps;
}

}  // namespace

void bindFineTuning(nb::module_& module) {
    module.def("plan_fine_tuning", planOf, "model"_a, "data"_a.none(), "target"_a, "ranks"_a, "options"_a);
    nb::class_<Held<Run>>(module, "FineTuner")
        .def("__init__", start, "model"_a, "data"_a, "output"_a, "device"_a, "options"_a)
        .def("step", [](const Held<Run>& self) { return fieldsOfStep(self->use(std::mem_fn(&FineTuner::step))); })
        .def("request_stop", [](const Held<Run>& self) { self->use(std::mem_fn(&FineTuner::requestStop)); })
        .def_prop_ro("stopping", [](const Held<Run>& self) { return self->use(std::mem_fn(&FineTuner::isStopping)); })
        .def("checkpoint", [](const Held<Run>& self) { self->use(std::mem_fn(&FineTuner::checkpoint)); })
        .def("finish", [](const Held<Run>& self) { self->use(std::mem_fn(&FineTuner::finish)); })
        .def_prop_ro("done", [](const Held<Run>& self) { return self->use(std::mem_fn(&FineTuner::isDone)); })
        .def_prop_ro("warning", [](const Held<Run>& self) { return self->use(std::mem_fn(&FineTuner::warning)); })
        .def_prop_ro("history", historyOf)
        .def_prop_ro("device", [](const Held<Run>& self) { return toString(self->context->getDeviceId()); })
        .def_prop_ro("plan",
                     [](const Held<Run>& self) { return fieldsOfPlan(self->tuner.plan(), self->context->getSpec()); });
}

}  // namespace keel::python
