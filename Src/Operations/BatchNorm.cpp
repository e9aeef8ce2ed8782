// Batch norm in training and validation. Convolution.cpp has the folded form.
module;

#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Require.h"
#include "Kernels/BatchNorm/BatchNorm.h"
#include "Kernels/Convolution/Convolution.h"

module Keel.Operations;

import Keel.Kernels;
import :PointwiseRules;
import :Support;
import :Windows;

namespace keel {
namespace {

namespace batchnorm = kernels::batchnorm;

struct Statistics {
    Value mean;
    Value variance;
};

batchnorm::Batch batchOf(const Value& x, const void* memory = nullptr) {
    return {x.type(), static_cast<int>(x.shape().rows()), static_cast<int>(x.shape().width()), memory};
}

template <class Problem>
Slot reserveParts(NodeSetup& node, const batchnorm::Batch& batch) {
    return node.scratch(DType::U8, {batch.splits(), batch.channels, sizeof(typename Problem::Part)});
}

/// The norm's own rule accounts for them, so they have no gradient.
Statistics statisticsOf(const Value& x, const BatchNorm& norm) {
    Graph graph = x.graph();
    const auto outputs = graph.add(norm.name + ".statistics", [&](NodeSetup& node) -> Launch {
        const batchnorm::Batch batch = batchOf(x);
        if (batch.rows < 2) node.refuse("a variance needs two values or more of each channel");
        return [x, in = node.read(x), parts = reserveParts<batchnorm::StatisticsProblem>(node, batch),
                mean = node.output(DType::F32, {batch.channels}),
                variance = node.output(DType::F32, {batch.channels})](const LaunchContext& at) {
            kernels::run(at.context(),
                         batchnorm::StatisticsProblem{batchOf(x, at[in]), at.as<batchnorm::Moments>(parts),
                                                      at.as<float>(mean), at.as<float>(variance)});
        };
    });
    for (const Value& output : outputs) graph.defineNoGradient(output);
    return {outputs[0], outputs[1]};
}

/// It is a node of its own, so that recomputing the others does not move the running statistics twice.
void track(const Value& x, const BatchNorm& norm, const Statistics& ofBatch, const Statistics& running) {
    x.graph().add(norm.name + ".track", [&](NodeSetup& node) -> Launch {
        return [batch = batchOf(x), momentum = norm.momentum, mean = node.read(ofBatch.mean),
                variance = node.read(ofBatch.variance), runningMean = node.update(running.mean),
                runningVariance = node.update(running.variance)](const LaunchContext& at) {
            kernels::run(at.context(), batchnorm::TrackProblem{batch.rows, batch.channels, momentum, at.as<float>(mean),
                                                               at.as<float>(variance), at.as<float>(runningMean),
                                                               at.as<float>(runningVariance)});
        };
    });
}

struct Normalization {
    Value x;
    Statistics statistics;
    Value gain;
    Value bias;
    float epsilon;
    bool rectifies;

