#pragma once

#include "Formats/Tokenizer/Traced.h"

namespace keel::formats {

/// A Unicode normalization form: one of NFD, NFC, NFKD and NFKC.
struct NormalForm {
    bool composed = false;
    bool compatibility = false;

    /// From valid UTF-8. A run of n marks takes time n log n.
    TracedText operator()(TracedView source) const;
};

}  // namespace keel::formats
