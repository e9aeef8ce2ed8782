/// The nodes that follow a backward pass. Each takes many tensors.
module;

#include <cstdint>
#include <optional>
#include <span>

module Keel.Training:OptimizerNodes;

import Keel.Graph;
import :Optimizer;

namespace keel {

struct Accumulation {
    Value term;
    Value sum;
};

/// All but the narrow weight are fp32.
struct Update {
    Value gradient;
    Value weight;
    std::optional<Value> narrowWeight;
    std::optional<Value> firstMoment;
    std::optional<Value> secondMoment;

    // The elements to update. Only a whole tensor has a narrow weight.
    std::int64_t first = 0;
    std::int64_t count = weight.shape().elements();
    bool isVector = weight.shape().rank() == 1;
};

struct Statistic {
    Value present;
    Value saved;
};

/// `settings` holds a kernels::StepSettings.
void addAccumulation(std::span<const Accumulation> tensors, const Value& settings);
/// Returns the bytes of a kernels::StepOutcome. `count` is the int64 state that counts the steps that were not skipped.
/// On several ranks, the gradients are shares of the sums over all, and the loss is the rank's own.
Value addOutcome(const Optimizer& optimizer, std::span<const Value> gradients, const Value& loss, const Value& settings,
                 const Value& count);
void addUpdate(const Optimizer& optimizer, std::span<const Update> tensors, const Value& outcome);
/// Takes back what a skipped step's forward passes did to these.
void addSettlement(std::span<const Statistic> tensors, const Value& outcome);

}  // namespace keel
