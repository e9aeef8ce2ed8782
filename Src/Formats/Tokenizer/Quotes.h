#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "Formats/Tokenizer/Normalizer.h"

namespace keel::formats {

/// The parts of a text that are someone else's words, in which nothing may become a special token.
class Quotes {
public:
    /// The parts are views of one text, in order.
    explicit Quotes(std::vector<std::string_view> parts = {}) noexcept;

    bool overlap(std::string_view part) const noexcept;
    /// Where those within `raw` have gone in `normalized`. If they cannot be traced, all of that is quoted.
    Quotes traced(std::string_view raw, std::string_view normalized, const Normalizer& normalize) const;

private:
    std::vector<std::string_view>::const_iterator firstEndingAfter(const char* place) const noexcept;

    std::vector<std::string_view> parts_;
};

/// The bytes that a normalizer puts before every text, and so before every token that it normalizes.
std::size_t prefixBytes(const Normalizer& normalize);

}  // namespace keel::formats
