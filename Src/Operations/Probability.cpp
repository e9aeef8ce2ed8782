module;

#include <cstdint>
#include <functional>
#include <limits>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Kernels/Penalty/Penalty.h"
#include "Kernels/Sampling/Sampling.h"
#include "Kernels/Softmax/Softmax.h"

module Keel.Operations;

import Keel.Kernels;
import :Rules;
import :Support;

namespace keel {
namespace {

TensorShape settingsShape(std::int64_t rows) {
    return {rows, sizeof(Sampling)};
}

Value softmaxGradient(const Value& y, const Value& dy) {
    return addNode(y, "softmax", [&](NodeSetup& node) -> Launch {
        return [y, weights = node.read(y), given = node.read(dy),
                dx = node.output(y.type(), y.shape())](const LaunchContext& at) {
            kernels::run(at.context(), kernels::SoftmaxGradientProblem{y.type(), y.shape().rows(), y.shape().width(),
                                                                       at[weights], at[given], at[dx]});
        };
    });
}

Value logProbabilityGradient(const Value& logits, const Value& ids, const Value& dy) {
    return addNode(logits, "logProbability", [&](NodeSetup& node) -> Launch {
        return [logits, in = node.read(logits), targets = node.read(ids), given = node.read(dy),
                dx = node.output(logits.type(), logits.shape())](const LaunchContext& at) {
            kernels::run(at.context(), kernels::LogProbabilityGradientProblem{
                                           logits.type(), logits.shape().rows(), logits.shape().width(), at[in],
                                           at.as<std::int32_t>(targets), at.as<float>(given), at[dx]});
        };
    });
}

}  // namespace

Value softmax(const Value& x, std::string_view name) {
    const Value result = addNode(x, name, [&](NodeSetup& node) -> Launch {
        requireRows(node, "the input", x);
        return [x, in = node.read(x), y = node.output(x.type(), x.shape())](const LaunchContext& at) {
            kernels::run(at.context(),
                         kernels::SoftmaxProblem{x.type(), x.shape().rows(), x.shape().width(), at[in], at[y]});
        };
    });
    return withGradient(result, [=](Backward& pass, const Value& dy) { pass.add(x, softmaxGradient(result, dy)); });
}

Value logProbability(const Value& logits, const Value& ids, std::string_view name) {
    const Value result = addNode(logits, name, [&](NodeSetup& node) -> Launch {
        const TensorShape& shape = logits.shape();
        requireRows(node, "the logits", logits);
        requireIndices(node, "the ids", ids, shape.rows());
        return [=, in = node.read(logits), targets = node.read(ids),
                y = node.output(DType::F32, ids.shape())](const LaunchContext& at) {
            kernels::run(at.context(),
                         kernels::LogProbabilityProblem{logits.type(), shape.rows(), shape.width(), at[in],
                                                        at.as<std::int32_t>(targets), at.as<float>(y)});
        };
    });
    return withGradient(
        result, [=](Backward& pass, const Value& dy) { pass.add(logits, logProbabilityGradient(logits, ids, dy)); });
}

Value samplingInput(Graph graph, std::string_view name, std::int64_t rows) {
    return graph.input(name, DType::U8, settingsShape(rows));
}

Value penalizeRepeats(const Value& logits, const Value& settings, const Value& seen, const Value& tokens,
                      std::string_view name) {
    return addNode(logits, name, [&](NodeSetup& node) -> Launch {
        requireRows(node, "the logits", logits);
        const kernels::PenaltyProblem sizes{logits.type(), logits.shape().rows(), logits.shape().width()};
        node.require("the settings", settings, DType::U8, settingsShape(sizes.rows));
        node.require("the marks", seen, DType::U8, {sizes.rows, sizes.rowBytes()});
        requireIndices(node, "the tokens", tokens, sizes.rows);
        return [sizes, in = node.read(logits), how = node.read(settings), marks = node.update(seen),
                latest = node.read(tokens), y = node.output(sizes.type, logits.shape())](const LaunchContext& at) {
            kernels::PenaltyProblem problem = sizes;
            problem.logits = at[in];
            problem.settings = at.as<Sampling>(how);
            problem.tokens = at.as<std::int32_t>(latest);
            problem.seen = at.as<std::uint8_t>(marks);
            problem.y = at[y];
            kernels::run(at.context(), problem);
        };
    });
}

Value sample(const Value& logits, const Value& settings, const Value& counters, std::string_view name) {
    return addNode(logits, name, [&](NodeSetup& node) -> Launch {
        const std::int64_t rows = logits.shape().rows();
        const std::int64_t width = logits.shape().width();
        requireRows(node, "the logits", logits);
        if (width > std::numeric_limits<std::int32_t>::max()) node.refuse(formatted("{} ids do not fit int32", width));
        node.require("the settings", settings, DType::U8, settingsShape(rows));
        requireIndices(node, "the counters", counters, rows);
        const Slot partials =
            targetsCuda(node) ? node.scratch(DType::I64, {rows, kernels::sampleSlices(width), 2}) : Slot{};
        return [=, in = node.read(logits), how = node.read(settings), draws = node.read(counters),
                ids = node.output(DType::I32, counters.shape())](const LaunchContext& at) {
            kernels::run(at.context(), kernels::SampleProblem{.type = logits.type(),
                                                              .rows = rows,
                                                              .width = width,
                                                              .logits = at[in],
                                                              .settings = at.as<Sampling>(how),
                                                              .counters = at.as<std::int32_t>(draws),
                                                              .ids = at.as<std::int32_t>(ids),
                                                              .partials = at.as<std::uint64_t>(partials)});
        };
    });
}

void advance(const Value& sampled, const Value& tokens, const Value& positions, std::string_view name) {
    sampled.graph().add(name, [&](NodeSetup& node) -> Launch {
        const std::int64_t rows = sampled.shape().elements();
        requireIndices(node, "the sampled ids", sampled, rows);
        requireIndices(node, "the tokens", tokens, rows);
        requireIndices(node, "the positions", positions, rows);
        return [rows, from = node.read(sampled), to = node.update(tokens),
                moved = node.update(positions)](const LaunchContext& at) {
            kernels::run(at.context(), kernels::AdvanceProblem{rows, at.as<std::int32_t>(from), at.as<std::int32_t>(to),
                                                               at.as<std::int32_t>(moved)});
        };
    });
}

}  // namespace keel
