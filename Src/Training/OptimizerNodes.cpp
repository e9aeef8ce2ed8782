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
import Keel.Ranks;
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
    std::int64_t first = 0;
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

/// The sums of squares of the gradients' pieces.
struct Squares {
    Squares(NodeSetup& node, std::span<const Value> gradients) {
        for (const Value& gradient : gradients) {
            slots.push_back({gradient.shape().elements(), node.read(gradient)});
            pieces += ceilDiv(slots.back().count, TensorGroup<SquaresProblem::Tensor>::pieceElements);
        }
    }

    void sum(const LaunchContext& at, float* sums) const {
        runInGroups(at, SquaresProblem{.squares = sums}, slots,
                    [&](const SlotPair& of) { return SquaresProblem::Tensor{of.count, at.as<float>(of.first)}; });
    }

    std::vector<SlotPair> slots;
    std::int64_t pieces = 0;
};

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

Value addOutcome(const Optimizer& optimizer, std::span<const Value> gradients, const Value& loss, const Value& settings,
                 const Value& count) {
    Graph graph = loss.graph();
    UpdateRule rule = ruleOf(optimizer);
    rule.ranks = graph.target().rank.count;
    const auto setupVerdict = [&](NodeSetup& node) {
        const Slot given = node.read(settings);
        const Slot updates = node.update(count);
        const Slot outcome = node.output(DType::U8, {sizeof(StepOutcome)});
        return [=](const LaunchContext& at, std::int64_t pieces, const float* squares, const float* total) {
            run(at.context(), OutcomeProblem{rule, pieces, squares, total, at.as<StepSettings>(given),
                                             at.as<std::int64_t>(updates), at.as<StepOutcome>(outcome)});
        };
    };
    const auto setupAlone = [&](NodeSetup& node) -> Launch {
        const Squares squares{node, gradients};
        const Slot sums = node.scratch(DType::F32, {squares.pieces});
        const Slot total = node.read(loss);
        return [=, verdict = setupVerdict(node)](const LaunchContext& at) {
            squares.sum(at, at.as<float>(sums));
            verdict(at, squares.pieces, at.as<float>(sums), at.as<float>(total));
        };
    };
    if (rule.ranks == 1) return graph.add("optimizer.norm", setupAlone).front();

    // The loss goes with the squares, after them. So whatever is not finite on one rank is so on all.
    const auto setupOwn = [&](NodeSetup& node) -> Launch {
        const Squares squares{node, gradients};
        const Slot total = node.read(loss);
        return [=, sums = node.output(DType::F32, {squares.pieces + 1})](const LaunchContext& at) {
            squares.sum(at, at.as<float>(sums));
            at.context().copy(at.as<float>(sums) + squares.pieces, at[total], sizeof(float));
        };
    };
    const Value all = allReduce(graph.add("optimizer.squares", setupOwn).front(), "optimizer.squares.sum");
    const auto setupShared = [&](NodeSetup& node) -> Launch {
        const Slot sums = node.read(all);
        return [sums, pieces = all.shape()[0] - 1, verdict = setupVerdict(node)](const LaunchContext& at) {
            verdict(at, pieces, at.as<float>(sums), at.as<float>(sums) + pieces);
        };
    };
    return graph.add("optimizer.norm", setupShared).front();
}

void addUpdate(const Optimizer& optimizer, std::span<const Update> tensors, const Value& outcome) {
    outcome.graph().add("optimizer.update", [&](NodeSetup& node) -> Launch {
        const auto update = [&](const std::optional<Value>& value) { return value ? node.update(*value) : Slot{}; };
        std::vector<UpdateSlots> slots;
        for (const Update& tensor : tensors) {
            slots.push_back({.first = tensor.first,
                             .count = tensor.count,
                             .gradient = node.read(tensor.gradient),
                             .weight = update(tensor.weight),
                             .narrowWeight = update(tensor.narrowWeight),
                             .firstMoment = update(tensor.firstMoment),
                             .secondMoment = update(tensor.secondMoment),
                             .decays = optimizer.decaysVectors || !tensor.isVector});
        }
        return [slots, rule = ruleOf(optimizer), found = node.read(outcome)](const LaunchContext& at) {
            const auto locate = [&](const UpdateSlots& of) {
                const auto numbers = [&](Slot slot) {
                    return at[slot] != nullptr ? at.as<float>(slot) + of.first : nullptr;
                };
                return UpdateProblem::Tensor{.count = of.count,
                                             .gradient = numbers(of.gradient),
                                             .weight = numbers(of.weight),
                                             .narrowWeight = at[of.narrowWeight],
                                             .firstMoment = numbers(of.firstMoment),
                                             .secondMoment = numbers(of.secondMoment),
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
