/// A decoder family is a function from these inputs to fp32 logits.
module;

#include <optional>

module Keel.Models:Decoder;

import Keel.Formats;
import Keel.Operations;

namespace keel {

struct DecoderInputs {
    DType type = DType::F32;
    Value tokens;
    Sequences sequences;
    std::optional<Sequences> slidingSequences;       ///< For layers with a window, if their cache has pages of its own.
    std::optional<Value> wantedRows;                 ///< The rows whose logits are needed, if not all.
    Quantization quantization = Quantization::None;  ///< Of the blocks' matrices.
};

Value llama(const ModelConfig& model, const DecoderInputs& in);
Value gpt2(const ModelConfig& model, const DecoderInputs& in);

}  // namespace keel
