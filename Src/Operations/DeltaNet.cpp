module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Kernels/DeltaNet/DeltaNetGradient.h"

module Keel.Operations;

import Keel.Kernels;
import :Rules;
import :Splitting;
import :Support;

namespace keel {
namespace {

/// Kernels count rows, and the elements of 64 of them, in 32 bits.
constexpr std::int64_t mostRows = 1 << 30;
constexpr int mostHeads = 1 << 12;

/// All but the addresses and the slots.
kernels::DeltaNetProblem checkedProblem(const NodeSetup& node, const Value& qkvz, const Value& rates,
                                        const std::optional<Value>& offsets, const DeltaNetOptions& options) {
    const auto& [keyHeads, valueHeads, keySize, valueSize, taps, normEpsilon, shares] = options;
    if (keyHeads <= 0 || valueHeads <= 0 || valueHeads > mostHeads || valueHeads % keyHeads != 0) {
        node.refuse(formatted("expected 1 to {} value heads, a whole number to each key head; found {} and {}",
                              mostHeads, valueHeads, keyHeads));
    }
    if (std::min(keySize, valueSize) <= 0 || std::max(keySize, valueSize) > kernels::maxDeltaHeadSize) {
        node.refuse(formatted("expected keys and values of size 1 to {}, found {} and {}", kernels::maxDeltaHeadSize,
                              keySize, valueSize));
    }
    if (taps <= 0 || taps > kernels::maxDeltaTaps) {
        node.refuse(formatted("expected a convolution of 1 to {} taps, found {}", kernels::maxDeltaTaps, taps));
    }
    if (!(normEpsilon >= 0)) node.refuse(formatted("expected an epsilon of zero or more, found {}", normEpsilon));
    requireRows(node, "qkvz", qkvz);
    const std::int64_t rows = qkvz.shape().rows();
    if (rows > mostRows) node.refuse(formatted("expected at most 2^30 rows, found {}", rows));
    kernels::DeltaNetProblem p{.type = qkvz.type(),
                               .rows = static_cast<int>(rows),
                               .sequences = offsets ? countSequences(node, *offsets) : static_cast<int>(rows),
                               .keyHeads = keyHeads,
                               .valueHeads = valueHeads,
                               .keySize = keySize,
                               .valueSize = valueSize,
                               .taps = taps,
                               .normEpsilon = normEpsilon};
    node.require("qkvz", qkvz, p.type, qkvz.shape().withWidth(p.width()));
    node.require("the rates", rates, p.type, qkvz.shape().withWidth(std::int64_t{2} * valueHeads));
    if (targetsCuda(node) && offsets && p.type != DType::F32 && kernels::hasChunkedSizes(p)) {
        p.mostRecurrentRows = kernels::shortSequenceRows;
    }
    return p;
}

/// What a layer's node reads, with or without a state.
struct Operands {
    kernels::DeltaNetProblem sizes;
    Value qkvz;
    Value rates;
    std::optional<Value> offsets;
    Value filters;
    Value logRates;
    Value stepBiases;
    Value gain;

    /// Reserves them. The result puts their addresses in the problem.
    auto readBy(NodeSetup& node) const {
        return [sizes = sizes, qkvz = node.read(qkvz), rates = node.read(rates), offsets = node.read(offsets),
                filters = node.read(filters), logRates = node.read(logRates), stepBiases = node.read(stepBiases),
                gain = node.read(gain)](const LaunchContext& at) {
            kernels::DeltaNetProblem problem = sizes;
            problem.qkvz = at[qkvz];
            problem.rates = at[rates];
            problem.offsets = at.as<std::int32_t>(offsets);
            problem.filters = at[filters];
            problem.logRates = at.as<float>(logRates);
            problem.stepBiases = at.as<float>(stepBiases);
            problem.gain = at[gain];
            return problem;
        };
    }

    Slot reserveChunks(NodeSetup& node) const {
        if (sizes.rows <= sizes.mostRecurrentRows) return {};
        return node.scratch(DType::U8, {kernels::ChunkScratch::bytesFor(sizes)});
    }

