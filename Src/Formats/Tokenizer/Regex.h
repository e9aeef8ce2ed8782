#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/Traced.h"

struct pcre2_real_code_8;

namespace keel::formats {

/// A Unicode pattern in the dialect of Oniguruma, which the tokenizers library uses, run by PCRE2.
class Regex {
public:
    /// Throws std::invalid_argument if the pattern is malformed, or would mean something else to PCRE2.
    explicit Regex(std::string_view pattern);
    /// From the "pattern" of a component, which has either a "Regex" or a "String" to match exactly.
    static Regex read(const JsonValue& pattern);

    /// Gives the offsets of each match in valid UTF-8, from the left and without overlap. A match may be empty.
    void forEachMatch(std::string_view text, const std::function<void(std::size_t begin, std::size_t end)>& use) const;
    /// As in the library, a replacement has the origin of the last character that it replaces.
    TracedText replaceAll(TracedView source, std::string_view replacement) const;

private:
    Regex() = default;

    std::string literal_;  ///< What to look for if there is no code.
    std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace keel::formats
