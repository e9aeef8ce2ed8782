/// A decoder's layers, run on whole texts and with no cache.
module;

#include <functional>
#include <string_view>

module Keel.Models:DecoderAsEncoder;

import Keel.Formats;
import Keel.Operations;
import :ModelFamily;

namespace keel {

using TextAttention = Value (*)(const Value& qkv, std::string_view name, const TextInputs& in,
                                const AttentionOptions& options);

/// What a generator's attention would give.
Value attendCausally(const Value& qkv, std::string_view name, const TextInputs& in, const AttentionOptions& options);
/// A window then reaches half of its size to either side.
Value attendBothWays(const Value& qkv, std::string_view name, const TextInputs& in, const AttentionOptions& options);

/// Whether the folder's class classifies a text from its last token.
bool isDecoderClassifier(const JsonValue& config);

/// The decoder must have a norm in its head.
TextEncoderSpec encoderOf(const DecoderSpec& decoder, const JsonValue& config, TextAttention attend);

}  // namespace keel
