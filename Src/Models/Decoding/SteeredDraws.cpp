module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "Compute/Arithmetic.h"
#include "Kernels/Steering/Steering.h"

module Keel.Models;

import Keel.Kernels;
import Keel.Operations;
import Keel.Ranks;
import :Steerer;

namespace keel {

using kernels::LogitEdit;
using kernels::RowSteering;
using kernels::tokensPerMaskWord;

Value shareDraws(const Value& drawn) {
    Value shared = broadcastFrom(0, drawn, "draws");
    drawn.graph().output("head.drawn", shared);
    return shared;
}

Graph steeredDraws(const DeviceSpec& target, std::int64_t rows, std::int64_t vocabulary, std::int64_t context) {
    Graph graph{target};
    const Value positions = graph.input("head.positions", DType::I32, {rows});
    if (!target.rank.isFirst()) {
        shareDraws(positions);
        return graph;
    }
    const std::int64_t mostEdits = std::min(vocabulary, context + mostFiniteBiases);
    const Value logits = graph.input("head.logits", DType::F32, {rows, vocabulary});
    const Value settings = samplingInput(graph, "head.sampling", rows);
    const Value seen = graph.input("head.seen", DType::U8, {rows, ceilDiv(vocabulary, kernels::marksPerByte)});
    const Value steering = graph.input("steer.rows", DType::U8, {rows, sizeof(RowSteering)});
    const Value masks = graph.input("steer.masks", DType::I32, {rows, ceilDiv(vocabulary, tokensPerMaskWord)});
    const Value edits = graph.input("steer.edits", DType::U8, {rows, mostEdits, sizeof(LogitEdit)});

    const auto steer = [&](NodeSetup& node) -> Launch {
        return [=, x = node.read(logits), how = node.read(steering), allowed = node.read(masks),
                changes = node.read(edits), sampling = node.read(settings), marks = node.read(seen),
                y = node.output(DType::F32, logits.shape())](const LaunchContext& at) {
            kernels::run(at.context(),
                         kernels::SteerProblem{rows, vocabulary, at.as<float>(x), at.as<RowSteering>(how),
                                               at.as<std::uint32_t>(allowed), at.as<LogitEdit>(changes),
                                               at.as<Sampling>(sampling), at.as<std::uint8_t>(marks), at.as<float>(y)});
        };
    };
    const Value steered = graph.add("steer", steer).front();
    const Value drawn = shareDraws(sample(steered, settings, positions));

    const auto likeliest = [&](NodeSetup& node) -> Launch {
        return [=, x = node.read(logits), how = node.read(steering), ids = node.read(drawn),
                y = node.output(DType::U8, {rows, logProbsPerDraw, sizeof(TokenLogProb)})](const LaunchContext& at) {
            kernels::run(at.context(), kernels::LikeliestProblem{rows, vocabulary, logProbsPerDraw, at.as<float>(x),
                                                                 at.as<RowSteering>(how), at.as<std::int32_t>(ids),
                                                                 at.as<TokenLogProb>(y)});
        };
    };
    graph.output("head.logProbs", graph.add("likeliest", likeliest).front());
    return graph;
}

}  // namespace keel
