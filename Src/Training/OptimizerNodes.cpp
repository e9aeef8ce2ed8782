module;

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "Kernels/Optimizer/Optimizer.h"

module Keel.Training;

import Keel.Graph;
import Keel.Kernels;
import :OptimizerNodes;

namespace keel {
namespace {

using namespace kernels;

/// Two tensors of `count` elements.
struct SlotPair {
    std::int64_t count = 0;
    Slot first;
    Slot second;
};

struct UpdateSlots {
    std::int64_t count = 0;
    Slot gradient;
    Slot weight;
    Slot narrowWeight;
    Slot firstMoment;
    Slot secondMoment;
    bool decays = false;
};

UpdateRule ruleOf(const Optimizer& optimizer) {
    const bool isAdamW = optimizer.algorithm == Algorithm::AdamW;
    return {.isAdamW = isAdamW,
            .beta1 = isAdamW ? optimizer.beta1 : optimizer.momentum,
            .beta2 = optimizer.beta2,
            .epsilon = optimizer.epsilon,
            .weightDecay = optimizer.weightDecay,
            .clipNorm = optimizer.clipNorm.value_or(INFINITY)};
}

/// Runs the problem on a group of tensors at a time.
template <class Problem, class Slots, class Locate>
void runInGroups(const LaunchContext& at, Problem problem, const std::vector<Slots>& tensors, const Locate& locate) {
    for (const Slots& slots : tensors) {
        problem.group.add(locate(slots));
        if (problem.group.size < problem.group.capacity && &slots != &tensors.back()) continue;
        run(at.context(), problem);
        if constexpr (requires { problem.squares; }) problem.squares += problem.group.pieces();
        problem.group.size = 0;
    }
}

}  // namespace

void addAccumulation(std::span<const Accumulation> tensors, const Value& settings) {
    settings.graph().add("accumulate", [&](NodeSetup& node) -> Launch {
        std::vector<SlotPair> slots;
        for (const auto& [term, sum] : tensors) {
            slots.push_back({sum.shape().elements(), node.read(term), node.update(sum)});
        }
        return [slots, given = node.read(settings)](const LaunchContext& at) {
            runInGroups(at, AccumulateProblem{.settings = at.as<StepSettings>(given)}, slots, [&](const SlotPair& of) {
                return AccumulateProblem::Tensor{of.count, at.as<float>(of.first), at.as<float>(of.second)};
            });
        };
    });
}

Value addOutcome(const Optimizer& optimizer, std::span<const Update> tensors, const Value& loss, const Value& settings,
                 const Value& count) {
    const auto setup = [&](NodeSetup& node) -> Launch {
        std::vector<SlotPair> slots;
        std::int64_t pieces = 0;
        for (const Update& tensor : tensors) {
            slots.push_back({tensor.gradient.shape().elements(), node.read(tensor.gradient)});
            pieces += ceilDiv(slots.back().count, TensorGroup<SquaresProblem::Tensor>::pieceElements);
        }
        const Slot squares = node.scratch(DType::F32, {pieces});
        const Slot total = node.read(loss);
        const Slot given = node.read(settings);
        const Slot updates = node.update(count);
        const Slot outcome = node.output(DType::U8, {sizeof(StepOutcome)});
        return [=, rule = ruleOf(optimizer)](const LaunchContext& at) {
            runInGroups(at, SquaresProblem{.squares = at.as<float>(squares)}, slots,
                        [&](const SlotPair& of) { return SquaresProblem::Tensor{of.count, at.as<float>(of.first)}; });
            run(at.context(), OutcomeProblem{.rule = rule,
                                             .pieces = pieces,
                                             .squares = at.as<float>(squares),
                                             .loss = at.as<float>(total),
                                             .settings = at.as<StepSettings>(given),
                                             .updates = at.as<std::int64_t>(updates),
                                             .outcome = at.as<StepOutcome>(outcome)});
        };
    };
    return loss.graph().add("optimizer.norm", setup).front();
}

void addUpdate(const Optimizer& optimizer, std::span<const Update> tensors, const Value& outcome) {
    outcome.graph().add("optimizer.update", [&](NodeSetup& node) -> Launch {
        const auto update = [&](const std::optional<Value>& value) { return value ? node.update(*value) : Slot{}; };
        std::vector<UpdateSlots> slots;
        for (const Update& tensor : tensors) {
            slots.push_back({.count = tensor.weight.shape().elements(),
                             .gradient = node.read(tensor.gradient),
                             .weight = update(tensor.weight),
                             .narrowWeight = update(tensor.narrowWeight),
                             .firstMoment = update(tensor.firstMoment),
                             .secondMoment = update(tensor.secondMoment),
                             .decays = optimizer.decaysVectors || tensor.weight.shape().rank() > 1});
        }
        return [slots, rule = ruleOf(optimizer), found = node.read(outcome)](const LaunchContext& at) {
            const auto locate = [&](const UpdateSlots& of) {
                return UpdateProblem::Tensor{.count = of.count,
                                             .gradient = at.as<float>(of.gradient),
                                             .weight = at.as<float>(of.weight),
                                             .narrowWeight = at[of.narrowWeight],
                                             .firstMoment = at.as<float>(of.firstMoment),
                                             .secondMoment = at.as<float>(of.secondMoment),
                                             .decays = of.decays};
            };
            runInGroups(at, UpdateProblem{.rule = rule, .outcome = at.as<StepOutcome>(found)}, slots, locate);
        };
    });
}

void addSettlement(std::span<const Statistic> tensors, const Value& outcome) {
    outcome.graph().add("optimizer.statistics", [&](NodeSetup& node) -> Launch {
        std::vector<SlotPair> slots;
        for (const auto& [present, saved] : tensors) {
            const auto bytes = static_cast<std::int64_t>(TensorView{nullptr, saved.type(), saved.shape()}.bytes());
            slots.push_back({bytes, node.update(present), node.update(saved)});
        }
        return [slots, found = node.read(outcome)](const LaunchContext& at) {
            runInGroups(at, SettleProblem{.outcome = at.as<StepOutcome>(found)}, slots, [&](const SlotPair& of) {
                return SettleProblem::Tensor{of.count, at.as<std::uint8_t>(of.first), at.as<std::uint8_t>(of.second)};
            });
        };
    });
}

}  // namespace keel
