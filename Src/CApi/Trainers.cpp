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
#include <utility>
#include <variant>
#include <vector>

#include "CApi/Model.h"
#include "CApi/NetworkGraph.h"
#include "CApi/Training.h"

import Keel.ByName.Training;

using namespace keel;
using namespace keel::capi;

struct KeelTrainer : OwnedTrainer {
    using OwnedTrainer::OwnedTrainer;
};

namespace {

int threadsOf(const KeelTraining& given) {
    require(given.threads >= 0 && given.threads <= INT32_MAX, "'threads' is {}", given.threads);
    return static_cast<int>(given.threads);
}

TargetedLoss lossOf(const KeelTraining& given) {
    required(given.build, "build");
    const auto build = [given](const TargetedGraph& place) {
        KeelNetworkGraph graph{place};
        KeelValue loss = 0;
        const KeelStatus status =
            given.build(&graph, place.graph.purpose() == Purpose::Training ? 1 : 0, &loss, given.user);
        require(status == KEEL_OK, "building the loss gave the status {}, and the latest error was: {}", status,
                keelLastError());
        return graph.tensor(loss);
    };
    return {{given.target != nullptr ? given.target : "auto", threadsOf(given)},
            build,
            given.options != nullptr ? given.options : "{}"};
}

std::optional<std::filesystem::path> pathOrNone(const char* path) {
    return path != nullptr ? std::optional<std::filesystem::path>{path} : std::nullopt;
}

void* addressOf(const char* name, const std::vector<TensorView>& views, std::size_t bytes) {
    require(std::ranges::find(views, bytes, &TensorView::bytes) != views.end(), "'{}' has {} bytes, not {}", name,
            views.front().bytes(), bytes);
    return views.front().data;
}

}  // namespace

KeelStatus keelTrainingFootprint(const KeelTraining* training, KeelTrainingFootprint* footprint) {
    return keelTrainingRankFootprint(training, 1, footprint);
}

KeelStatus keelTrainingRankFootprint(const KeelTraining* training, int32_t ranks, KeelTrainingFootprint* footprint) {
    return guarded([&] {
        const TargetedLoss loss = lossOf(readStruct(required(training, "training"), "training"));
        writeStruct(
            footprint, "footprint",
            withFootprint<KeelTrainingFootprint>(loss.footprint(ranks), asRank(loss.place.graph.target(), {0, ranks})));
    });
}

KeelStatus keelTrainerCreate(const KeelTraining* training, KeelTrainer** trainer) {
    return guarded([&] {
        KeelTrainer*& made = handleSlot(trainer, "trainer");
        KeelTraining given = readStruct(required(training, "training"), "training");
        auto joined = given.group != nullptr ? contextOf(given.target, threadsOf(given), given.group) : nullptr;
        const std::string device = joined ? toString(joined->getDeviceId()) : "";
        if (joined) given.target = device.c_str();
        made =
            new KeelTrainer{lossOf(given), std::move(joined), pathOrNone(given.weights), pathOrNone(given.checkpoint)};
    });
}

void keelTrainerDestroy(KeelTrainer* trainer) {
    delete trainer;
}

KeelStatus keelTrainerWrite(KeelTrainer* trainer, const char* name, const void* data, size_t size) {
    return guarded([&] {
        const std::span bytes = arrayOf(static_cast<const std::byte*>(data), size, "data");
        required(trainer, "trainer")->trainer.write(required(name, "name"), bytes);
    });
}

KeelStatus keelTrainerWriteFromDevice(KeelTrainer* trainer, const char* name, const void* data, size_t size,
                                      KeelStream stream) {
    return guarded([&] {
        const std::span bytes = arrayOf(static_cast<const std::byte*>(data), size, "data");
        void* const to = addressOf(name, required(trainer, "trainer")->trainer.views(required(name, "name")), size);
        copyInOrder(*trainer->context, to, bytes.data(), size, stream);
    });
}

KeelStatus keelTrainerRead(KeelTrainer* trainer, const char* name, void* data, size_t size) {
    return guarded([&] {
        const void* const from =
            addressOf(name, {required(trainer, "trainer")->trainer.view(required(name, "name"))}, size);
        trainer->context->download(arrayOf(static_cast<std::byte*>(data), size, "data"), from);
    });
}

KeelStatus keelTrainerAccumulate(KeelTrainer* trainer) {
    return guarded([&] { required(trainer, "trainer")->trainer.accumulate(); });
}

KeelStatus keelTrainerStep(KeelTrainer* trainer, const double* learningRate) {
    return guarded([&] {
        required(trainer, "trainer")
            ->trainer.step(learningRate != nullptr ? std::optional{*learningRate} : std::nullopt);
    });
}

KeelStatus keelTrainerGetSteps(const KeelTrainer* trainer, int64_t* steps) {
    return guarded([&] { *required(steps, "steps") = required(trainer, "trainer")->trainer.steps(); });
}

KeelStatus keelTrainerGetResult(KeelTrainer* trainer, int64_t step, KeelStepResult* result) {
    return guarded([&] {
        const StepResult found = required(trainer, "trainer")->trainer.result(step);
        writeStruct(result, "result",
                    {.loss = found.loss,
                     .gradientNorm = found.gradientNorm,
                     .learningRate = found.learningRate,
                     .skipped = found.skipped ? 1 : 0});
    });
}

KeelStatus keelTrainerValidate(KeelTrainer* trainer, double* loss) {
    return guarded([&] { *required(loss, "loss") = required(trainer, "trainer")->trainer.validate(); });
}

KeelStatus keelTrainerSave(const KeelTrainer* trainer, const char* path, const void* notes, size_t size) {
    return guarded(
        [&] { required(trainer, "trainer")->trainer.save(required(path, "path"), bytesOf(notes, size, "notes")); });
}

KeelStatus keelTrainerSaveWeights(const KeelTrainer* trainer, const char* path, int32_t trainedOnly) {
    return guarded(
        [&] { required(trainer, "trainer")->trainer.saveWeights(required(path, "path"), trainedOnly != 0); });
}

KeelStatus keelTrainerGetNotes(const KeelTrainer* trainer, void** notes, size_t* size) {
    return guarded([&] {
        const ArraySlot result{notes, size, "notes"};
        result.fill(required(trainer, "trainer")->notes);
    });
}