    /// Gives what finds the kernels' problem at a launch.
    auto read(NodeSetup& node) const {
        return [*this, in = node.read(x), mean = node.read(statistics.mean), variance = node.read(statistics.variance),
                gains = node.read(gain), biases = node.read(bias)](const LaunchContext& at) {
            return batchnorm::Normalization{batchOf(x, at[in]),
                                            epsilon,
                                            rectifies,
                                            at.as<float>(mean),
                                            at.as<float>(variance),
                                            at.as<float>(gains),
                                            at.as<float>(biases)};
        };
    }
};

/// Those of the gain and of the bias.
std::vector<Value> parameterGradients(const Normalization& norm, const Value& dy) {
    return dy.graph().add("parameters", [&](NodeSetup& node) -> Launch {
        return [normAt = norm.read(node), in = node.read(dy),
                parts = reserveParts<batchnorm::ParameterGradientProblem>(node, batchOf(dy)),
                dGain = node.output(DType::F32, norm.gain.shape()),
                dBias = node.output(DType::F32, norm.bias.shape())](const LaunchContext& at) {
            kernels::run(at.context(),
                         batchnorm::ParameterGradientProblem{normAt(at), at[in], at.as<batchnorm::GradientSums>(parts),
                                                             at.as<float>(dGain), at.as<float>(dBias)});
        };
    });
}

Value inputGradient(const Normalization& norm, const Value& dy, const std::optional<Value>& ofGain,
                    const std::optional<Value>& ofBias) {
    return addNode(dy, "input", [&](NodeSetup& node) -> Launch {
        return [normAt = norm.read(node), in = node.read(dy), dGain = node.read(ofGain), dBias = node.read(ofBias),
                dx = node.output(dy.type(), dy.shape())](const LaunchContext& at) {
            kernels::run(at.context(), batchnorm::InputGradientProblem{normAt(at), at[in], at.as<float>(dGain),
                                                                       at.as<float>(dBias), at[dx]});
        };
    });
}

void differentiate(Backward& pass, Normalization norm, bool usesBatch, const std::optional<Value>& residual,
                   const Value& y) {
    Value dy = pass.of(y);
    if (residual && norm.rectifies) {
        dy = activationGradient(y, dy, Activation::Relu);
        norm.rectifies = false;
    }
    if (pass.wants(residual)) pass.add(*residual, dy);

    const bool reachesStatistics = usesBatch && pass.wants(norm.x);
    if (reachesStatistics || pass.wants(norm.gain) || pass.wants(norm.bias)) {
        const std::vector<Value> sums = parameterGradients(norm, dy);
        if (reachesStatistics) pass.add(norm.x, inputGradient(norm, dy, sums[0], sums[1]));
        pass.add(norm.gain, sums[0]);
        pass.add(norm.bias, sums[1]);
    }
    if (!usesBatch && pass.wants(norm.x)) pass.add(norm.x, inputGradient(norm, dy, {}, {}));
}

}  // namespace

void checkBatchNorm(const BatchNorm& norm) {
    require(norm.epsilon >= 0 && std::isfinite(norm.epsilon),
            "node '{}': expected an epsilon that is finite and not negative", norm.name);
    require(norm.momentum >= 0 && norm.momentum <= 1, "node '{}': expected a momentum from zero to one, found {}",
            norm.name, norm.momentum);
}

Value normalizeBatch(const Value& x, const BatchNorm& norm, const std::optional<Value>& residual,
                     Activation activation) {
    Graph graph = x.graph();
    const detail::GraphRollback rollback{graph};
    const auto declare = [&](const char* ending, float start, bool isStatistic) {
        return graph.weight(norm.name + ending, DType::F32, {x.shape().width()},
                            {.mean = start, .deviation = 0, .isStatistic = isStatistic});
    };
    const Value gain = declare(".weight", 1, false);
    const Value bias = declare(".bias", 0, false);
    const Statistics running{declare(".running_mean", 0, true), declare(".running_var", 1, true)};
    const bool usesBatch = graph.purpose() == Purpose::Training && !graph.policyFor(norm.name + ".weight").frozen;
    const Normalization form{
        x, usesBatch ? statisticsOf(x, norm) : running, gain, bias, norm.epsilon, activation == Activation::Relu};
    if (usesBatch) track(x, norm, form.statistics, running);

    const Value y = addNode(x, norm.name, [&](NodeSetup& node) -> Launch {
        if (residual) node.require("the residual", *residual, x.type(), x.shape());
        return [normAt = form.read(node), addend = node.read(residual),
                out = node.output(x.type(), x.shape())](const LaunchContext& at) {
            kernels::run(at.context(), batchnorm::NormalizeProblem{normAt(at), at[addend], at[out]});
        };
    });
    graph.defineGradient(y, [=](Backward& pass) { differentiate(pass, form, usesBatch, residual, y); });
    return kernels::isReluOrNone(activation) ? y : activate(y, activation, norm.name + ".activation");
}

}  // namespace keel
