module;

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Formats/Support/Choices.h"
#include "Formats/Support/JsonFile.h"

module Keel.ByName.Training;

import Keel.ByName;
import Keel.Formats;
import Keel.Ranks;
import Keel.Training;

namespace keel {
namespace {

constexpr formats::Choices<Algorithm, 2> algorithms{{{"adamw", Algorithm::AdamW}, {"sgd", Algorithm::Sgd}}};
constexpr formats::Choices<Schedule, 3> schedules{
    {{"constant", Schedule::Constant}, {"linear", Schedule::Linear}, {"cosine", Schedule::Cosine}}};

/// Notes which options are read, so that the others can be refused.
class OptionReader {
public:
    explicit OptionReader(std::string_view text) : all_(formats::parseJson(text, "the trainer's options")) {}

    JsonValue operator[](std::string_view key) { return all_.optional(*keysRead_.insert(key).first); }
    double number(std::string_view key, double fallback) { return (*this)[key].number(-INFINITY, INFINITY, fallback); }

    /// One text is a list of one.
    std::vector<std::string> texts(std::string_view key) {
        const JsonValue list = (*this)[key];
        if (!list.exists()) return {};
        if (list.isText()) return {std::string{list.text()}};
        std::vector<std::string> found;
        for (const JsonValue& element : list.elements()) found.emplace_back(element.text());
        return found;
    }

    void requireAllRead() const {
        for (const auto& [key, value] : all_.members()) {
            require(keysRead_.contains(key), "a trainer has no option '{}'", key);
        }
    }

private:
    JsonValue all_;
    std::set<std::string_view> keysRead_;
};

/// Stored names with a shell's wildcards.
class Patterns {
public:
    Patterns() = default;
    explicit Patterns(std::vector<std::string> all) : all_(std::move(all)), unmatched_(all_.begin(), all_.end()) {}

    bool match(std::string_view name) {
        bool found = false;
        for (const std::string& pattern : all_) {
            if (fnmatch(pattern.c_str(), std::string{name}.c_str(), 0) != 0) continue;
            unmatched_.erase(pattern);
            found = true;
        }
        return found;
    }

    void requireAllMatched(std::string_view option) const {
        if (!unmatched_.empty()) refuse("the option '{}': no weight's name matches '{}'", option, *unmatched_.begin());
    }

private:
    std::vector<std::string> all_;
    std::set<std::string> unmatched_;
};

Optimizer optimizerOf(OptionReader& given) {
    const Optimizer usual;
    return {.algorithm = formats::choose(given["optimizer"], "adamw", algorithms),
            .learningRate = given.number("learning_rate", usual.learningRate),
            .weightDecay = given.number("weight_decay", usual.weightDecay),
            .decaysVectors = given["decays_vectors"].boolean(usual.decaysVectors),
            .clipNorm = given["clip_norm"].exists() ? std::optional{given.number("clip_norm", 0)} : std::nullopt,
            .beta1 = given.number("beta1", usual.beta1),
            .beta2 = given.number("beta2", usual.beta2),
            .epsilon = given.number("epsilon", usual.epsilon),
            .momentum = given.number("momentum", usual.momentum),
            .schedule = formats::choose(given["schedule"], "constant", schedules),
            .warmupSteps = given["warmup_steps"].integer(0, INT64_MAX, 0),
            .totalSteps = given["total_steps"].integer(0, INT64_MAX, 0)};
}

/// The arguments of a Trainer, which refer to this object.
class Recipe {
public:
    explicit Recipe(const TargetedLoss& loss) try : loss_(loss) {
        OptionReader given{loss.options};
        options.optimizer = optimizerOf(given);
        options.accumulates = given["accumulates"].boolean(false);
        options.validates = given["validates"].boolean(false);
        options.recomputed = given.texts("recomputed");
        options.seed = given["seed"].exists() ? given["seed"].bits() : 0;
        options.policy = [this](std::string_view name) { return policyFor(name); };
        options.isNew = [this](std::string_view name) { return new_.match(name); };
        frozen_ = Patterns{given.texts("frozen")};
        new_ = Patterns{given.texts("new")};
        adapted_ = Patterns{given.texts("lora")};
        for (const char* const key : {"lora_rank", "lora_alpha", "lora_dropout"}) {
            require(!given[key].exists() || !given.texts("lora").empty(), "the option '{}' needs 'lora'", key);
        }
        lora_ = {static_cast<int>(given["lora_rank"].integer(1, INT32_MAX, lora_.rank)),
                 static_cast<float>(given.number("lora_alpha", lora_.alpha)),
                 static_cast<float>(given.number("lora_dropout", lora_.dropout))};
        given.requireAllRead();
    } catch (const std::runtime_error& error) {
        throw std::invalid_argument(error.what());
    }
    Recipe(const Recipe&) = delete;
    Recipe& operator=(const Recipe&) = delete;
    ~Recipe() = default;

    Value operator()(Graph& graph) const {
        TargetedGraph place = loss_.place;
        place.graph = graph;
        Value loss = loss_.build(place);
        frozen_.requireAllMatched("frozen");
        adapted_.requireAllMatched("lora");
        return loss;
    }

    TrainerOptions options;

private:
    ParameterPolicy policyFor(std::string_view name) {
        if (name.find(".lora_") != std::string_view::npos) return {};
        return {.frozen = frozen_.match(name), .lora = adapted_.match(name) ? std::optional{lora_} : std::nullopt};
    }

    const TargetedLoss& loss_;
    Patterns frozen_;
    Patterns new_;
    Patterns adapted_;
    Lora lora_;
};

Trainer makeTrainer(IExecutionContext& context, const TargetedLoss& loss,
                    const std::optional<std::filesystem::path>& weights,
                    const std::optional<std::filesystem::path>& checkpoint, const LoadProgress& onProgress,
                    std::string& notes) {
    require(context.getSpec().rank.isAlone() || communicatorOf(context).ownedRanks().empty(),
            "each rank of a trainer has inputs of its own, so give each a process: start them with mpirun or srun");
    Recipe recipe{loss};
    const std::optional<TrainingCheckpoint> resumed{checkpoint};
    if (resumed) notes = resumed->notes();
    recipe.options.network.onProgress = onProgress;
    return {context, std::cref(recipe), weights ? Weights{SafeTensors{*weights}} : Weights{RandomWeights{}},
            recipe.options, resumed};
}

}  // namespace

TrainingFootprint TargetedLoss::footprint(int ranks) const {
    Recipe recipe{*this};
    return Trainer::footprint(asRank(place.graph.target(), {0, ranks}), std::cref(recipe), recipe.options);
}

OwnedTrainer::OwnedTrainer(const TargetedLoss& loss, std::unique_ptr<IExecutionContext> joined,
                           const std::optional<std::filesystem::path>& weights,
                           const std::optional<std::filesystem::path>& checkpoint, const LoadProgress& onProgress)
    : context(joined ? std::move(joined) : contextFor(loss.place)),
      trainer(makeTrainer(*context, loss, weights, checkpoint, onProgress, notes)) {}

}  // namespace keel
