module;

#include <algorithm>
#include <array>
#include <cstddef>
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
import :DecoderPlan;
import :ShapeBuckets;
import :Span;
import :Speculator;
import :Steerer;

namespace keel {
namespace {

// Scoring needs every row's logits, which at this size take no more room than a prompt chunk's activations.
constexpr std::int64_t scoreRows = 128;
constexpr std::int64_t smallestMixedPass = 2;

/// The blocks take the format asked for. The head's errors reach the logits directly, so it keeps eight bits: Int8 on a
/// CPU, where that is the more exact and the faster. A GPU has only FP8, which is too coarse for a tied head.
PolicyByName policyOf(const DeviceSpec& target, const ModelConfig& model, Quantization quantization) {
    const CheckpointNames& names = model.spec().decoder.value().names;
    const Quantization ofHead = target.type == DeviceType::Cpu ? Quantization::Int8
                                : names.tiedTo                 ? Quantization::None
                                                               : Quantization::Fp8;
    return [=, head = names.tiedTo.value_or(names.head) + ".weight",
            ofBlocks = detail::quantizeBlocks(model, names, quantization)](std::string_view name) {
        return quantization != Quantization::None && name == head ? ParameterPolicy{ofHead} : ofBlocks(name);
    };
}

std::int64_t mostDraws(const DeviceSpec& target, const GeneratorOptions& options) {
    const std::int64_t sequences = options.sequences;
    return std::max(sequences,
                    std::min(sequences * (1 + options.speculativeTokens.value()), Speculator::mostRows(target)));
}

struct DecoderGraphs {
    /// One token for each sequence.
    Graph step(std::int64_t rows) const {
        Graph graph{target, policy};
        const DecoderInputs in = inputs(graph, rows, std::nullopt);
        advance(draw(hidden(in), in.tokens, in.positions), in.tokens, in.positions);
        return graph;
    }

    /// Any spans, as far as the rows that tokens are drawn from.
    Graph blocks(std::int64_t rows) {
        Graph graph{target, policy};
        DecoderInputs in = inputs(graph, rows, std::min<std::int64_t>(rows, options.sequences));
        const Value picks = graph.input("pass.picks", DType::I32, {std::min(rows, draws)});
        if (rows > draws) in.picks = picks;
        const Value found = hidden(in);
        graph.output("pass.picked", found.shape()[0] == rows ? pickRows(found, picks) : found);
        hiddenType = found.type();
        hiddenWidth = found.shape().width();
        return graph;
    }

    /// After blocks(), which finds what a hidden row is.
    Graph head(std::int64_t rows) const {
        Graph graph{target, policy};
        const Value picked = graph.input("head.hidden", hiddenType, {rows, hiddenWidth});
        const Value tokens = graph.input("head.tokens", DType::I32, {rows});
        draw(picked, tokens, graph.input("head.positions", DType::I32, {rows}));
        return graph;
    }

    Graph score(std::int64_t rows) const {
        Graph graph{target, policy};
        const Value targets = graph.input("score.targets", DType::I32, {rows});
        graph.output("score.logProbs", logProbability(logits(hidden(inputs(graph, rows, 1))), targets));
        return graph;
    }

    /// With no count of spans, each row is a sequence.
    DecoderInputs inputs(Graph& graph, std::int64_t rows, std::optional<std::int64_t> spans) const {
        const Value positions = graph.input("pass.positions", DType::I32, {rows});
        const Value tokens = graph.input("pass.tokens", DType::I32, {rows});
        const auto offsets =
            spans ? std::optional{graph.input("pass.offsets", DType::I32, {*spans + 1})} : std::nullopt;
        std::vector<Sequences> groups;
        for (std::size_t group = 0; group < cache.size(); ++group) {
            const TensorShape table{spans.value_or(rows), cache.front().pagesKept};
            groups.push_back({positions, offsets, graph.input(pageTableNames[group], DType::I32, table),
                              cache[group].pages, options.cacheQuantization});
        }
        const auto names = std::make_shared<std::set<std::string>>();
        const auto attend = [=, window = cache.back().window](const Value& qkv, std::string_view name,
                                                              const AttentionOptions& layer) {
            require(names->emplace(name).second, "two layers' attention is called '{}', so they would share a KV cache",
                    name);
            return attention(qkv, name, layer.window && *layer.window <= window ? groups.back() : groups.front(),
                             layer);
        };
        return {options.type.value(), tokens, positions, attend};
    }

