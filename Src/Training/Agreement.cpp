module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Training/Checksum.h"

module Keel.Training;

import Keel.Graph;
import Keel.Ranks;
import :Agreement;
import :Bucket;
import :CheckpointFile;
import :TrainingPlan;

namespace keel {
namespace {

std::string describeOptions(const TrainerOptions& options, const RunIdentity& run, std::int64_t steps) {
    const Optimizer& rule = options.optimizer;
    return formatted(
        "the optimizer {}\nthe learning rate {}\nthe weight decay {}, of vectors too: {}\nclipping to {}\n"
        "the betas {} and {}\nthe epsilon {}\nthe momentum {}\nthe schedule {}, with {} steps of warm-up in {}\n"
        "the seed {}\naccumulates: {}\nvalidates: {}\nbuckets of {} bytes\nstarting after step {}\n",
        run.optimizer, rule.learningRate, rule.weightDecay, rule.decaysVectors, rule.clipNorm.value_or(INFINITY),
        rule.beta1, rule.beta2, rule.epsilon, rule.momentum, static_cast<int>(rule.schedule), rule.warmupSteps,
        rule.totalSteps, run.seed, options.accumulates, options.validates, options.bucketBytes, steps);
}

/// A look at its start is enough, since after one step all ranks have the same trained weights anyway.
std::uint64_t glanceAt(const WeightSource& source, const std::string& name) {
    if (!source.contains(name)) return 0;
    const auto [type, shape, byteFormat] = source.describe(name);
    std::vector<std::byte> start(std::min<std::size_t>(shape.elements() * sizeOf(type), 4096));
    source.read(name, 0, start);
    return Checksum{}.add(start).value();
}

std::string describeModel(const TrainingPlan& plan, const RunIdentity& run, const WeightSource& start) {
    std::string text;
    for (const auto& [name, weight] : plan.stored) {
        if (weight.kind != StoredWeight::Kind::Trained) continue;
        text += formatted("{} of {} with the checksum {:016x}\n", name, toString(weight.shape), glanceAt(start, name));
    }
    for (const Bucket& bucket : plan.buckets) {
        text += formatted("a bucket of {} {} weights\n", bucket.members.size(), toString(bucket.type));
        for (const Bucket::Member& member : bucket.members)
            text += formatted("{} at {} in its bucket\n", member.name, member.first);
    }
    return text + formatted("frozen weights with the checksum {:016x}\n", run.frozenWeights);
}

}  // namespace

void agreeOnTraining(IExecutionContext& context, const TrainingPlan& plan, const TrainerOptions& options,
                     const RunIdentity& run, const WeightSource& start, std::int64_t steps) {
    if (context.getSpec().rank.isAlone()) return;
    Communicator& group = communicatorOf(context);
    group.agree("the trainer's options", describeOptions(options, run, steps));
    group.agree("the model to train", describeModel(plan, run, start));
}

}  // namespace keel
