#include "Formats/Tokenizer/Quotes.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

namespace keel::formats {
namespace {

const char* startOf(std::string_view text) {
    return std::to_address(text.begin());
}

const char* endOf(std::string_view text) {
    return text.data() + text.size();
}

/// What a text becomes in the middle of another. Digits combine with nothing, and keep its spaces from being stripped.
std::size_t bytesAmidDigits(std::string_view text, const Normalizer& normalize) {
    return normalize("0" + std::string{text} + "0").size() - normalize("00").size();
}

/// What it becomes at the start of another.
std::size_t bytesBeforeDigit(std::string_view text, const Normalizer& normalize) {
    return normalize(std::string{text} + "0").size() - bytesAmidDigits("0", normalize);
}

}  // namespace

Quotes::Quotes(std::vector<std::string_view> parts) noexcept : parts_(std::move(parts)) {}

bool Quotes::overlap(std::string_view part) const noexcept {
    const auto first = firstEndingAfter(startOf(part));
    return first != parts_.end() && first->data() < endOf(part);
}

// Normalizers work on a few characters at a time, so the pieces between the quotes' edges are measured one by one.
// Where characters have joined across an edge, the sum comes out too large.
Quotes Quotes::traced(std::string_view raw, std::string_view normalized, const Normalizer& normalize) const {
    const char* measured = raw.data();
    std::size_t bytes = 0;
    const auto measureTo = [&](const char* edge) {
        const std::string_view piece{measured, std::clamp(edge, measured, endOf(raw))};
        bytes = measured == raw.data() ? bytesBeforeDigit(piece, normalize) : bytes + bytesAmidDigits(piece, normalize);
        measured = endOf(piece);
        return normalized.data() + std::min(bytes, normalized.size());
    };
    std::vector<std::string_view> moved;
    for (auto part = firstEndingAfter(startOf(raw)); part != parts_.end() && part->data() < endOf(raw); ++part) {
        const char* const begin = measureTo(startOf(*part));
        moved.emplace_back(begin, std::max(measureTo(endOf(*part)), begin));
    }
    measureTo(endOf(raw));
    return Quotes{bytes == bytesBeforeDigit(raw, normalize) ? std::move(moved) : std::vector{normalized}};
}

std::vector<std::string_view>::const_iterator Quotes::firstEndingAfter(const char* place) const noexcept {
    return std::ranges::upper_bound(parts_, place, {}, endOf);
}

std::size_t prefixBytes(const Normalizer& normalize) {
    return bytesBeforeDigit({}, normalize);
}

}  // namespace keel::formats
