/// What the encoders that follow BERT's conventions have in common.
module;

#include <cstdint>
#include <string>
#include <utility>

module Keel.Models:BertStyle;

import Keel.Formats;
import Keel.Operations;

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

}  // namespace keel
