#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "Common/Format.h"

#include "Cli/Terminal.h"
#include "Cli/Train.h"

namespace keel::cli {
namespace {

using Clock = std::chrono::steady_clock;

/// As a shell reports Ctrl-C.
constexpr int interrupted = 128 + SIGINT;

std::string formatTime(double seconds) {
    const auto whole = static_cast<std::int64_t>(seconds);
    if (whole < 60) return formatted("{}s", whole);
    if (whole < 3600) return formatted("{}m {:02}s", whole / 60, whole % 60);
    return formatted("{}h {:02}m", whole / 3600, whole / 60 % 60);
}

std::string counted(std::int64_t count, const char* noun) {
    return formatted("{} {}{}", count, noun, count == 1 ? "" : "s");
}

/// One line that is redrawn on a terminal, and elsewhere a new one now and then.
class Progress {
public:
    explicit Progress(std::size_t total) : total_(total) {}

    double seconds() const { return std::chrono::duration<double>{latest_ - start_}.count(); }
    double tokensPerSecond() const { return steps_ > 0 ? static_cast<double>(tokens_) / seconds() : 0; }

    void add(std::size_t step, const StepRecord& record) {
        latest_ = Clock::now();
        tokens_ += record.tokens;
        ++steps_;
        if (record.result.skipped)
            printMessage(formatted("step {}: the loss or its gradient is not finite, so no weight changed", step));
        if (record.validationLoss)
            printMessage(formatted("step {}: validation loss {:.4f}", step, *record.validationLoss));

        const double left = seconds() / static_cast<double>(steps_) * static_cast<double>(total_ - step);
        const std::string figures =
            formatted("loss {:.4f}, {:.0f} tokens/s, {} left", record.result.loss, tokensPerSecond(), formatTime(left));
        if (areMessagesToTerminal())
            return line_.draw(formatted("{}/{} {} {}", step, total_, bar(step, total_, 12), figures));
        if (steps_ > 1 && step < total_ && latest_ - printed_ < std::chrono::seconds{10}) return;
        printed_ = latest_;
        printMessage(formatted("step {}/{}: {}", step, total_, figures));
    }

private:
    std::size_t total_;
    std::size_t steps_ = 0;  ///< Since this program started.
    std::int64_t tokens_ = 0;
    Clock::time_point start_ = Clock::now();
    Clock::time_point latest_ = start_;
    Clock::time_point printed_;
    ProgressBar line_{"step"};
};

void introduce(const FineTuner& tuner, const ChosenDevice& device) {
    const FineTuningPlan& plan = tuner.plan();
    printMessage(formatted("training {}; {} on {}", describe(plan), formatBytes(plan.footprint.whole.total()),
                           device.describe()));
    if (plan.options.hasNewHead) {
        constexpr std::size_t shown = 20;
        std::string list;
        for (const std::string& label : std::span{plan.labels}.first(std::min(plan.labels.size(), shown)))
            list.append(list.empty() ? "" : ", ").append(label);
        printMessage(
            formatted("the model gets a new head, for {}{}", list, plan.labels.size() > shown ? " and more" : ""));
    }
    if (const int passes = plan.options.passes; passes % plan.ranks != 0) {
        printMessage(formatted("warning: --accumulate is {}, which {} ranks cannot share evenly, so some will wait",
                               passes, plan.ranks));
    }
    if (!tuner.history().empty()) printMessage(formatted("resuming after step {}", tuner.history().size()));
}

std::vector<RankMemory> memoryOfRanks(IExecutionContext& context, std::size_t plannedBytes) {
    std::vector<RankMemory> all(context.getSpec().rank.count);
    forEachRank(context, [&](IExecutionContext& rank) {
        const RankMemory own{rank.getDeviceId(), plannedBytes, rank.getMemoryUse().deviceBytes,
                             measuredNcclBytes(rank)};
        const auto messages = communicatorOf(rank).exchange(std::as_bytes(std::span{&own, 1}));
        for (std::size_t i = 0; &rank == &context && i < all.size(); ++i)
            std::memcpy(&all[i], messages[i].data(), sizeof own);
    });
    return all;
}

Json resultOf(const FineTuner& tuner) {
    Json result{{"losses", Json::array()}, {"validation", Json::array()}, {"skippedSteps", Json::array()}};
    for (const StepRecord& record : tuner.history()) {
        result["losses"].push_back(record.result.loss);
        const std::size_t step = result["losses"].size();
        if (record.validationLoss) result["validation"].push_back({{"step", step}, {"loss", *record.validationLoss}});
        if (record.result.skipped) result["skippedSteps"].push_back(step);
    }
    result["finished"] = tuner.isDone();
    if (const auto warning = tuner.warning()) result["warning"] = *warning;
    result.update(sizesOf(tuner.plan()));
    return result;
}

}  // namespace

FineTuningOptions trainingOptionsOf(const Arguments& arguments, const DeviceSpec& target) {
    const TrainingArguments& given = arguments.training;
    FineTuningOptions options{.model = {.context = arguments.context,
                                        .sequences = arguments.sequences,
                                        .chunk = arguments.chunk,
                                        .passes = given.accumulate,
                                        .recomputedBlocks = given.recompute,
                                        .loraRank = given.lora,
                                        .loraAlpha = given.loraAlpha,
                                        .loraLayers = given.loraLayers,
                                        .dropout = given.dropout,
                                        .seed = arguments.seed.value_or(0),
                                        .replay = !arguments.noReplay},
                              .steps = given.steps,
                              .epochs = given.epochs,
                              .learningRate = given.learningRate,
                              .warmupSteps = given.warmup,
                              .chatTemplate = chatTemplateOf(arguments),
                              .labels = given.labels,
                              .validateEvery = given.validateEvery,
                              .saveEvery = given.saveEvery,
                              .resume = given.resume};
    if (arguments.weights) options.model.setWeights(*arguments.weights);
    if (arguments.budget) options.budget = Budget{arguments, target}.usable();
    if (given.schedule) options.setSchedule(*given.schedule);
    if (given.weightDecay) options.weightDecay = *given.weightDecay;
    if (given.clip) options.clipNorm = *given.clip;
    if (given.validate) options.validationFile = pathOf(*given.validate);
    return options;
}

Json sizesOf(const FineTuningPlan& plan) {
    const ModelTrainerOptions& options = plan.options;
    Json sizes{{"parameters", plan.footprint.parameters},
               {"context", options.context.value()},
               {"sequences", std::min(options.chunk.value() / options.context.value(), options.examples.value())},
               {"chunk", options.chunk.value()},
               {"accumulate", options.passes},
               {"recomputedBlocks", options.recomputedBlocks.value()}};
    if (plan.ranks > 1) sizes["rankCount"] = plan.ranks;
    if (plan.steps > 0) sizes.update({{"steps", plan.steps}, {"examples", plan.examples}});
    if (!plan.labels.empty()) sizes["labels"] = plan.labels;
    return sizes;
}

std::string describe(const FineTuningPlan& plan) {
    const ModelTrainerOptions& options = plan.options;
    std::string text = formatted("{} parameters", plan.footprint.parameters);
    if (options.loraRank > 0) text += formatted(" of a LoRA of rank {}", options.loraRank);
    if (plan.steps > 0) text += formatted(", {}, {}", counted(plan.examples, "example"), counted(plan.steps, "step"));
    text += formatted(", {}{} tokens a step in examples of up to {}",
                      options.passes > 1 ? formatted("{} x ", options.passes) : "", options.chunk.value(),
                      options.context.value());
    if (options.recomputedBlocks > 0)
        text += formatted(", recomputing {} of the blocks", options.recomputedBlocks.value());
    return text;
}

void train(const Arguments& arguments) {
    const ModelFiles files = filesOf(arguments);
    const std::string& output = arguments.training.output;
    readModel(files);  // It says what of the folder goes unused.
    const ChosenDevice device{arguments};
    FineTuner tuner = withTrainingOptions(arguments, device.context->getSpec(), [&](FineTuningOptions options) {
        return withProgress([&](const LoadProgress& onProgress) {
            options.model.onProgress = onProgress;
            return FineTuner{*device.context, files, inputOf(arguments), output, options};
        });
    });

    std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `tee` that reads the messages, and the save is still to come.
    std::signal(SIGXFSZ, SIG_IGN);  // A limit on files' sizes is then reported, as a full disk is.
    const Interruption fromKeyboard;
    const Interruption fromScheduler{SIGTERM};
    std::optional<Interruption> fromHangUp;
    if (!Interruption::isIgnored(SIGHUP)) fromHangUp.emplace(SIGHUP);  // Under nohup, the run goes on.
    introduce(tuner, device);
    const std::size_t allocationsBefore = device.context->getMemoryUse().allocations;
    Progress progress{static_cast<std::size_t>(tuner.plan().steps)};
    const auto isStopping = [&] {
        if (Interruption::hasHappened()) tuner.requestStop();
        return tuner.isStopping();
    };
    while (!tuner.isDone() && !isStopping()) {
        const StepRecord record = tuner.step();
        progress.add(tuner.history().size(), record);
    }
    const MemoryUse use = device.context->getMemoryUse();
    tuner.isDone() ? tuner.finish() : tuner.checkpoint();
    const std::size_t plannedBytes = tuner.plan().footprint.whole.total();
    const auto ranks =
        tuner.plan().ranks > 1 ? memoryOfRanks(*device.context, plannedBytes) : std::vector<RankMemory>{};

    if (const auto warning = tuner.warning()) printMessage("warning: " + *warning);
    if (!tuner.isDone()) {
        printMessage(formatted("stopped after step {} of {}, and saved; add --resume to go on", tuner.history().size(),
                               tuner.plan().steps));
    }
    if (arguments.json) {
        Json result = resultOf(tuner);
        result.update({{"output", output},
                       {"device", device.name()},
                       {"seconds", progress.seconds()},
                       {"tokensPerSecond", progress.tokensPerSecond()},
                       {"plannedBytes", plannedBytes},
                       {"allocatedBytes", use.deviceBytes},
                       {"allocationsWhileRunning", use.allocations - allocationsBefore}});
        if (!ranks.empty()) result["ranks"] = toJson(ranks);
        printJson(result);
    } else if (tuner.isDone()) {
        printResult(formatted("The loss went from {:.4f} to {:.4f}. The {} is in {}, with log.jsonl and loss.svg.\n",
                              tuner.history().front().result.loss, tuner.history().back().result.loss,
                              arguments.training.lora > 0 ? "adapter" : "model", escapeControls(output)));
    }
    if (tuner.isDone()) return;
    if (isLaterRank()) letFirstRankReport();
    throw ReportedFailure{interrupted};
}

}  // namespace keel::cli
