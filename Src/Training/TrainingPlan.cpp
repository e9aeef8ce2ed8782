// The optimizer's tensors are weights that mirror a parameter's stored parts. So they load and save through the same
// joins, slices and transposes, and a checkpoint knows nothing of how a graph lays its weights out.
module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Compute/Arithmetic.h"
#include "Kernels/Optimizer/Optimizer.h"

module Keel.Training;

import Keel.Operations;
import :OptimizerNodes;
import :TrainingPlan;

namespace keel {
namespace {

using Kind = StoredWeight::Kind;

constexpr std::string_view updatesName = "keel.updates";
constexpr std::string_view lossSumName = "keel.lossSum";

/// Small gradients wait for each other until they are worth a launch.
constexpr std::size_t bytesWorthAccumulating = std::size_t{4} << 20;

std::size_t roomFor(DType type, const TensorShape& shape) {
    return roundUp(TensorView{nullptr, type, shape}.bytes(), bufferAlignment);
}

TensorShape storedShapeOf(const WeightLayout& layout, const WeightOptions& stored, const WeightOptions::Part& part) {
    if (part.slice) return part.slice->shape;
    if (stored.transposed) return {layout.shape[1], part.rows};
    std::vector extents(layout.shape.extents().begin(), layout.shape.extents().end());
    extents.front() = part.rows;
    return TensorShape{extents};
}

Value settingsOf(Graph& graph) {
    return graph.input(settingsName, DType::U8, {sizeof(kernels::StepSettings)});
}

Value sumOfGradients(Graph& graph, const TrainableWeight& parameter) {
    return graph.state("keel.gradient." + parameter.name, DType::F32, parameter.value.shape());
}

Value lossOf(Graph& graph, const LossBuilder& build) {
    const Value loss = build(graph);
    require(isFloating(loss.type()) && loss.shape().elements() == 1, "a loss is one floating number, and this is {} {}",
            toString(loss.type()), toString(loss.shape()));
    return loss.type() == DType::F32 ? loss : cast(loss, DType::F32);
}

class TrainingPlanner {
public:
    TrainingPlanner(const DeviceSpec& target, const TrainerOptions& options) : target_(target), options_(options) {}

    TrainingPlan plan(const LossBuilder& build) && {
        Graph microBatch = addGraph(Purpose::Training);
        const Value loss = lossOf(microBatch, build);
        survey(microBatch);
        microBatch.input(dropoutSeedName, DType::I64, {1});
        microBatch.state(updatesName, DType::I64, {1});
        states_.emplace_back(updatesName);

        std::optional<std::size_t> updateGraph;
        if (options_.accumulates) {
            accumulate(microBatch, loss);
            updateGraph = graphs_.size();
            Graph graph = addGraph(Purpose::Training);
            std::vector<Value> sums;
            for (const TrainableWeight& parameter : parameters_) sums.push_back(sumOfGradients(graph, parameter));
            update(graph, graph.state(lossSumName, DType::F32, {1}), sums);
        } else {
            update(microBatch, loss, gradients(loss, parameterValues(), {.recomputed = options_.recomputed}));
        }

        std::optional<std::size_t> validationGraph;
        if (options_.validates) {
            validationGraph = graphs_.size();
            Graph graph = addGraph(Purpose::Validation);
            graph.output(validationLossName, reshape(lossOf(graph, build), {1}));
            for (const KeptTensor& tensor : graph.keptTensors()) {
                record(tensor.value, tensor.stored, Kind::Frozen);
                layouts_.emplace(tensor.name, tensor.stored);
            }
        }
        requireOneCopyOfEach();

        const Plan plan{graphs_, options_.placement};
        return {plan, divide(plan.footprint()), updateGraph, validationGraph, std::move(stored_), std::move(states_)};
    }

private:
    Graph addGraph(Purpose purpose) { return graphs_.emplace_back(target_, options_.policy, purpose); }

    std::vector<Value> parameterValues() const {
        std::vector<Value> values;
        values.reserve(parameters_.size());
        for (const TrainableWeight& parameter : parameters_) values.push_back(parameter.value);
        return values;
    }

