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
import :Bucket;
import :DataParallel;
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

std::vector<std::string> momentPrefixesOf(const Optimizer& optimizer) {
    if (optimizer.algorithm == Algorithm::AdamW) return {"keel.exp_avg.", "keel.exp_avg_sq."};
    if (optimizer.momentum != 0) return {"keel.momentum_buffer."};
    return {};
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
            for (const auto& [index, shape] : sumShapes_) sums.push_back(sumOfGradients(graph, index, shape));
            update(graph, graph.state(lossSumName, DType::F32, {1}), sums);
        } else if (isAlone()) {
            update(microBatch, loss, gradients(loss, parameterValues(), {.recomputed = options_.recomputed}));
        } else {
            std::vector<Value> shares;
            backward(loss, [&](std::size_t /*index*/, const Value& share) { shares.push_back(share); });
            update(microBatch, loss, shares);
        }

        std::optional<std::size_t> validationGraph;
        if (options_.validates) {
            validationGraph = graphs_.size();
            Graph graph = addGraph(Purpose::Validation);
            graph.output(validationLossName, meanOverRanks(reshape(lossOf(graph, build), {1})));
            for (const KeptTensor& tensor : graph.keptTensors()) {
                record(tensor.value, tensor.stored, Kind::Frozen);
                layouts_.emplace(tensor.name, tensor.stored);
            }
        }
        requireOneCopyOfEach();

        const Plan plan{graphs_, options_.placement};
        return {plan,
                divide(plan.footprint()),
                updateGraph,
                validationGraph,
                std::move(stored_),
                std::move(states_),
                momentPrefixes_,
                buckets_};
    }

