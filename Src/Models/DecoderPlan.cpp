module;

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Compute/Arithmetic.h"

module Keel.Models;

import Keel.Operations;
import :Decoder;
import :Engine;

namespace keel {
namespace {

// Scoring needs every row's logits, which at this size take no more room than a prompt chunk's activations.
constexpr std::int64_t scoreRows = 128;
constexpr std::int64_t smallestChunk = 8;

class DecoderGraphs {
public:
    DecoderGraphs(const DeviceSpec& target, const ModelConfig& model, DType type, Quantization quantization,
                  std::int64_t pages, std::int64_t pagesPerSequence)
        : target_(target),
          model_(model),
          type_(type),
          quantization_(quantization),
          pages_(pages),
          pagesPerSequence_(pagesPerSequence) {}

    /// A chunk of one prompt, and a token sampled from its last row.
    Graph prefill(std::int64_t rows) const {
        Graph graph{target_};
        DecoderInputs in = chunk(graph, rows);
        in.wantedRows = graph.input("chunk.lastRow", DType::I32, {1});
        graph.output("chunk.sampled", sample(logits(in), samplingInput(graph, "chunk.sampling", 1),
                                             graph.input("chunk.lastPosition", DType::I32, {1})));
        return graph;
    }

    Graph score(std::int64_t rows) const {
        Graph graph{target_};
        const Value targets = graph.input("chunk.targets", DType::I32, {rows});
        graph.output("chunk.logProbs", logProbability(logits(chunk(graph, rows)), targets));
        return graph;
    }

    /// One token for each lane.
    Graph step(std::int64_t rows) const {
        Graph graph{target_};
        const Value tokens = graph.input("step.tokens", DType::I32, {rows});
        const Value positions = graph.input("step.positions", DType::I32, {rows});
        const Value pageTable = graph.input("step.pageTable", DType::I32, {rows, pagesPerSequence_});
        const Value sampled = sample(logits({type_, tokens, {positions, std::nullopt, pageTable, pages_}}),
                                     samplingInput(graph, "step.sampling", rows), positions);
        advance(sampled, tokens, positions);
        graph.output("step.sampled", sampled);
        return graph;
    }

private:
    DecoderInputs chunk(Graph& graph, std::int64_t rows) const {
        return {type_,
                graph.input("chunk.tokens", DType::I32, {rows}),
                {graph.input("chunk.positions", DType::I32, {rows}), graph.input("chunk.offsets", DType::I32, {2}),
                 graph.input("chunk.pageTable", DType::I32, {1, pagesPerSequence_}), pages_}};
    }

    Value logits(DecoderInputs in) const {
        in.quantization = quantization_;
        return model_.family == ModelFamily::Gpt2 ? gpt2(model_, in) : llama(model_, in);
    }

    const DeviceSpec& target_;
    const ModelConfig& model_;
    DType type_;
    Quantization quantization_;
    std::int64_t pages_;
    std::int64_t pagesPerSequence_;
};

}  // namespace

DecoderPlan DecoderPlan::make(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& options) {
    const std::int64_t context = options.context.value();
    const std::int64_t chunk = options.chunk.value();
    const std::int64_t pagesPerSequence = ceilDiv(context, cachePageTokens);
    const std::int64_t pages = options.cacheTokens.value() / cachePageTokens;
    const DecoderGraphs decoder{target, model, options.type.value(), options.quantization, pages, pagesPerSequence};

    std::vector<Graph> graphs;
    const auto addRung = [&](auto build, std::int64_t rows) {
        graphs.push_back((decoder.*build)(rows));
        return Rung{graphs.size() - 1, rows};
    };
    const auto addLadder = [&](auto build, std::int64_t smallest, std::int64_t largest) {
        Ladder ladder;
        for (std::int64_t rows = smallest; rows < largest; rows *= 2) ladder.push_back(addRung(build, rows));
        ladder.push_back(addRung(build, largest));
        return ladder;
    };
    Ladder prefill = addLadder(&DecoderGraphs::prefill, smallestChunk, chunk);
    Ladder step = addLadder(&DecoderGraphs::step, 1, options.sequences);
    const Rung score = addRung(&DecoderGraphs::score, std::min(scoreRows, chunk));

    const Plan plan{graphs};
    Footprint footprint = plan.footprint();
    footprint.pinned += sizeof(std::int32_t) * Engine::maxStepsInFlight * options.sequences;
    return {plan, footprint, context, options.sequences, pagesPerSequence, pages, std::move(prefill), std::move(step),
            score};
}

}  // namespace keel
