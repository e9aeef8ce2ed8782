// The command that states a model's memory.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"

#include "Cli/Commands.h"
#include "Cli/Running.h"
#include "Cli/Train.h"

namespace keel::cli {
namespace {

std::vector<DeviceSpec> devicesOf(const Arguments& arguments) {
    if (arguments.target == "cpu") return {describeDevice(DeviceId::cpu(), arguments.threads)};
    if (arguments.target) return {DeviceSpec::named(*arguments.target)};
    if (arguments.device == "auto") return {describeDevice(listDevices().devices.front(), arguments.threads)};
    // The CPU ranks of one process share its cores.
    const auto count = static_cast<int>(1 + std::ranges::count(arguments.device, ','));
    const int threads = arguments.threads != 0 ? arguments.threads
                                               : std::max(describeDevice(DeviceId::cpu()).multiprocessors / count, 1);
    std::vector<DeviceSpec> devices;
    std::istringstream list{arguments.device};
    for (std::string name; std::getline(list, name, ',');)
        devices.push_back(describeDevice(DeviceId::parse(name), threads));
    return devices;
}

/// One for each rank: those of a list of devices, or else `count` that are alike.
std::vector<DeviceSpec> targetsOf(const Arguments& arguments, int count) {
    std::vector<DeviceSpec> targets = devicesOf(arguments);
    if (targets.size() == 1) targets = std::vector(count, targets.front());
    for (int index = 0; DeviceSpec& target : targets) target.rank = {index++, static_cast<int>(targets.size())};
    return targets;
}

/// The first rank's.
DeviceSpec targetOf(const Arguments& arguments) {
    return targetsOf(arguments, std::max(arguments.ranks.value_or(1), 1)).front();
}

int countRanks(const Arguments& arguments, const ModelConfig& model) {
    if (arguments.ranks != 0) return arguments.ranks.value_or(1);
    const DeviceSpec card = targetOf(arguments);
    if (const auto fewest = Generator::fewestRanks(card, model, generatorOptionsOf(arguments))) return *fewest;
    throw std::runtime_error(
        formatted("it does not fit on even 64 ranks of {} (see --sequences, --context, --cache-tokens and --weights)",
                  card.name));
}

std::int64_t fitContext(const Arguments& arguments, const DeviceSpec& target, const ModelConfig& model) {
    const Budget budget{arguments, target};
    GeneratorOptions options = generatorOptionsOf(arguments);
    if (const auto context = Generator::longestContext(target, model, budget.usable(), options)) return *context;
    options.context = 1;
    throw std::runtime_error(formatted("no context fits in {}: even one token takes {}{}", formatBytes(budget.whole),
                                       formatBytes(Generator::footprint(target, model, options).peak()),
                                       budget.describeHeadroom()));
}

/// A model's memory, and the sizes that it was planned for.
struct Planned {
    Footprint bytes;
    DType type;
    Json sizes;
    std::string description;
};

/// What one more snapshot would add.
std::size_t recurrentStateBytes(const DeviceSpec& target, const ModelConfig& model, GeneratorOptions options) {
    options.draft.reset();
    options.snapshots = 0;
    const std::size_t without = Generator::footprint(target, model, options).state;
    options.snapshots = 1;
    return Generator::footprint(target, model, options).state - without;
}

Planned plan(const Arguments& arguments, const DeviceSpec& target, const ModelConfig& model,
             std::optional<std::int64_t> fittedContext) {
    if (model.generatesByDefault()) {
        GeneratorOptions options = generatorOptionsOf(arguments);
        if (fittedContext) options.context = fittedContext;
        options = Generator::resolve(target, model, options);
        return {Generator::footprint(target, model, options),
                options.type.value(),
                {{"context", options.context.value()}, {"sequences", options.sequences}},
                formatted("{} x {} tokens{}", options.sequences, options.context.value(),
                          arguments.budget ? ", the longest context that fits the budget" : "")};
    }
    if (arguments.budget)
        throw std::runtime_error("--budget finds a context for a model that generates text; this is an encoder");
    if (arguments.cache || arguments.cacheTokens || arguments.snapshots || arguments.speculate || arguments.draft)
        throw std::runtime_error(
            "--cache, --cache-tokens, --snapshots, --speculate and --draft are for a model that generates text; "
            "this is an encoder");
    if (model.spec().imageEncoder) {
        const ImageClassifierOptions given = imageOptionsOf(arguments);
        const ImageEncoderOptions options = ImageEncoder::resolve(target, model, given.model);
        return {ImageClassifier::footprint(target, model, given),
                options.type.value(),
                {{"sequences", options.batch.value()}},
                formatted("{} images at a time", options.batch.value())};
    }
    const TextEncoderOptions options = TextEncoder::resolve(target, model, textOptionsOf(arguments));
    return {TextEncoder::footprint(target, model, options),
            options.type.value(),
            {{"context", options.context.value()}, {"chunk", options.chunk.value()}},
            formatted("{} tokens at a time, in texts of up to {}", options.chunk.value(), options.context.value())};
}

/// One of the parts that add up to a total.
struct Part {
    const char* key;
    const char* label;
    std::size_t bytes;
    std::string note;  ///< If there is one, the row only explains the one above it.
};

std::vector<Part> partsOfState(const Arguments& arguments, const DeviceSpec& target, const ModelConfig& model,
                               const Footprint& bytes) {
    if (!model.generatesByDefault()) return {{"state", "state", bytes.state}};
    if (!model.spec().decoder.value().isRecurrent) return {{"state", "KV cache", bytes.state}};
    const GeneratorOptions options = Generator::resolve(target, model, generatorOptionsOf(arguments));
    return {{"state", "cache, states", bytes.state},
            {"recurrentState", "  each state", recurrentStateBytes(target, model, options),
             formatted("of recurrent layers: {} running{}, and --snapshots {}", options.sequences,
                       options.speculativeTokens > 0 ? ", one for each guess" : "", options.snapshots.value())}};
}

/// What one rank of several takes.
struct Share {
    std::size_t needed() const { return bytes.peak() + driverShare(target) + ncclShare(target); }
    std::int64_t spare() const { return static_cast<std::int64_t>(target.memoryBytes - needed()); }