    void record(const Value& value, const WeightOptions& stored, Kind kind) {
        const std::optional<WeightLayout> layout = value.weightLayout();
        if (!layout) return;
        for (const WeightOptions::Part& part : stored.parts) {
            StoredWeight found{kind, storedShapeOf(*layout, stored, part), stored.mean, stored.deviation};
            if (part.derivation) {
                for (const Derivation::Source& source : part.derivation->sources)
                    found.derivedFrom.push_back(source.name);
            }
            Kind& known = stored_.try_emplace(part.name, std::move(found)).first->second.kind;
            known = std::max(known, kind);
        }
    }

    /// Sorts the forward pass's tensors by what training does to them.
    void survey(const Graph& graph) {
        parameters_ = graph.parameters();
        require(!parameters_.empty(), "there is nothing to train: the loss has no weight that is not frozen");
        for (const KeptTensor& tensor : graph.keptTensors()) {
            const std::optional<WeightLayout> layout = tensor.value.weightLayout();
            if (!layout) {
                states_.push_back(tensor.name);
                continue;
            }
            require(layout->type != DType::F16, "weight '{}' is fp16, too narrow for gradients: train in bf16 or fp32",
                    tensor.name);
            const bool isParameter = tensor.value.needsGradient();
            require(!isParameter || !tensor.isUpdated, "weight '{}' is trained, so no node of the loss may update it",
                    tensor.name);
            if (tensor.isUpdated) statistics_.push_back(tensor);
            record(tensor.value, tensor.stored, isParameter || tensor.isUpdated ? Kind::Trained : Kind::Frozen);
            layouts_.emplace(tensor.name, tensor.stored);
        }
    }

    /// Two weights that load the same numbers would drift apart, and only one could be saved.
    void requireOneCopyOfEach() const {
        const auto isTrained = [&](const std::string& name) {
            return stored_.contains(name) && stored_.at(name).kind == Kind::Trained;
        };
        std::multimap<std::string_view, std::pair<std::string_view, const WeightOptions::Part*>> holders;
        for (const auto& [weight, layout] : layouts_) {
            for (const WeightOptions::Part& part : layout.parts) {
                for (const std::string& source : stored_.at(part.name).derivedFrom) {
                    require(!isTrained(source), "weight '{}' is derived as it loads from '{}', which is trained",
                            weight, source);
                }
                if (!isTrained(part.name)) continue;
                for (auto [entry, end] = holders.equal_range(part.name); entry != end; ++entry) {
                    const auto [holder, other] = entry->second;
                    require(part.slice && other->slice && part.slice != other->slice,
                            "weights '{}' and '{}' both hold '{}', which is trained: to tie them, use one weight twice",
                            holder, weight, part.name);
                }
                holders.emplace(part.name, std::pair{std::string_view{weight}, &part});
            }
        }
    }

    /// Each gradient joins its sum as soon as it is whole, so that they are not all held twice.
    void accumulate(Graph& graph, const Value& loss) const {
        const Value settings = settingsOf(graph);
        std::vector<Accumulation> waiting{{loss, graph.state(lossSumName, DType::F32, {1})}};
        std::size_t waitingBytes = 0;
        const auto onGradient = [&](std::size_t index, const Value& gradient) {
            waiting.push_back({gradient, sumOfGradients(graph, parameters_[index])});
            waitingBytes += roomFor(gradient.type(), gradient.shape());
            if (waitingBytes < bytesWorthAccumulating) return;
            addAccumulation(std::exchange(waiting, {}), settings);
            waitingBytes = 0;
        };
        gradients(loss, parameterValues(), {.recomputed = options_.recomputed, .onGradient = onGradient});
        if (!waiting.empty()) addAccumulation(waiting, settings);
    }

    /// A second weight from the same stored tensors. Being the later, it is the one that is saved.
    Value twinOf(Graph& graph, const std::string& name, DType type, const TensorShape& shape, WeightOptions stored) {
        stored.isStatistic = true;
        optimizerWeightBytes_ += roomFor(type, shape);
        return graph.weight(name, type, shape, std::move(stored));
    }

