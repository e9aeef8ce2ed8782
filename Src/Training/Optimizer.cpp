module;

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>
#include <string_view>

#include "Common/Require.h"

module Keel.Training;

namespace keel {
namespace {

void requireFraction(std::string_view name, double value) {
    require(value >= 0 && value < 1, "the optimizer's {} is {}; expected at least 0 and less than 1", name, value);
}

void requireNotNegative(std::string_view name, double value) {
    require(value >= 0 && std::isfinite(value), "the optimizer's {} is {}; expected a finite number from 0 up", name,
            value);
}

}  // namespace

void Optimizer::check() const {
    requireNotNegative("learning rate", learningRate);
    requireNotNegative("weight decay", weightDecay);
    requireFraction("beta1", beta1);
    requireFraction("beta2", beta2);
    requireFraction("momentum", momentum);
    // A weight whose gradient is zero would otherwise move by 0 / 0.
    require(std::isnormal(static_cast<float>(epsilon)) && epsilon > 0,
            "the optimizer's epsilon is {}; expected a number above 0 that fp32 can hold", epsilon);
    if (clipNorm) require(*clipNorm > 0, "the norm to clip gradients to is {}; expected more than 0", *clipNorm);

    const Optimizer usual;
    if (algorithm == Algorithm::AdamW) {
        require(momentum == 0, "momentum is for SGD: AdamW has beta1");
    } else {
        require(beta1 == usual.beta1 && beta2 == usual.beta2 && epsilon == usual.epsilon,
                "beta1, beta2 and epsilon are for AdamW: SGD has momentum");
    }
    require(warmupSteps >= 0, "the warm-up has {} steps; expected 0 or more", warmupSteps);
    require(schedule == Schedule::Constant || totalSteps >= std::max<std::int64_t>(warmupSteps, 1),
            "a learning rate that decays needs the total of steps, no fewer than its warm-up's {}, and was given {}",
            warmupSteps, totalSteps);
}

double Optimizer::learningRateAt(std::int64_t step) const {
    if (step < warmupSteps) return learningRate * static_cast<double>(step) / static_cast<double>(warmupSteps);
    if (schedule == Schedule::Constant) return learningRate;
    if (step >= totalSteps) return 0;
    const double progress = static_cast<double>(step - warmupSteps) / static_cast<double>(totalSteps - warmupSteps);
    return learningRate *
           (schedule == Schedule::Linear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2);
}

}  // namespace keel
