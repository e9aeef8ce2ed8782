module;

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Require.h"

module Keel.Models;

import :DecoderAsEncoder;

namespace keel {

Value attendCausally(const Value& qkv, std::string_view name, const TextInputs& in, const AttentionOptions& options) {
    return causalAttention(qkv, name, in.positions, in.offsets, options);
}

Value attendBothWays(const Value& qkv, std::string_view name, const TextInputs& in, const AttentionOptions& options) {
    require(!options.softCap && !options.sinks, "node '{}': attention both ways takes no soft cap or sinks", name);
    const auto reach = options.window ? std::optional{*options.window / 2} : std::nullopt;
    const bool isReady = !options.rotary && !options.queryNorm && options.kvHeads == options.heads;
    return bidirectionalAttention(isReady ? qkv : rotateQkv(qkv, in.positions, options, std::string{name} + ".rotate"),
                                  name, in.offsets, {options.heads, options.headSize, options.scale, reach, reach});
}

bool isDecoderClassifier(const JsonValue& config) {
    return config["architectures"].isTruthy() && !readLabels(config, "ForSequenceClassification").names.empty();
}

TextEncoderSpec encoderOf(const DecoderSpec& decoder, const JsonValue& config, TextAttention attend) {
    TextEncoderSpec encoder{
        .names = decoder.names, .vocabulary = decoder.vocabulary, .contextLimit = decoder.contextLimit};
    encoder.names.tiedTo.reset();
    encoder.hidden = [attend, hidden = decoder.hidden, lastNorm = decoder.head.norm.value()](const TextInputs& in) {
        const auto attention = [&](const Value& qkv, std::string_view name, const AttentionOptions& options) {
            return attend(qkv, name, in, options);
        };
        const auto deltaNet = [&](const Value& qkvz, const Value& rates, std::string_view name,
                                  const DeltaNetOptions& options) {
            return gatedDeltaNet(qkvz, rates, name, in.offsets, options);
        };
        return normalize(hidden({in.type, in.tokens, in.positions, attention, std::nullopt, deltaNet}), lastNorm);
    };
    if (!isDecoderClassifier(config)) return encoder;

    encoder.names.headLayers.emplace_back("score");
    encoder.labels = readLabels(config, "ForSequenceClassification");
    encoder.classify = [labels = std::ssize(encoder.labels.names)](const Value& x, const TextInputs& in) {
        const Value last = pool(x, in.offsets, {.poolings = {Pooling::Last}}, "score.pool");
        return linear(last, "score", {.features = labels, .bias = false, .fp32Output = true});
    };
    using Limits = std::numeric_limits<std::int32_t>;
    const JsonValue padId = config.optional("text_config").orElse(config).optional("pad_token_id");
    if (padId.exists()) encoder.trailingPadId = static_cast<std::int32_t>(padId.integer(Limits::min(), Limits::max()));
    return encoder;
}

}  // namespace keel