    Value momentOf(Graph& graph, const TrainableWeight& parameter, const std::string& prefix) {
        WeightOptions stored = parameter.stored;
        for (WeightOptions::Part& part : stored.parts) part.name.insert(0, prefix);
        stored.mean = stored.deviation = 0;
        Value moment = twinOf(graph, prefix + parameter.name, DType::F32, parameter.value.shape(), stored);
        record(moment, stored, Kind::Moment);
        return moment;
    }

    Update updateOf(Graph& graph, const TrainableWeight& parameter, const Value& gradient) {
        const TensorShape& shape = parameter.value.shape();
        Update tensors{gradient, graph.weight(parameter.name, parameter.value.type(), shape, parameter.stored)};
        if (parameter.value.type() != DType::F32) {
            tensors.narrowWeight = tensors.weight;
            tensors.weight = twinOf(graph, "keel.master." + parameter.name, DType::F32, shape, parameter.stored);
        }
        if (options_.optimizer.algorithm == Algorithm::AdamW) {
            tensors.firstMoment = momentOf(graph, parameter, "keel.exp_avg.");
            tensors.secondMoment = momentOf(graph, parameter, "keel.exp_avg_sq.");
        } else if (options_.optimizer.momentum != 0) {
            tensors.firstMoment = momentOf(graph, parameter, "keel.momentum_buffer.");
        }
        return tensors;
    }

    void update(Graph& graph, const Value& loss, const std::vector<Value>& gradients) {
        std::vector<Update> updates;
        updates.reserve(gradients.size());
        for (std::size_t i = 0; i < gradients.size(); ++i) {
            updates.push_back(updateOf(graph, parameters_[i], gradients[i]));
        }
        std::vector<Statistic> statistics;
        statistics.reserve(statistics_.size());
        for (const auto& [name, value, stored, isUpdated] : statistics_) {
            statistics.push_back({graph.weight(name, value.type(), value.shape(), stored),
                                  twinOf(graph, "keel.saved." + name, value.type(), value.shape(), stored)});
        }

        const Value outcome =
            addOutcome(options_.optimizer, updates, loss, settingsOf(graph), graph.state(updatesName, DType::I64, {1}));
        addUpdate(options_.optimizer, updates, outcome);
        if (!statistics.empty()) addSettlement(statistics, outcome);
        graph.output(outcomeName, outcome);
    }

    TrainingFootprint divide(const Footprint& whole) const {
        TrainingFootprint parts{.weights = whole.weights - optimizerWeightBytes_,
                                .optimizer = optimizerWeightBytes_ + roomFor(DType::I64, {1}),
                                .whole = whole};
        for (const TrainableWeight& parameter : parameters_) {
            parts.gradients += roomFor(DType::F32, parameter.value.shape());
            parts.parameters += parameter.value.shape().elements();
        }
        // Among the activations, two weights may have one gradient between them.
        if (!options_.accumulates) parts.gradients = std::min(parts.gradients, whole.activations);
        parts.activations = whole.total() - parts.weights - parts.gradients - parts.optimizer;
        parts.whole.pinned += Trainer::keptResults * sizeof(kernels::StepOutcome);
        return parts;
    }

    const DeviceSpec& target_;
    const TrainerOptions& options_;
    std::vector<Graph> graphs_;
    std::vector<TrainableWeight> parameters_;
    std::vector<KeptTensor> statistics_;            ///< Those that the forward pass updates.
    std::map<std::string, WeightOptions> layouts_;  ///< Of the loss's own weights.
    StoredWeightsByName stored_;
    std::vector<std::string> states_;
    std::size_t optimizerWeightBytes_ = 0;
};

}  // namespace

TrainingPlan planTraining(const DeviceSpec& target, const LossBuilder& loss, const TrainerOptions& options) {
    require(loss != nullptr, "a trainer needs a function that builds its loss");
    options.optimizer.check();
    return TrainingPlanner{target, options}.plan(loss);
}

}  // namespace keel