    DeviceSpec target;
    Footprint bytes;
};

void addShares(const std::vector<Share>& shares, Json& result, std::string& table) {
    constexpr auto row = "  {:<6}{:>12}{:>12}{:>12}{:>12}{}\n";
    table += '\n' + formatted(row, "rank", "weights", "state", "total", "peak", "");
    for (const auto& [target, bytes] : shares) {
        result["ranks"].push_back({{"target", target.name},
                                   {"weights", bytes.weights},
                                   {"state", bytes.state},
                                   {"total", bytes.total()},
                                   {"peak", bytes.peak()},
                                   {"driver", driverShare(target)},
                                   {"nccl", ncclShare(target)},
                                   {"fits", bytes.fits(target)}});
        table += formatted(row, target.rank.index, formatBytes(bytes.weights), formatBytes(bytes.state),
                           formatBytes(bytes.total()), formatBytes(bytes.peak()),
                           bytes.fits(target) ? "" : "  does not fit");
    }
}

/// `stored` says how the folder is quantized, if it is.
void print(const Arguments& arguments, const DeviceSpec& target, const std::string& stored, const Planned& planned,
           const std::vector<Part>& parts, const std::vector<Share>& shares = {}) {
    const Footprint& bytes = planned.bytes;
    const std::string format =
        arguments.weights.value_or(std::string{stored.empty() ? toString(planned.type) : "stored"});
    Json result{{"target", target.name}, {"type", toString(planned.type)}, {"weightFormat", format}};
    result.update(planned.sizes);
    std::string weights = format;
    if (!stored.empty()) {
        result["storedQuantization"] = stored;
        weights = arguments.weights ? formatted("{} from {}", format, stored) : formatted("{} as stored", stored);
    }
    const auto [index, count] = target.rank;
    std::string table = formatted("{} on {}{}: {}\n", weights, count > 1 ? formatted("{} x ", count) : "", target.name,
                                  planned.description);
    if (!shares.empty()) table += formatted("rank {}, which has the least to spare:\n", index);
    const auto addRow = [&](const char* key, const char* label, std::size_t size, const char* note = nullptr) {
        result[key] = size;
        table += formatted("  {:<13}{:>10}  {}", label, formatBytes(size),
                           note != nullptr ? note : bar(size, bytes.total(), 40));
        table.erase(table.find_last_not_of(' ') + 1) += '\n';
    };
    for (const Part& part : parts)
        addRow(part.key, part.label, part.bytes, part.note.empty() ? nullptr : part.note.c_str());
    addRow("total", "total", bytes.total(), "");
    addRow("loadStaging", "load staging", bytes.loadStaging, "only while loading");
    if (bytes.images > 0) addRow("images", "images", bytes.images, "at most");
    addRow("peak", "peak", bytes.peak(), "");
    addRow("pinned", "pinned", bytes.pinned, "host memory");
    if (bytes.hostImages > 0) addRow("hostImages", "images", bytes.hostImages, "host memory, at most");
    addRow("driver", "driver", driverShare(target), "an estimate");
    if (count > 1) addRow("nccl", "NCCL", ncclShare(target), "an estimate");
    const std::size_t needed = Share{target, bytes}.needed();
    const bool fits = bytes.fits(target);
    const std::string verdict = fits ? formatted("fits, with {} to spare", formatBytes(target.memoryBytes - needed))
                                     : formatted("does not fit: it needs {} more than this device has",
                                                 formatBytes(needed - target.memoryBytes));
    addRow("capacity", "capacity", target.memoryBytes, verdict.c_str());
    result["fits"] = fits;
    if (!shares.empty()) addShares(shares, result, table);
    arguments.json ? printJson(result) : printResult(table);
}

/// Each further rank takes more of the optimizer off the others.
int fewestToTrain(const std::function<bool(int)>& fitsOn) {
    if (fitsOn(1)) return 1;
    int enough = 64;
    if (!fitsOn(enough))
        throw std::runtime_error(
            "it does not fit on even 64 ranks, each of which has all the weights (see --lora, --weights and --chunk)");
    for (int tooFew = 1; tooFew + 1 < enough;) {
        const int middle = (tooFew + enough) / 2;
        (fitsOn(middle) ? enough : tooFew) = middle;
    }
    return enough;
}

void footprintOfTraining(const Arguments& arguments) {
    const ModelFiles files = filesOf(arguments);
    DeviceSpec target = targetOf(arguments);
    const auto data = arguments.file.empty() ? std::nullopt : std::optional{inputOf(arguments)};
    const auto planOn = [&](int ranks) {
        target.rank.count = ranks;
        return withTrainingOptions(arguments, target, [&](const FineTuningOptions& options) {
            return FineTuner::plan(target, files, data, options);
        });
    };
    const auto fitsOn = [&](int ranks) { return planOn(ranks).footprint.whole.fits(target); };
    const FineTuningPlan run = planOn(arguments.ranks == 0 ? fewestToTrain(fitsOn) : target.rank.count);
    checkModel(files, {.takesText = false});
    const TrainingFootprint& bytes = run.footprint;
    Planned planned{bytes.whole, run.options.type.value(), sizesOf(run), describe(run)};
    if (run.ranks > 1) planned.description += "\neach rank:";
    print(arguments, target, ModelConfig::read(files).storedQuantization(), planned,
          {{"weights", "weights", bytes.weights},
           {"gradients", "gradients", bytes.gradients},
           {"optimizer", "optimizer", bytes.optimizer},
           {"activations", "activations", bytes.activations}});
}

}  // namespace

void footprint(const Arguments& arguments) {
    if (arguments.train) return footprintOfTraining(arguments);
    const ModelFiles files = filesOf(arguments);
    const ModelConfig model = readModel(files);
    const std::vector<DeviceSpec> targets = targetsOf(arguments, countRanks(arguments, model));
    std::optional<std::int64_t> context;
    if (arguments.budget && model.generatesByDefault()) context = fitContext(arguments, targets.front(), model);
    std::vector<Share> shares;
    if (targets.size() > 1) {
        for (const DeviceSpec& rank : targets) shares.push_back({rank, plan(arguments, rank, model, context).bytes});
    }
    const DeviceSpec target = shares.empty() ? targets.front() : std::ranges::min(shares, {}, &Share::spare).target;
    Planned planned = plan(arguments, target, model, context);
    if (!model.spec().omitted.empty()) planned.sizes["omitted"] = model.spec().omitted;
    checkModel(files);
    if (arguments.draft) checkModel(findModelFolder(*arguments.draft), {.takesText = false});
    const Footprint& bytes = planned.bytes;
    std::vector<Part> parts{{"weights", "weights", bytes.weights},
                            {"activations", "activations", bytes.activations},
                            {"scratch", "scratch", bytes.scratch},
                            {"workspace", "workspace", bytes.workspace}};
    const std::vector<Part> state = partsOfState(arguments, target, model, bytes);
    parts.insert(parts.begin() + 1, state.begin(), state.end());
    print(arguments, target, model.storedQuantization(), planned, parts, shares);
}

}  // namespace keel::cli
