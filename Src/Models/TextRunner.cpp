module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Compute/Widen.h"

module Keel.Models;

import :Checkpoint;
import :TextPlan;
import :TextRunner;

namespace keel {
namespace {

/// Fills `numbers` from the start of a floating tensor.
void download(IExecutionContext& context, const TensorView& tensor, std::span<float> numbers) {
    readWidened(tensor.type, numbers, [&](std::span<std::byte> bytes) { context.download(bytes, tensor.data); });
}

}  // namespace

TextRunner::TextRunner(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                       const TextEncoderOptions& options)
    : model_(model),
      plan_(TextPlan::make(context.getSpec(), model, options)),
      network_(bindCheckpoint(context, model, spec().names, plan_.plan, weights,
                              {options.replay, options.onProgress, options.memory})) {}

void TextRunner::check(std::size_t index, const Encoding& text) const {
    const auto requireBelow = [&](const std::vector<std::int32_t>& values, std::int64_t limit, std::string_view what) {
        if (values.empty()) return;
        if (const auto [low, high] = std::ranges::minmax(values); low < 0 || high >= limit) {
            throw TextError(
                index, formatted("has the {0} {1}, and the model has {2} {0}s", what, low < 0 ? low : high, limit));
        }
    };
    if (text.ids.empty()) throw TextError(index, "has no tokens");
    if (std::ssize(text.ids) > plan_.context) {
        throw TextTooLong(index, formatted("has {} tokens, past the context of {} (the model allows up to {}), and "
                                           "truncation was not asked for",
                                           text.ids.size(), plan_.context, spec().contextLimit));
    }
    if (!text.segments.empty() && text.segments.size() != text.ids.size()) {
        throw TextError(index, formatted("has {} segments for {} ids", text.segments.size(), text.ids.size()));
    }
    requireBelow(text.ids, spec().vocabulary, "id");
    if (spec().segments) requireBelow(text.segments, *spec().segments, "segment");
}

void TextRunner::run(std::span<const Encoding> texts, const TextOutput& output,
                     const std::function<void(std::span<const float>)>& take) {
    const auto onContext = detail::internalsOf(network_.context()).use.claim();
    std::int64_t tokensLeft = 0;
    for (std::size_t index = 0; index < texts.size(); ++index) {
        check(index, texts[index]);
        tokensLeft += std::ssize(texts[index].ids);
    }
    std::vector<float> rows;
    const auto width = static_cast<std::size_t>(widthOf(output.name));
    const auto takeRows = [&] {
        for (std::size_t start = 0; start < rows.size(); start += width) take(std::span{rows}.subspan(start, width));
    };
    while (!texts.empty()) {
        const TextPass pass{plan_, texts, tokensLeft};
        pass.writeTo(network_, spec(), output.promptTokens);
        network_.run(pass.bucket.graph);
        takeRows();  // The last pass's, while a GPU works on this one.
        rows.resize((output.isOfTokens ? pass.tokens : std::ssize(pass.texts)) * width);
        download(network_.context(), network_.view(output.name, pass.bucket.graph), rows);
        texts = texts.subspan(pass.texts.size());
        tokensLeft -= pass.tokens;
    }
    takeRows();
}

}  // namespace keel