    Value hidden(const DecoderInputs& in) const {
        Value rows = decoder.hidden(in);
        const bool isPicked = in.picks && rows.shape().rank() == 2 && rows.shape()[0] == in.picks->shape()[0];
        detail::requireHidden(model, rows, (isPicked ? *in.picks : in.tokens).shape()[0]);
        return rows;
    }

    Value logits(const Value& rows) const { return linear(rows, decoder.headName(), decoder.headLayer()); }

    Value draw(const Value& rows, const Value& tokens, const Value& positions) const {
        Graph graph = rows.graph();
        const std::int64_t count = rows.shape().rows();
        const Value settings = samplingInput(graph, "head.sampling", count);
        const Value seen = graph.input("head.seen", DType::U8, {count, ceilDiv(model.vocabulary, 8)});
        const Value scores = logits(rows);
        graph.output("head.logits", scores);
        Value drawn = sample(penalizeRepeats(scores, settings, seen, tokens), settings, positions);
        graph.output("head.drawn", drawn);
        return drawn;
    }

    const DeviceSpec& target;
    const ModelConfig& model;
    const GeneratorOptions& options;
    const DecoderSpec& decoder = model.spec().decoder.value();
    PolicyByName policy = policyOf(target, model, options.quantization);
    std::vector<CacheGroup> cache = CacheGroup::of(decoder, options);
    std::int64_t draws = mostDraws(target, options);
    DType hiddenType = DType::F32;
    std::int64_t hiddenWidth = 0;
};

}  // namespace

DecoderPlan DecoderPlan::make(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& options) {
    DecoderGraphs decoder{target, model, options};
    const std::int64_t chunk = options.chunk.value();
    // However many sequences are decoding, a prompt gets half a chunk.
    const std::int64_t mostRows = std::max({chunk, options.sequences - 1 + ceilDiv(chunk, 2), decoder.draws});
    // A lone sequence can choose its chunks to fit, and a batch is whatever has come.
    const Spacing spacing = options.sequences > 1 ? Spacing::Fine : Spacing::Doubling;

    std::vector<Graph> graphs;
    ShapeBuckets mixed{graphs, smallestMixedPass, mostRows, std::bind_front(&DecoderGraphs::blocks, &decoder), spacing};
    ShapeBuckets heads{graphs, 1, decoder.draws, std::bind_front(&DecoderGraphs::head, &decoder), spacing};
    ShapeBuckets steps{graphs, 1, options.sequences, std::bind_front(&DecoderGraphs::step, &decoder), spacing};
    const auto steer = [&](std::int64_t rows) {
        return steeredDraws(target, rows, model.vocabulary, options.context.value());
    };
    ShapeBuckets steered{graphs, 1, decoder.draws, steer, spacing};
    const ShapeBucket score{graphs.size(), std::min(scoreRows, chunk)};
    graphs.push_back(decoder.score(score.rows));

    const Plan plan{graphs};
    detail::requireBlocks(model, model.spec().decoder.value().names, plan);
    Footprint footprint = plan.footprint();
    footprint.pinned +=
        (sizeof(std::int32_t) + logProbsPerDraw * sizeof(TokenLogProb)) * mostPassesInFlight * decoder.draws;
    return {.plan = plan,
            .footprint = footprint,
            .cache = decoder.cache,
            .limits = {options.context.value(), options.sequences, chunk, decoder.draws, std::move(steps),
                       std::move(mixed), cheapPaddingOn(target)},
            .heads = std::move(heads),
            .steered = std::move(steered),
            .score = score};
}

}  // namespace keel