    Slot reserveResult(NodeSetup& node) const {
        return node.output(sizes.type, qkvz.shape().withWidth(sizes.yWidth()));
    }
};

Operands declareOperands(const NodeSetup& node, const Value& qkvz, const Value& rates, const std::string& name,
                         const std::optional<Value>& offsets, const DeltaNetOptions& options) {
    const kernels::DeltaNetProblem p = checkedProblem(node, qkvz, rates, offsets, options);
    Graph graph = qkvz.graph();
    // The decay's weights are fp32 in any graph, since an error in them compounds from row to row.
    return {p,
            qkvz,
            rates,
            offsets,
            declareShares(graph, name + ".conv1d.weight", p.type, {p.convolvedWidth(), 1, p.taps},
                          {options.keyShare(), options.keyShare(), options.valueShare()}, {.deviation = 0.3F}),
            declareShares(graph, name + ".A_log", DType::F32, {p.valueHeads}, {options.shares.heads}),
            declareShares(graph, name + ".dt_bias", DType::F32, {p.valueHeads}, {options.shares.heads}, {.mean = -3}),
            graph.weight(name + ".norm.weight", p.type, {p.valueSize}, {.mean = 1})};
}

Launch setUpGradient(NodeSetup& node, Operands operands, const Value& dy) {
    kernels::DeltaNetProblem& p = operands.sizes;
    const bool takesChunks = p.type == DType::BF16 && p.mostRecurrentRows == kernels::shortSequenceRows;
    p.mostRecurrentRows = takesChunks ? 0 : std::numeric_limits<int>::max();
    const std::int64_t tiles = kernels::ChunkScratch::tilesOf(p);
    const auto scratchIf = [&](bool isNeeded, DType type, std::int64_t rows, std::int64_t ofHead) {
        return isNeeded ? node.scratch(type, {rows, p.valueHeads, ofHead}) : Slot{};
    };
    const Slot dChannels = scratchIf(true, p.type, p.rows, p.channels());
    const Slot swept = scratchIf(!takesChunks, DType::U8, p.rows, sizeof(kernels::SweptRow));
    const Slot checkpoints = scratchIf(!takesChunks, DType::F32, tiles, p.stateFloats());
    const Slot records = scratchIf(takesChunks, DType::U8, tiles, sizeof(kernels::TileRecord));
    const Slot changes = scratchIf(takesChunks, p.type, p.rows, p.valueSize);
    const Slot reads = scratchIf(takesChunks, p.type, p.rows, p.valueSize);

    const Slot dqkvz = node.output(p.type, operands.qkvz.shape());
    const Slot dRates = node.output(p.type, operands.rates.shape());
    const Slot filterParts = node.output(DType::F32, {tiles, p.convolvedWidth(), 1, p.taps});
    const Slot logRateParts = node.output(DType::F32, {p.rows, p.valueHeads});
    const Slot stepBiasParts = node.output(DType::F32, {p.rows, p.valueHeads});
    const Slot gainParts = node.output(DType::F32, {(takesChunks ? tiles : p.sequences) * p.valueHeads, p.valueSize});
    return [=, problemAt = operands.readBy(node), chunks = operands.reserveChunks(node),
            given = node.read(dy)](const LaunchContext& at) {
        kernels::DeltaNetGradientProblem problem{.forward = problemAt(at),
                                                 .dy = at[given],
                                                 .dqkvz = at[dqkvz],
                                                 .dRates = at[dRates],
                                                 .filterParts = at.as<float>(filterParts),
                                                 .logRateParts = at.as<float>(logRateParts),
                                                 .stepBiasParts = at.as<float>(stepBiasParts),
                                                 .gainParts = at.as<float>(gainParts),
                                                 .dChannels = at[dChannels],
                                                 .swept = at.as<kernels::SweptRow>(swept),
                                                 .checkpoints = at.as<float>(checkpoints),
                                                 .records = {at.as<kernels::TileRecord>(records), at[changes]}};
        problem.forward.chunks = at[chunks];
        problem.forward.y = at[reads];
        kernels::run(at.context(), problem);
    };
}

void addGradients(Backward& pass, const Operands& operands, const Value& dy) {
    const std::vector<Value> outputs =
        dy.graph().add("gatedDeltaNet", [&](NodeSetup& node) { return setUpGradient(node, operands, dy); });
    auto output = outputs.begin();
    for (const Value& operand :
         {operands.qkvz, operands.rates, operands.filters, operands.logRates, operands.stepBiases, operands.gain}) {
        addSummed(pass, operand, *output++);
    }
}

}  // namespace

Value gatedDeltaNet(const Value& qkvz, const Value& rates, std::string_view name, const StateSlots& states,
                    const DeltaNetOptions& options) {
    return addNode(qkvz, name, [&](NodeSetup& node) -> Launch {
        const std::string layer{name};
        Operands operands = declareOperands(node, qkvz, rates, layer, states.offsets, options);
        kernels::DeltaNetProblem& p = operands.sizes;
        requireIndices(node, "the positions", states.positions, p.rows);
        requireIndices(node, "the slots to store", states.stores, p.rows);
        requireIndices(node, "the slots to load", states.loads,
                       std::max<std::int64_t>(p.sequences, states.loads.shape().elements()));
        if (states.slots <= 0 || states.slots > std::numeric_limits<std::int32_t>::max()) {
            node.refuse(formatted("expected at least one slot, and a number that fits int32; found {}", states.slots));
        }
        p.slots = static_cast<std::int32_t>(states.slots);

        Graph graph = qkvz.graph();
        const Slot matrices =
            node.update(graph.state(layer + ".state", DType::F32, {p.slots, p.valueHeads, p.stateFloats()}));
        const Slot histories =
            node.update(graph.state(layer + ".history", p.type, {p.slots, p.valueHeads, p.taps - 1, p.channels()}));
        return [=, problemAt = operands.readBy(node), positions = node.read(states.positions),
                loads = node.read(states.loads), stores = node.read(states.stores),
                chunks = operands.reserveChunks(node), y = operands.reserveResult(node)](const LaunchContext& at) {
            kernels::DeltaNetProblem problem = problemAt(at);
            problem.positions = at.as<std::int32_t>(positions);
            problem.loads = at.as<std::int32_t>(loads);
            problem.stores = at.as<std::int32_t>(stores);
            problem.states = at.as<float>(matrices);
            problem.histories = at[histories];
            problem.chunks = at[chunks];
            problem.y = at[y];
            kernels::run(at.context(), problem);
        };
    });
}

Value gatedDeltaNet(const Value& qkvz, const Value& rates, std::string_view name, const Value& offsets,
                    const DeltaNetOptions& options) {
    std::optional<Operands> operands;
    const Value y = addNode(qkvz, name, [&](NodeSetup& node) -> Launch {
        operands = declareOperands(node, qkvz, rates, std::string{name}, offsets, options);
        return [problemAt = operands->readBy(node), chunks = operands->reserveChunks(node),
                out = operands->reserveResult(node)](const LaunchContext& at) {
            kernels::DeltaNetProblem problem = problemAt(at);
            problem.chunks = at[chunks];
            problem.y = at[out];
            kernels::run(at.context(), problem);
        };
    });
    return withGradient(y, [operands](Backward& pass, const Value& dy) { addGradients(pass, *operands, dy); });
}

}  // namespace keel
