module;

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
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
import Keel.Ranks;
import :Cache;
import :DecoderPlan;
import :ShapeBuckets;
import :Span;
import :Speculator;
import :StateCache;
import :Steerer;

namespace keel {
namespace {

// Scoring needs every row's logits, which at this size take no more room than a prompt chunk's activations.
constexpr std::int64_t scoreRows = 128;
constexpr std::int64_t smallestMixedPass = 2;

/// The blocks take the format asked for. The head's errors reach the logits directly, so it keeps eight bits: Int8 on a
/// CPU, where that is the more exact and the faster. A GPU has only FP8, which is too coarse for a tied head.
PolicyByName formatsOf(const DeviceSpec& target, const ModelConfig& model, Quantization quantization) {
    const CheckpointNames& names = model.spec().decoder.value().names;
    if (quantization == Quantization::Stored) return detail::quantizeBlocks(model, names, quantization);
    const Quantization ofHead = target.type == DeviceType::Cpu ? Quantization::Int8
                                : names.tiedTo                 ? Quantization::None
                                                               : Quantization::Fp8;
    return [=, head = names.tiedTo.value_or(names.head) + ".weight",
            ofBlocks = detail::quantizeBlocks(model, names, quantization)](std::string_view name) {
        return quantization != Quantization::None && name == head ? ParameterPolicy{ofHead} : ofBlocks(name);
    };
}

PolicyByName policyOf(const DeviceSpec& target, const ModelConfig& model, Quantization quantization) {
    return [formats = formatsOf(target, model, quantization)](std::string_view name) {
        ParameterPolicy policy = formats(name);
        policy.splits = true;
        return policy;
    };
}

std::int64_t mostDraws(const DeviceSpec& target, const GeneratorOptions& options) {
    const std::int64_t sequences = options.sequences;
    return std::max(sequences,
                    std::min(sequences * (1 + options.speculativeTokens.value()), Speculator::mostRows(target)));
}

/// A pass that checks drafts stores the state after each of its rows, since any of them may be the last that is right.
StateSizes stateSizes(const DecoderSpec& decoder, const GeneratorOptions& options, std::int64_t draws,
                      std::int64_t guessed) {
    if (!decoder.isRecurrent) return {};
    return {draws + guessed + options.snapshots.value(), options.snapshots.value(), guessed > 0};
}

/// Checks that a graph's layers keep out of each other's memory.
class LayerNames {
public:
    void addAttention(std::string_view name, const AttentionOptions& layer) {
        require(attention_.emplace(name).second, "two layers' attention is called '{}', so they would share a KV cache",
                name);
        if (!layer.cacheOf) {
            windowOfCache_.emplace(name, layer.window);
            return;
        }
        const auto owner = windowOfCache_.find(*layer.cacheOf);
        require(owner != windowOfCache_.end(),
                "'{}' shares the cache of '{}', which is no earlier layer with a cache of its own", name,
                *layer.cacheOf);
        require(owner->second == layer.window, "'{}' shares the cache of '{}', which has another window", name,
                *layer.cacheOf);
    }

    void addRecurrent(std::string_view name) {
        require(recurrent_.emplace(name).second, "two recurrent layers are called '{}', so they would share a state",
                name);
    }

private:
    std::set<std::string> attention_;
    std::set<std::string> recurrent_;
    std::map<std::string, std::optional<std::int64_t>> windowOfCache_;
};

/// Which sequence and position each of some rows has, as Sequences takes them.
struct RowLayout {
    Value positions;
    std::optional<Value> offsets;
    std::optional<Value> areLong;
};

struct DecoderGraphs {
    /// One token for each sequence.
    Graph step(std::int64_t rows) {
        Graph graph{target, policy};
        const DecoderInputs in = inputs(graph, rows, std::nullopt);
        advance(draw(hidden(in), in.tokens, in.positions), in.tokens, in.positions);
        return graph;
    }

