module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Compute/Arithmetic.h"

module Keel.Models;

import :Checkpoint;
import :ShapeBuckets;
import :TextPlan;

namespace keel {
namespace {

using Ids = std::vector<std::int32_t>;

constexpr std::int64_t smallestPass = 16;

/// Room for results is set aside at this rate. Shorter texts leave part of a pass unused.
std::int64_t textsIn(std::int64_t rows) {
    constexpr std::int64_t rowsPerText = 8;
    return ceilDiv(rows, rowsPerText);
}

/// Pooling does that, given each row as a sequence of its own.
Value toUnitLength(const Value& x, const std::string& name) {
    Ids offsets(x.shape().rows() + 1);
    std::iota(offsets.begin(), offsets.end(), 0);
    const Value eachRow = x.graph().constant(formatted("eachRow({})", offsets.size()), DType::I32,
                                             {std::ssize(offsets)}, std::as_bytes(std::span{offsets}));
    return pool(x, eachRow, {.poolings = {Pooling::First}, .unitLength = true}, name);
}

Value applyDense(Value x, const DenseModule& dense, const std::string& prefix) {
    if (dense.unitLengthInput) x = toUnitLength(x, prefix + "normalize");
    LinearOptions options{.features = dense.features, .bias = dense.bias, .activation = dense.activation};
    if (dense.residual) {
        options.residual = x.shape().width() == dense.features
                               ? x
                               : linear(x, prefix + "residual", {.features = dense.features, .bias = false});
    }
    return linear(x, prefix + "linear", options);
}

Value embeddingsOf(const Value& hidden, const Value& offsets, const SentenceConfig& sentence) {
    const bool endsHere = sentence.dense.empty();
    PoolOptions options{
        .poolings = sentence.poolings, .unitLength = endsHere && sentence.unitLength, .fp32Output = true};
    if (!sentence.poolsPrompt)
        options.skipped = hidden.graph().input("promptTokens", DType::I32, {offsets.shape().elements() - 1});
    Value x = pool(hidden, offsets, options);
    for (std::size_t i = 0; i < sentence.dense.size(); ++i) x = applyDense(x, sentence.dense[i], densePrefix(i));
    return !endsHere && sentence.unitLength ? toUnitLength(x, "normalize") : x;
}

Graph graphOf(const DeviceSpec& target, const ModelConfig& model, const TextEncoderOptions& options,
              std::int64_t rows) {
    const TextEncoderSpec& encoder = model.spec().textEncoder.value();
    Graph graph{target, detail::quantizeBlocks(model, encoder.names, options.quantization)};
    const auto input = [&](const char* name, std::int64_t count) { return graph.input(name, DType::I32, {count}); };
    const TextInputs in{options.type.value(), input("tokens", rows), input("positions", rows), input("segments", rows),
                        input("offsets", textsIn(rows) + 1)};
    const Value hidden = encoder.hidden(in);
    detail::requireHidden(model, hidden, rows);
    graph.output("hidden", hidden);
    graph.output("embeddings", embeddingsOf(hidden, in.offsets, encoder.sentence));
    if (encoder.labels.names.empty()) return graph;

    const Value logits = encoder.classify(hidden, in);
    detail::requireLogits(model, logits,
                          {encoder.labels.areOfTokens ? rows : textsIn(rows), std::ssize(encoder.labels.names)});
    graph.output("logits", logits);
    return graph;
}

}  // namespace

TextPlan TextPlan::make(const DeviceSpec& target, const ModelConfig& model, const TextEncoderOptions& options) {
    std::vector<Graph> graphs;
    ShapeBuckets buckets{graphs, smallestPass, options.chunk.value(),
                         [&](std::int64_t rows) { return graphOf(target, model, options, rows); }};
    const Plan plan{graphs};
    detail::requireBlocks(model, model.spec().textEncoder.value().names, plan);
    return {plan, std::move(buckets), options.context.value()};
}

TextPass::TextPass(const TextPlan& plan, std::span<const Encoding> left, std::int64_t tokensLeft) {
    const std::int64_t usual = plan.buckets.nextPass(tokensLeft, cheapPaddingOn(plan.plan.target())).rows;
    bucket = plan.buckets.holding(std::max(usual, std::ssize(left.front().ids)));
    for (const Encoding& text : left) {
        if (tokens + std::ssize(text.ids) > bucket.rows || std::ssize(texts) == textsIn(bucket.rows)) break;
        tokens += std::ssize(text.ids);
        texts = left.first(texts.size() + 1);
    }
}

void TextPass::writeTo(Network& network, const TextEncoderSpec& model, std::int32_t promptTokens) const {
    Ids ids(bucket.rows, -1);
    Ids positions(bucket.rows, -1);
    Ids segments(bucket.rows, 0);
    Ids offsets(textsIn(bucket.rows) + 1, static_cast<std::int32_t>(tokens));
    std::int32_t row = 0;
    for (std::size_t text = 0; text < texts.size(); ++text) {
        offsets[text] = row;
        std::ranges::copy(texts[text].ids, ids.begin() + row);
        std::ranges::copy(texts[text].segments, segments.begin() + row);
        detail::countPositions(texts[text].ids, model.positionsAfterId, std::span{positions}.subspan(row));
        row += static_cast<std::int32_t>(texts[text].ids.size());
    }
    network.write("tokens", ids);
    network.write("positions", positions);
    network.write("segments", segments);
    network.write("offsets", offsets);
    if (!model.sentence.poolsPrompt) network.write("promptTokens", Ids(textsIn(bucket.rows), promptTokens));
}

}  // namespace keel
