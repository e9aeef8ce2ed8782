#pragma once

#include <string>
#include <string_view>

namespace keel::formats {

/// A Unicode normalization form: one of NFD, NFC, NFKD and NFKC.
struct NormalForm {
    bool composed = false;
    bool compatibility = false;

    /// From valid UTF-8. A run of n marks takes time n log n.
    std::string operator()(std::string_view text) const;
};

}  // namespace keel::formats
