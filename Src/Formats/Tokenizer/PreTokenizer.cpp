#include "Formats/Tokenizer/PreTokenizer.h"

#include <cstdint>
#include <stdexcept>
#include <utility>

#include "Formats/Tokenizer/ByteSpelling.h"
#include "Formats/Tokenizer/Regex.h"

namespace keel::formats {
namespace {

constexpr std::string_view gpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// What becomes of the delimiters that text is split at.
enum class Delimiters : std::uint8_t { Isolated, Removed, MergedWithPrevious, MergedWithNext, Contiguous };

struct Split {
    Regex pattern;
    Delimiters delimiters = Delimiters::Isolated;
    bool invert = false;  ///< The delimiters are what lies between the matches.

    bool joins(bool leftIsDelimiter, bool rightIsDelimiter) const {
        switch (delimiters) {
            case Delimiters::MergedWithPrevious: return !leftIsDelimiter && rightIsDelimiter;
            case Delimiters::MergedWithNext: return leftIsDelimiter && !rightIsDelimiter;
            case Delimiters::Contiguous: return leftIsDelimiter == rightIsDelimiter;
            default: return false;
        }
    }

    void operator()(std::string_view piece, Pieces& out) const {
        std::size_t taken = 0;
        bool afterDelimiter = false;
        const auto takeUpTo = [&](std::size_t end, bool isDelimiter) {
            if (!joins(afterDelimiter, isDelimiter)) out.cut();
            if (!isDelimiter || delimiters != Delimiters::Removed) out.append(piece.substr(taken, end - taken));
            taken = end;
            afterDelimiter = isDelimiter;
        };
        pattern.forEachMatch(piece, [&](std::size_t begin, std::size_t end) {
            if (begin > taken) takeUpTo(begin, invert);
            takeUpTo(end, !invert);
        });
        if (taken < piece.size()) takeUpTo(piece.size(), invert);
    }
};

Delimiters readDelimiters(const Json& behavior) {
    const std::string_view name = behavior.text();
    if (name == "Isolated") return Delimiters::Isolated;
    if (name == "Removed") return Delimiters::Removed;
    if (name == "MergedWithPrevious") return Delimiters::MergedWithPrevious;
    if (name == "MergedWithNext") return Delimiters::MergedWithNext;
    if (name == "Contiguous") return Delimiters::Contiguous;
    behavior.refuse();
}

Regex readPattern(const Json& pattern) {
    try {
        return pattern["String"].exists() ? Regex::literal(pattern["String"].text()) : Regex{pattern["Regex"].text()};
    } catch (const std::invalid_argument& error) {
        pattern.refuse(error.what());
    }
}

void addPrefixSpace(std::string_view piece, Pieces& out) {
    if (!piece.starts_with(' ')) out.append(" ");
    out.append(piece);
}

void spellBytes(std::string_view piece, Pieces& out) {
    for (const char byte : piece) out.append(spellByte(byte));
}

}  // namespace

void PreTokenizer::add(const Json& json) {
    if (!json.exists()) return;
    const std::string_view type = json["type"].text();
    if (type == "Sequence") {
        for (const Json& step : json["pretokenizers"].elements()) add(step);
    } else if (type == "Split") {
        steps_.emplace_back(
            Split{readPattern(json["pattern"]), readDelimiters(json["behavior"]), json["invert"].boolean(false)});
    } else if (type == "Digits") {
        const bool singly = json["individual_digits"].boolean();
        steps_.emplace_back(Split{Regex{R"(\p{N})"}, singly ? Delimiters::Isolated : Delimiters::Contiguous});
    } else if (type == "ByteLevel") {
        if (json["add_prefix_space"].boolean()) steps_.emplace_back(addPrefixSpace);
        if (json["use_regex"].boolean(true)) steps_.emplace_back(Split{Regex{gpt2Pattern}});
        steps_.emplace_back(spellBytes);
    } else {
        json["type"].refuse("it has ByteLevel, Digits, Split and Sequence");
    }
}

Pieces PreTokenizer::operator()(std::string_view text) const {
    Pieces pieces;
    pieces.append(text);
    pieces.cut();
    for (const Step& step : steps_) {
        Pieces next;
        for (std::size_t i = 0; i < pieces.size(); ++i) {
            step(pieces[i], next);
            next.cut();
        }
        pieces = std::move(next);
    }
    return pieces;
}

}  // namespace keel::formats
