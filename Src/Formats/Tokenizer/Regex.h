#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>

struct pcre2_real_code_8;

namespace keel::formats {

/// A Unicode pattern in the dialect of Oniguruma, which the tokenizers library uses, run by PCRE2.
class Regex {
public:
    /// Throws std::invalid_argument if the pattern is malformed, or would mean something else to PCRE2.
    explicit Regex(std::string_view pattern);
    /// Matches exactly this text.
    static Regex literal(std::string_view text);

    /// Gives the offsets of each match in valid UTF-8, from the left and without overlap. A match may be empty.
    void forEachMatch(std::string_view text, const std::function<void(std::size_t begin, std::size_t end)>& use) const;

private:
    std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace keel::formats
