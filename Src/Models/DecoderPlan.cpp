module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Compute/Arithmetic.h"

module Keel.Models;

import Keel.Operations;
import :Cache;
import :Engine;
import :ShapeBuckets;
import :Support;

namespace keel {
namespace {

// Scoring needs every row's logits, which at this size take no more room than a prompt chunk's activations.
constexpr std::int64_t scoreRows = 128;
constexpr std::int64_t smallestChunk = 8;

/// The blocks take the format asked for. The head's errors reach the logits directly, so it keeps eight bits: Int8 on a
/// CPU, where that is the more exact and the faster. A GPU has only FP8, which is too coarse for a tied head.
PolicyByName policyOf(const DeviceSpec& target, const CheckpointNames& names, Quantization quantization) {
    const Quantization ofHead = target.type == DeviceType::Cpu ? Quantization::Int8
                                : names.tiedTo                 ? Quantization::None
                                                               : Quantization::Fp8;
    return [=, head = names.tiedTo.value_or(names.head) + ".weight",
            ofBlocks = quantizeBlocks(names, quantization)](std::string_view name) {
        return quantization != Quantization::None && name == head ? ParameterPolicy{ofHead} : ofBlocks(name);
    };
}

struct DecoderGraphs {
    /// A chunk of one prompt, and a token sampled from its last row.
    Graph prefill(std::int64_t rows) const {
        Graph graph{target, policy};
        const DecoderInputs in = chunk(graph, rows);
        const Value lastRow = graph.input("chunk.lastRow", DType::I32, {1});
        const Value lastToken = graph.input("chunk.lastToken", DType::I32, {1});
        const Value lastPosition = graph.input("chunk.lastPosition", DType::I32, {1});
        graph.output("chunk.sampled", draw("chunk", logits(pickRows(hidden(in), lastRow)), lastToken, lastPosition));
        return graph;
    }

    Graph score(std::int64_t rows) const {
        Graph graph{target, policy};
        const Value targets = graph.input("chunk.targets", DType::I32, {rows});
        graph.output("chunk.logProbs", logProbability(logits(hidden(chunk(graph, rows))), targets));
        return graph;
    }

    /// One token for each slot.
    Graph step(std::int64_t rows) const {
        Graph graph{target, policy};
        const DecoderInputs in = inputs(graph, "step", rows, std::nullopt);
        const Value sampled = draw("step", logits(hidden(in)), in.tokens, in.positions);
        advance(sampled, in.tokens, in.positions);
        graph.output("step.sampled", sampled);
        return graph;
    }

    DecoderInputs chunk(Graph& graph, std::int64_t rows) const {
        return inputs(graph, "chunk", rows, graph.input("chunk.offsets", DType::I32, {2}));
    }

    DecoderInputs inputs(Graph& graph, const std::string& pass, std::int64_t rows,
                         const std::optional<Value>& offsets) const {
        const Value positions = graph.input(pass + ".positions", DType::I32, {rows});
        const Value tokens = graph.input(pass + ".tokens", DType::I32, {rows});
        const auto sequences = [&](const char* table, std::int64_t pages) {
            return Sequences{positions, offsets,
                             graph.input(pass + table, DType::I32, {offsets ? 1 : rows, cache.pagesPerSequence}),
                             pages};
        };
        const Sequences paged = sequences(".pageTable", cache.pages);
        const Sequences rings = cache.hasRings() ? sequences(".ringTable", cache.ringPages + cache.sparePages) : paged;
        const auto names = std::make_shared<std::set<std::string>>();
        const auto attend = [=, ringWindow = cache.window](const Value& qkv, std::string_view name,
                                                           const AttentionOptions& layer) {
            require(names->emplace(name).second, "two layers' attention is called '{}', so they would share a KV cache",
                    name);
            return attention(qkv, name, layer.window && *layer.window <= ringWindow ? rings : paged, layer);
        };
        return {options.type.value(), tokens, positions, attend};
    }

    Value hidden(const DecoderInputs& in) const {
        Value rows = decoder.hidden(in);
        requireHidden(model, rows, in.tokens.shape()[0]);
        return rows;
    }

    Value logits(const Value& rows) const {
        Value scores = decoder.head(rows);
        requireLogits(model, scores, {rows.shape()[0], decoder.vocabulary});
        return scores;
    }

    Value draw(const std::string& pass, const Value& scores, const Value& tokens, const Value& positions) const {
        const std::int64_t rows = scores.shape().rows();
        const Value settings = samplingInput(scores.graph(), pass + ".sampling", rows);
        const Value seen = scores.graph().input(pass + ".seen", DType::U8, {rows, ceilDiv(model.vocabulary, 8)});
        return sample(penalizeRepeats(scores, settings, seen, tokens), settings, positions);
    }

    const DeviceSpec& target;
    const ModelConfig& model;
    const GeneratorOptions& options;
    const DecoderSpec& decoder = model.spec().decoder.value();
    PolicyByName policy = policyOf(target, decoder.names, options.quantization);
    CacheSizes cache{decoder, options};
};

}  // namespace

DecoderPlan DecoderPlan::make(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& options) {
    const std::int64_t chunk = options.chunk.value();
    const DecoderGraphs decoder{target, model, options};

    std::vector<Graph> graphs;
    ShapeBuckets prefill{graphs, smallestChunk, chunk, std::bind_front(&DecoderGraphs::prefill, &decoder)};
    ShapeBuckets step{graphs, 1, options.sequences, std::bind_front(&DecoderGraphs::step, &decoder)};
    const ShapeBucket score{graphs.size(), std::min(scoreRows, chunk)};
    graphs.push_back(decoder.score(score.rows));

    const Plan plan{graphs};
    requireBlocks(model, model.spec().decoder.value().names, plan);
    Footprint footprint = plan.footprint();
    footprint.pinned += sizeof(std::int32_t) * Engine::maxStepsInFlight * options.sequences;
    return {plan,          footprint,          options.context.value(), options.sequences,
            decoder.cache, std::move(prefill), std::move(step),         score};
}

}  // namespace keel
