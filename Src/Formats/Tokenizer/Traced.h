/// Text that can say where each of its bytes came from. Plain encoding leaves that out, and pays only a test for null.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Support/Utf8.h"

namespace keel::formats {

/// Whole characters of the caller's text, in bytes.
struct Origin {
    std::uint32_t begin = 0;
    std::uint32_t end = 0;
};

/// The origins of a text that has not been changed: for each byte, its own character. Throws std::invalid_argument
/// for a text of 4 GiB or more.
std::vector<Origin> ownOrigins(std::string_view text);

struct TracedView {
    std::string_view text;
    const Origin* origins = nullptr;  ///< One for each byte, unless the text is not traced.

    /// Null if the text is not traced.
    const Origin* originAt(std::size_t at) const noexcept { return origins != nullptr ? origins + at : nullptr; }
    TracedView substr(std::size_t at, std::size_t count = std::string_view::npos) const {
        return {text.substr(at, count), originAt(at)};
    }
    /// For a view of some of the text.
    TracedView narrowedTo(std::string_view part) const noexcept { return {part, originAt(part.data() - text.data())}; }
};

struct TracedText {
    std::string text;
    std::vector<Origin> origins;

    TracedView view() const noexcept { return {text, origins.empty() ? nullptr : origins.data()}; }

    void append(TracedView part) {
        text.append(part.text);
        if (part.origins != nullptr) appendOrigins(part);
    }
    void append(std::string_view part, const Origin* origin) {
        text.append(part);
        attribute(origin);
    }
    /// Gives this origin to whatever has been written straight to `text`.
    void attribute(const Origin* origin) {
        if (origin != nullptr) fillOrigins(*origin);
    }
    /// Gives all of the text its origins as the tokenizers library does, by counting. Each character uses up so many
    /// of the source's and has the origin of the first. One that uses none has that of the last one used.
    void align(TracedView source, std::span<const int> used);

private:
    // Out of line, so that the loops of plain encoding stay small.

    void appendOrigins(TracedView part);
    void fillOrigins(Origin origin);
};

/// Copies the ASCII in valid text, and has `write(code, out)` append what each other character becomes.
template <class Write>
TracedText rewriteBeyondAscii(TracedView source, Write write) {
    TracedText out;
    out.text.reserve(source.text.size());
    while (!source.text.empty()) {
        const Utf8Character character = firstCharacter(source.text);
        const std::size_t length = character.length == 1 ? asciiLength(source.text) : character.length;
        if (character.length == 1) {
            out.append(source.substr(0, length));
        } else {
            write(character.code, out.text);
            out.attribute(source.origins);
        }
        source = source.substr(length);
    }
    return out;
}

}  // namespace keel::formats