    /// Any spans, as far as the rows that tokens are drawn from.
    Graph blocks(std::int64_t rows) {
        Graph graph{target, policy};
        DecoderInputs in = inputs(graph, rows, std::min<std::int64_t>(rows, options.sequences), rows > draws);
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

    Graph score(std::int64_t rows) {
        Graph graph{target, policy};
        const Value targets = graph.input("score.targets", DType::I32, {rows});
        graph.output("score.logProbs", logProbability(logits(hidden(inputs(graph, rows, 1))), targets));
        return graph;
    }

    /// With no count of spans, each row is a sequence.
    RowLayout layout(Graph graph, const std::string& name, std::int64_t rows, std::optional<std::int64_t> spans) const {
        RowLayout found{graph.input(name + ".positions", DType::I32, {rows})};
        if (spans) found.offsets = graph.input(name + ".offsets", DType::I32, {*spans + 1});
        if (shortContext < options.context) found.areLong = graph.input(name + ".areLong", DType::I32, {rows});
        return found;
    }

    DecoderInputs inputs(Graph& graph, std::int64_t rows, std::optional<std::int64_t> spans, bool hasPicks = false) {
        const RowLayout all = layout(graph, "pass", rows, spans);
        const Value tokens = graph.input("pass.tokens", DType::I32, {rows});
        std::vector<Value> tables;
        tables.reserve(cache.size());
        for (std::size_t group = 0; group < cache.size(); ++group) {
            tables.push_back(
                graph.input(pageTableNames[group], DType::I32, {spans.value_or(rows), cache.front().pagesKept}));
        }
        const auto names = std::make_shared<LayerNames>();
        const auto picked = std::make_shared<std::optional<RowLayout>>();
        const auto attend = [=, this](const Value& qkv, std::string_view name, const AttentionOptions& layer) {
            names->addAttention(name, layer);
            // A layer that stores no keys may be given only the rows that are wanted.
            const bool isPicked = hasPicks && layer.cacheOf && qkv.shape().rows() == draws;
            if (isPicked && !*picked) *picked = layout(qkv.graph(), "picks", draws, spans);
            attendsPicks |= isPicked;
            const auto& [positions, offsets, areLong] = isPicked ? picked->value() : all;
            const std::size_t group = layer.window && *layer.window <= cache.back().window ? cache.size() - 1 : 0;
            return attention(
                qkv, name, {positions, offsets, tables[group], cache[group].pages, options.cacheQuantization, areLong},
                layer);
        };
        std::optional<StateSlots> slots;
        if (decoder.isRecurrent) {
            slots =
                StateSlots{all.positions, all.offsets, graph.input("pass.loads", DType::I32, {spans.value_or(rows)}),
                           graph.input("pass.stores", DType::I32, {rows}), states.slots};
        }
        const auto recur = [=](const Value& qkvz, const Value& rates, std::string_view name,
                               const DeltaNetOptions& layer) {
            require(slots.has_value(), "'{}' calls deltaNet, so its decoder must set isRecurrent", name);
            names->addRecurrent(name);
            return gatedDeltaNet(qkvz, rates, name, *slots, layer);
        };
        return {options.type.value(), tokens, all.positions, attend, std::nullopt, recur};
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
        const Value scores = logits(rows);
        if (!target.rank.isFirst()) return shareDraws(positions);
        const std::int64_t count = rows.shape().rows();
        const Value settings = samplingInput(graph, "head.sampling", count);
        const Value seen = graph.input("head.seen", DType::U8, {count, ceilDiv(model.vocabulary, 8)});
        graph.output("head.logits", scores);
        return shareDraws(sample(penalizeRepeats(scores, settings, seen, tokens), settings, positions));
    }

    const DeviceSpec& target;
    const ModelConfig& model;
    const GeneratorOptions& options;
    std::int64_t guessed;
    const DecoderSpec& decoder = model.spec().decoder.value();
    PolicyByName policy = policyOf(target, model, options.quantization);
    std::vector<CacheGroup> cache = CacheGroup::of(decoder, options);
    std::int64_t draws = mostDraws(target, options);
    StateSizes states = stateSizes(decoder, options, draws, guessed);
    std::int64_t shortContext =
        std::min(options.context.value(), decoder.shortContext.value_or(options.context.value()));
    DType hiddenType = DType::F32;
    std::int64_t hiddenWidth = 0;
    bool attendsPicks = false;
};

}  // namespace

DecoderPlan DecoderPlan::make(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& options,
                              std::int64_t guessed) {
    DecoderGraphs decoder{target, model, options, guessed};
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
    constexpr std::size_t bytesPerDraw = sizeof(std::int32_t) + logProbsPerDraw * sizeof(TokenLogProb);
    if (target.rank.isFirst()) footprint.pinned += bytesPerDraw * mostPassesInFlight * decoder.draws;
    return {.plan = plan,
            .footprint = footprint,
            .cache = decoder.cache,
            .states = decoder.states,
            .limits = {options.context.value(), options.sequences, chunk, decoder.draws, std::move(steps),
                       std::move(mixed), cheapPaddingOn(target), decoder.shortContext},
            .heads = std::move(heads),
            .steered = std::move(steered),
            .score = score,
            .attendsPicks = decoder.attendsPicks};
}

}  // namespace keel
