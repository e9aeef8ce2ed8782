/// What the encoders that follow BERT's conventions have in common.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

module Keel.Models:BertStyle;

import Keel.Formats;
import Keel.Operations;
import :ModelFamily;

namespace keel {

struct BertSizes {
    static BertSizes read(const JsonValue& config);

    Norm norm(std::string name) const { return {std::move(name), NormKind::Layer, normEpsilon}; }

    std::int64_t width = 0;
    std::int64_t mlpWidth = 0;
    int layers = 0;
    int heads = 0;
    int headSize = 0;
    float normEpsilon = 0;
    Activation activation = Activation::Gelu;
};

/// The layers `name`.query, .key and .value with these options, and then attention within each sequence.
Value bertAttention(const Value& x, const std::string& name, const Value& offsets, const BertSizes& sizes,
                    const LinearOptions& options = {});

/// What a family calls the layers of a block. The defaults are BERT's.
struct BertBlockNames {
    std::string query = "attention.self.query";
    std::string key = "attention.self.key";
    std::string value = "attention.self.value";
    std::string attentionOutput = "attention.output.dense";
    std::string attentionNorm = "attention.output.LayerNorm";
    std::string mlpInput = "intermediate.dense";
    std::string mlpOutput = "output.dense";
    std::string mlpNorm = "output.LayerNorm";
};

/// Attention and then an MLP, each added to its input and then normalized. `block` is a name such as
/// "encoder.layer.0.".
Value bertBlock(Value x, const std::string& block, const Value& offsets, const BertSizes& sizes,
                const BertBlockNames& names = {}, const std::optional<Value>& distanceBias = {});

/// BERT without its head, which RoBERTa is too.
struct BertBody {
    static BertBody read(const JsonValue& config, std::int64_t usualVocabulary);

    Value operator()(const TextInputs& in) const;

    BertSizes sizes;
    std::int64_t vocabulary = 0;
    std::int64_t positions = 0;
    int segments = 0;
};

/// The two layers that classify a text from its first token.
struct BertHead {
    std::string hidden;
    Activation activation = Activation::Tanh;
    std::string output = "classifier";
};

/// Completes an encoder that has its body and its prefixes: the labels, and the head for them. Tokens are classified by
/// the one layer "classifier".
ModelSpec withBertHead(const JsonValue& config, const BertSizes& sizes, const BertHead& head, TextEncoderSpec encoder);

}  // namespace keel
