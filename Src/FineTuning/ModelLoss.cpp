module;

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Names.h"
#include "Common/Require.h"

module Keel.FineTuning;

import Keel.Graph;
import Keel.Models;
import Keel.Operations;
import Keel.Training;
import :ExampleReaders;
import :ModelLoss;

namespace keel {
namespace {

using Ids = std::vector<std::int32_t>;

Value idsInput(Graph& graph, std::string_view name, std::int64_t count) {
    return graph.input(name, DType::I32, {count});
}

LossOptions overAllTerms(Graph& graph) {
    return {.divisor = graph.input("batch.terms", DType::F32, {1})};
}

bool has(std::string_view name, std::string_view part) {
    return name.find(part) != std::string_view::npos;
}

bool endsIn(std::string_view layer, const std::string& ending) {
    return layer == ending || layer.ends_with("." + ending);
}

/// A block's name ends with the first number after `start`, as "encoder.layer.3." does.
std::vector<std::string> blocksOf(const Plan& plan, const std::string& start) {
    std::map<std::pair<std::size_t, std::string>, std::string> blocks;  // Shorter numbers come first.
    for (const std::string& name : plan.storedNames()) {
        const std::size_t number = name.find_first_of("0123456789", start.size());
        const std::size_t end = name.find('.', number);
        if (!name.starts_with(start) || end == std::string::npos) continue;
        blocks[{end - number, name.substr(0, end)}] = name.substr(0, end + 1);
    }
    std::vector<std::string> ordered;
    ordered.reserve(blocks.size());
    for (const auto& [key, block] : blocks) ordered.push_back(block);
    return ordered;
}

}  // namespace

ModelLoss::ModelLoss(const DeviceSpec& target, const ModelConfig& model, const ModelTrainerOptions& options)
    : model_(model),
      options_(options),
      ranks_(target.rank.count),
      outline_(outlineOn(target, true)),
      blocks_(blocksOf(outline_, names().blocks)) {
    detail::requireBlocks(model, names(), outline_);
    hasExperts_ = std::ranges::any_of(outline_.storedNames(), [](const auto& name) { return has(name, ".experts."); });
    require(!hasExperts_ || options.loraRank > 0, "a model with experts cannot be trained whole yet; give it a LoRA");
    if (hasExperts_) outline_ = outlineOn(target, true);
    const std::vector<std::string> weights = outline_.storedNames();
    for (const std::string& ending : options.loraLayers) {
        require(std::ranges::any_of(weights, [&](const auto& name) { return endsIn(layerAdaptedBy(name), ending); }),
                "no linear layer in the blocks of this {} model is called '{}'", model.modelType, ending);
    }
    if (model.generatesByDefault()) return;
    const std::vector<std::string> body = outlineOn(target, false).storedNames();
    head_.insert(weights.begin(), weights.end());
    for (const std::string& name : body) head_.erase(name);
}

const CheckpointNames& ModelLoss::names() const {
    const ModelSpec& spec = model_.spec();
    return model_.generatesByDefault() ? spec.decoder.value().names : spec.textEncoder.value().names;
}

Plan ModelLoss::outlineOn(const DeviceSpec& target, bool hasHead) const {
    constexpr std::int64_t rows = 16;
    Graph graph{target, policy(), Purpose::Validation};
    if (model_.generatesByDefault()) {
        graph.output("batch.loss", lossOfDecoder(graph, rows, 1));
    } else if (hasHead) {
        graph.output("batch.loss", lossOfClassifier(graph, rows, 1));
    } else {
        graph.output("batch.hidden", model_.spec().textEncoder.value().hidden(textInputs(graph, rows, 1)));
    }
    return Plan{graph};
}

PolicyByName ModelLoss::policy() const {
    return [blocks = names().blocks, options = options_, head = head_,
            formats = detail::quantizeBlocks(model_, names(), options_.quantization),
            hasExperts = hasExperts_](std::string_view name) -> ParameterPolicy {
        const bool isInBlock = name.starts_with(blocks);
        if (options.loraRank == 0) return {.dropout = isInBlock ? options.dropout : 0};
        if (!layerAdaptedBy(name).empty() || head.contains(name)) return {};
        if (!isInBlock) return {.frozen = true};

        ParameterPolicy policy = formats(name);
        policy.frozen = true;
        const auto isNamed = [&](const std::string& ending) { return endsIn(layerOf(name), ending); };
        // PEFT does not take a router or a stack of experts for a linear layer.
        const bool isUsual = !hasExperts || has(name, "attn") || has(name, "attention");
        const bool isChosen = options.loraLayers.empty() ? isUsual : std::ranges::any_of(options.loraLayers, isNamed);
        if (isChosen && name.ends_with(".weight"))
            policy.lora = Lora{options.loraRank, options.loraAlpha.value(), options.dropout};
        return policy;
    };
}

bool ModelLoss::isRedrawn(std::string_view name) const {
    if (!options_.hasNewHead || !head_.contains(name)) return false;
    // A decoder's names.head is that of its tokens, and its classifier has only one layer.
    return model_.isDecoder() || layerOf(name) == names().head;
}

TrainerOptions ModelLoss::trainerOptions() const {
    TrainerOptions trainer{.optimizer = options_.optimizer,
                           .policy = policy(),
                           .accumulates = options_.passes > ranks_,
                           .recomputed = {blocks_.begin(), blocks_.begin() + options_.recomputedBlocks.value_or(0)},
                           .validates = options_.validates,
                           .seed = options_.seed,
                           .network = {.replay = options_.replay, .onProgress = options_.onProgress}};
    if (options_.hasNewHead) trainer.isNew = [head = head_](std::string_view name) { return head.contains(name); };
    return trainer;
}

Value ModelLoss::operator()(Graph& graph) const {
    const std::int64_t rows = options_.chunk.value();
    const std::int64_t examples = options_.examples.value();
    return model_.generatesByDefault() ? lossOfDecoder(graph, rows, examples) : lossOfClassifier(graph, rows, examples);
}

Value ModelLoss::lossOfDecoder(Graph& graph, std::int64_t rows, std::int64_t examples) const {
    const DecoderSpec& decoder = model_.spec().decoder.value();
    const Value positions = idsInput(graph, "batch.positions", rows);
    const Value offsets = idsInput(graph, "batch.offsets", examples + 1);
    const auto attention = [&](const Value& qkv, std::string_view name, const AttentionOptions& options) {
        return causalAttention(qkv, name, positions, offsets, options);
    };
    const auto deltaNet = [&](const Value& qkvz, const Value& rates, std::string_view name,
                              const DeltaNetOptions& options) {
        return gatedDeltaNet(qkvz, rates, name, offsets, options);
    };
    const Value hidden = decoder.hidden(
        {options_.type.value(), idsInput(graph, "batch.tokens", rows), positions, attention, std::nullopt, deltaNet});
    detail::requireHidden(model_, hidden, rows);
    LinearOptions head = decoder.headLayer();
    head.fp32Output = false;  // As under PyTorch's autocast. It halves the bytes that the loss reads.
    return linearCrossEntropy(hidden, decoder.headName(), head, idsInput(graph, "batch.targets", rows),
                              overAllTerms(graph));
}

TextInputs ModelLoss::textInputs(Graph& graph, std::int64_t rows, std::int64_t examples) const {
    return {options_.type.value(), idsInput(graph, "batch.tokens", rows), idsInput(graph, "batch.positions", rows),
            idsInput(graph, "batch.segments", rows), idsInput(graph, "batch.offsets", examples + 1)};
}

Value ModelLoss::lossOfClassifier(Graph& graph, std::int64_t rows, std::int64_t examples) const {
    const TextEncoderSpec& encoder = model_.spec().textEncoder.value();
    const TextInputs in = textInputs(graph, rows, examples);
    const Value hidden = encoder.hidden(in);
    detail::requireHidden(model_, hidden, rows);
    const Value logits = encoder.classify(hidden, in);
    detail::requireLogits(model_, logits, {examples, std::ssize(encoder.labels.names)});
    if (picksOneLabel(encoder.labels))
        return crossEntropy(logits, idsInput(graph, "batch.targets", examples), overAllTerms(graph));

    // A place with no example gets logits that cost nothing against a score of zero, and pass no gradient back.
    const bool isRegression = encoder.labels.problem == ProblemType::Regression;
    const Value scores = graph.input("batch.scores", DType::F32, logits.shape());
    const std::vector<float> costless(logits.shape().elements(), isRegression ? 0 : -1e4F);
    const Value filler =
        graph.constant("batch.costless", DType::F32, logits.shape(), std::as_bytes(std::span{costless}));
    const Value masked = where(graph.input("batch.isUsed", DType::F32, logits.shape()), logits, filler);
    return isRegression ? squaredError(masked, scores, overAllTerms(graph))
                        : binaryCrossEntropy(masked, scores, overAllTerms(graph));
}

void ModelLoss::check(const Example& example) const {
    const std::int64_t rows = rowsOf(example, model_);
    require(rows > 0, "it has too few tokens to learn from");
    require(rows <= options_.context, "it takes {} rows, and the context is {}", rows, options_.context.value());
    requireReadable(example.ids, std::ssize(example.ids), model_.vocabulary);
    const auto requireOneEach = [&](const auto& list, std::string_view name) {
        require(list.empty() || list.size() == example.ids.size(), "it has {} ids and {} {}", example.ids.size(),
                list.size(), name);
    };
    if (model_.generatesByDefault()) return requireOneEach(example.learnt, "marks of what is learnt");

    const TextEncoderSpec& encoder = model_.spec().textEncoder.value();
    requireOneEach(example.segments, "segments");
    for (const std::int32_t segment : example.segments) {
        require(!encoder.segments || (segment >= 0 && segment < *encoder.segments),
                "it has the segment {}, and the model has {}", segment, encoder.segments.value_or(0));
    }
    const std::size_t labels = encoder.labels.names.size();
    if (picksOneLabel(encoder.labels)) {
        require(example.label >= 0 && std::cmp_less(example.label, labels), "its label is {}, and the model has {}",
                example.label, labels);
    } else {
        require(example.scores.size() == labels, "it has {} scores for {} labels", example.scores.size(), labels);
    }
}

std::string_view layerAdaptedBy(std::string_view name) {
    return name.ends_with(".lora_A.weight") || name.ends_with(".lora_B.weight") ? layerOf(layerOf(name)) : "";
}

std::int64_t termsOf(const Example& example, const ModelConfig& model) {
    if (!model.generatesByDefault())
        return picksOneLabel(model.spec().textEncoder.value().labels) ? 1 : std::ssize(example.scores);
    return example.learnt.empty() ? rowsOf(example, model)
                                  : std::count(example.learnt.begin() + 1, example.learnt.end(), true);
}

void ModelLoss::write(Trainer& trainer, std::span<const Example> examples, std::int64_t terms) const {
    const TextEncoderSpec* const encoder = model_.generatesByDefault() ? nullptr : &model_.spec().textEncoder.value();
    const auto writePadded = [&](std::string_view name, auto values, std::int64_t count, auto padding) {
        values.resize(count, padding);
        trainer.write(name, values);
    };
    Ids tokens;
    Ids positions;
    Ids segments;
    Ids offsets{0};
    Ids targets;
    std::vector<float> scores;
    for (const Example& example : examples) {
        const auto read = std::span{example.ids}.first(rowsOf(example, model_));
        tokens.insert(tokens.end(), read.begin(), read.end());
        positions.resize(tokens.size());
        detail::countPositions(read, encoder != nullptr ? encoder->positionsAfterId : std::nullopt,
                               std::span{positions}.last(read.size()));
        offsets.push_back(static_cast<std::int32_t>(tokens.size()));
        if (encoder != nullptr) {
            segments.insert(segments.end(), example.segments.begin(), example.segments.end());
            segments.resize(tokens.size());
            targets.push_back(example.label);
            scores.insert(scores.end(), example.scores.begin(), example.scores.end());
            continue;
        }
        for (std::size_t next = 1; next < example.ids.size(); ++next)
            targets.push_back(example.learnt.empty() || example.learnt[next] ? example.ids[next] : -1);
    }

    const std::int64_t rows = options_.chunk.value();
    const std::int64_t places = options_.examples.value();
    // The trainer takes the mean of the ranks' losses.
    trainer.write("batch.terms", std::array{static_cast<float>(terms) / static_cast<float>(ranks_)});
    writePadded("batch.tokens", tokens, rows, -1);
    writePadded("batch.positions", positions, rows, -1);
    writePadded("batch.offsets", offsets, places + 1, offsets.back());
    if (encoder == nullptr) return writePadded("batch.targets", targets, rows, -1);
    writePadded("batch.segments", segments, rows, 0);
    if (picksOneLabel(encoder->labels)) return writePadded("batch.targets", targets, places, -1);
    const std::int64_t logits = places * std::ssize(encoder->labels.names);
    writePadded("batch.scores", scores, logits, 0.0F);
    writePadded("batch.isUsed", std::vector(scores.size(), 1.0F), logits, 0.0F);
}

}  // namespace keel