private:
    bool isAlone() const { return target_.rank.isAlone(); }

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

    /// `onGradient` gets each parameter's gradient, or on several ranks a share of each bucket's.
    void backward(const Value& loss, const std::function<void(std::size_t, const Value&)>& onGradient) {
        if (isAlone()) {
            gradients(loss, parameterValues(), {.recomputed = options_.recomputed, .onGradient = onGradient});
            return;
        }
        std::size_t next = 0;
        buckets_ = reduceGradients(loss, parameters_, options_, [&](const Value& share) { onGradient(next++, share); });
    }

    Value sumOfGradients(Graph& graph, std::size_t index, const TensorShape& shape) const {
        const std::string name = isAlone() ? parameters_[index].name : nameOfShare("", index);
        return graph.state("keel.gradient." + name, DType::F32, shape);
    }

    /// Each gradient joins its sum as soon as it is whole, so that they are not all held twice.
    void accumulate(Graph& graph, const Value& loss) {
        const Value settings = settingsOf(graph);
        std::vector<Accumulation> waiting{{loss, graph.state(lossSumName, DType::F32, {1})}};
        std::size_t waitingBytes = 0;
        backward(loss, [&](std::size_t index, const Value& gradient) {
            sumShapes_.emplace(index, gradient.shape());
            waiting.push_back({gradient, sumOfGradients(graph, index, gradient.shape())});
            waitingBytes += roomFor(gradient.type(), gradient.shape());
            if (waitingBytes < bytesWorthAccumulating) return;
            addAccumulation(std::exchange(waiting, {}), settings);
            waitingBytes = 0;
        });
        if (!waiting.empty()) addAccumulation(waiting, settings);
    }

    /// A second weight from the same stored tensors. Being the later, it is the one that is saved.
    Value twinOf(Graph& graph, const std::string& name, DType type, const TensorShape& shape, WeightOptions stored) {
        stored.isStatistic = true;
        optimizerWeightBytes_ += roomFor(type, shape);
        return graph.weight(name, type, shape, std::move(stored));
    }

    /// Returns how the moment is stored.
    WeightOptions recordMoment(const TrainableWeight& parameter, const std::string& prefix) {
        WeightOptions stored = parameter.stored;
        for (WeightOptions::Part& part : stored.parts) part.name.insert(0, prefix);
        stored.mean = stored.deviation = 0;
        record(parameter.value, stored, Kind::Moment);
        return stored;
    }

    void addMoments(Update& tensors, const std::function<Value(const std::string& prefix)>& declare) const {
        if (!momentPrefixes_.empty()) tensors.firstMoment = declare(momentPrefixes_[0]);
        if (momentPrefixes_.size() > 1) tensors.secondMoment = declare(momentPrefixes_[1]);
    }

    std::vector<Update> updatesOfParameters(Graph& graph, const std::vector<Value>& gradients) {
        std::vector<Update> updates;
        for (const TrainableWeight& parameter : parameters_) {
            const auto& [name, value, stored] = parameter;
            Update tensors{gradients[updates.size()], graph.weight(name, value.type(), value.shape(), stored)};
            if (value.type() != DType::F32) {
                tensors.narrowWeight = tensors.weight;
                tensors.weight = twinOf(graph, "keel.master." + name, DType::F32, value.shape(), stored);
            }
            addMoments(tensors, [&](const std::string& prefix) {
                return twinOf(graph, prefix + name, DType::F32, value.shape(), recordMoment(parameter, prefix));
            });
            updates.push_back(tensors);
        }
        return updates;
    }

    std::vector<Update> updatesOfShares(Graph& graph, const std::vector<Value>& gradients) {
        for (const TrainableWeight& parameter : parameters_) {
            for (const std::string& prefix : momentPrefixes_) recordMoment(parameter, prefix);
        }
        std::vector<Update> updates;
        for (const Value& gradient : gradients) {
            const auto declare = [&, bucket = updates.size()](const std::string& prefix) {
                return twinOf(graph, nameOfShare(prefix, bucket), DType::F32, gradient.shape(), {});
            };
            addMoments(updates.emplace_back(Update{gradient, declare("")}), declare);
        }
        return updates;
    }

    void update(Graph& graph, const Value& loss, const std::vector<Value>& gradients) {
        const std::vector<Update> updates =
            isAlone() ? updatesOfParameters(graph, gradients) : updatesOfShares(graph, gradients);
        std::vector<Statistic> statistics;
        statistics.reserve(statistics_.size());
        for (const auto& [name, value, stored, isUpdated] : statistics_) {
            statistics.push_back({graph.weight(name, value.type(), value.shape(), stored),
                                  twinOf(graph, "keel.saved." + name, value.type(), value.shape(), stored)});
        }

        const Value outcome = addOutcome(options_.optimizer, gradients, loss, settingsOf(graph),
                                         graph.state(updatesName, DType::I64, {1}));
        if (isAlone()) {
            addUpdate(options_.optimizer, updates, outcome);
        } else {
            updateShares(options_.optimizer, buckets_, updates, outcome);
            averageStatistics(graph, statistics_);
        }
        if (!statistics.empty()) addSettlement(statistics, outcome);
        graph.output(outcomeName, outcome);
    }

    TrainingFootprint divide(const Footprint& whole) const {
        TrainingFootprint parts{.weights = whole.weights - optimizerWeightBytes_,
                                .optimizer = optimizerWeightBytes_ + roomFor(DType::I64, {1}),
                                .whole = whole};
        for (const TrainableWeight& parameter : parameters_) {
            if (isAlone()) parts.gradients += roomFor(DType::F32, parameter.value.shape());
            parts.parameters += parameter.value.shape().elements();
        }
        for (const Bucket& bucket : buckets_) parts.gradients += roomFor(DType::F32, {bucket.shareSize()});
        // Among the activations, two weights may have one gradient between them.
        if (!options_.accumulates) parts.gradients = std::min(parts.gradients, whole.activations);
        parts.activations = whole.total() - parts.weights - parts.gradients - parts.optimizer;
        parts.whole.pinned += Trainer::keptResults * sizeof(kernels::StepOutcome);
        return parts;
    }

    const DeviceSpec& target_;
    const TrainerOptions& options_;
    const std::vector<std::string> momentPrefixes_ = momentPrefixesOf(options_.optimizer);
    std::vector<Graph> graphs_;
    std::vector<Bucket> buckets_;
    std::map<std::size_t, TensorShape> sumShapes_;  ///< Of the gradients that accumulate.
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
