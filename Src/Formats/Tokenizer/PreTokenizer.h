#pragma once

#include <functional>
#include <vector>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/Normalizer.h"
#include "Formats/Tokenizer/Pieces.h"

namespace keel::formats {

/// Cuts text into pieces and spells them as the vocabulary does: the "pre_tokenizer" of a tokenizer.json.
class PreTokenizer {
public:
    /// Writes out what one piece becomes, which may be any number of pieces.
    using Step = std::function<void(TracedView piece, Pieces& out)>;

    PreTokenizer(const JsonValue& json, const Normalizer& normalizer) { add(json, normalizer); }

    /// Appends the steps of another "pre_tokenizer".
    void add(const JsonValue& json, const Normalizer& normalizer);

    /// `startsInput` is false for text that follows an added token.
    Pieces operator()(TracedView text, bool startsInput) const;
    /// Whether it must be given traced text, to know what stood at the start before the normalizer ran.
    bool needsOrigins() const noexcept { return needsOrigins_; }

private:
    std::vector<Step> steps_;
    bool needsOrigins_ = false;
};

}  // namespace keel::formats
