/// An encoder family is a function from its inputs to fp32 results, with a row for each sequence.
module;

#include <optional>

module Keel.Models:Encoder;

import Keel.Formats;
import Keel.Operations;
import :TextEncoder;

namespace keel {

/// Texts packed end to end. All are int32, and an id of -1 marks padding.
struct PackedTexts {
    Value tokens;
    Value positions;
    Value segments;
    Value offsets;
};

struct TextResults {
    Value embeddings;
    std::optional<Value> logits;  ///< If the model has labels.
};

/// The options must be resolved.
TextResults bert(const ModelConfig& model, const PackedTexts& in, const TextEncoderOptions& options);
/// Gives logits.
Value vit(const ModelConfig& model, const Value& pixels, Quantization quantization);

}  // namespace keel
