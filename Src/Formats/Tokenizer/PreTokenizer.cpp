#include "Formats/Tokenizer/PreTokenizer.h"

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/ByteSpelling.h"
#include "Formats/Tokenizer/Metaspace.h"
#include "Formats/Tokenizer/Regex.h"
#include "Formats/Tokenizer/Unicode.h"

namespace keel::formats {
namespace {

constexpr std::string_view gpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// What becomes of the delimiters that text is split at.
enum class Delimiters : std::uint8_t { Isolated, Removed, MergedWithPrevious, MergedWithNext, Contiguous };

/// Matches each punctuation mark, as a Regex would.
struct Punctuation {
    template <class Use>
    void forEachMatch(std::string_view text, Use use) const {
        for (std::size_t at = 0; at < text.size();) {
            const Utf8Character character = firstCharacter(text.substr(at));
            if (isPunctuation(character.code)) use(at, at + character.length);
            at += character.length;
        }
    }
};

template <class Pattern>
struct Split {
    Pattern pattern;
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

    void operator()(TracedView piece, Pieces& out) const {
        std::size_t taken = 0;
        bool afterDelimiter = false;
        const auto takeUpTo = [&](std::size_t end, bool isDelimiter) {
            if (!joins(afterDelimiter, isDelimiter)) out.cut();
            if (!isDelimiter || delimiters != Delimiters::Removed) {
                out.append(piece.substr(taken, end - taken));
            } else if (end > taken) {
                out.skip();
            }
            taken = end;
            afterDelimiter = isDelimiter;
        };
        pattern.forEachMatch(piece.text, [&](std::size_t begin, std::size_t end) {
            if (begin > taken) takeUpTo(begin, invert);
            takeUpTo(end, !invert);
        });
        if (taken < piece.text.size()) takeUpTo(piece.text.size(), invert);
    }
};

Delimiters readDelimiters(const JsonValue& behavior) {
    const std::string_view name = behavior.text("Isolated");
    if (name == "Isolated") return Delimiters::Isolated;
    if (name == "Removed") return Delimiters::Removed;
    if (name == "MergedWithPrevious") return Delimiters::MergedWithPrevious;
    if (name == "MergedWithNext") return Delimiters::MergedWithNext;
    if (name == "Contiguous") return Delimiters::Contiguous;
    behavior.unsupported();
}

/// Drops white space, and makes a piece of each run of word characters, each run of symbols and each lone character.
class SplitWords {
public:
    enum class Kind : std::uint8_t { Space, Word, Symbol, Lone };

    explicit SplitWords(Kind (*kindOfVisible)(char32_t)) : kindOfVisible_(kindOfVisible) {
        for (char32_t code = 0; code < ascii_.size(); ++code) ascii_[code] = kindOf(code);
    }

    void operator()(TracedView piece, Pieces& out) const {
        std::size_t begin = 0;
        Kind run = Kind::Space;
        const auto endRun = [&](std::size_t end) {
            if (run != Kind::Space) {
                out.append(piece.substr(begin, end - begin));
                out.cut();
            } else if (end > begin) {
                out.skip();
            }
            begin = end;
        };
        for (std::size_t at = 0; at < piece.text.size();) {
            const Utf8Character character = firstCharacter(piece.text.substr(at));
            const Kind kind = character.code < ascii_.size() ? ascii_[character.code] : kindOf(character.code);
            if (kind != run || kind == Kind::Lone) endRun(at);
            run = kind;
            at += character.length;
        }
        endRun(piece.text.size());
    }

private:
    Kind kindOf(char32_t code) const { return isSpace(code) ? Kind::Space : kindOfVisible_(code); }

    Kind (*kindOfVisible_)(char32_t);
    std::array<Kind, 128> ascii_{};
};

PreTokenizer::Step markSpaces(const Metaspace& metaspace, bool splits, bool goesByOrigins) {
    return [=](TracedView piece, Pieces& out) {
        const auto& [marker, prefix] = metaspace;
        const std::string_view text = piece.text;
        const bool isFirst = goesByOrigins ? piece.origins->begin == 0 : out.atStartOfInput();
        const bool wantsPrefix = prefix == Metaspace::Prefix::Always || (prefix == Metaspace::Prefix::First && isFirst);
        if (wantsPrefix && !text.starts_with(' ') && !text.starts_with(marker)) out.append(marker, piece.origins);

        std::size_t taken = 0;
        for (std::size_t at = 0; at < text.size(); ++at) {
            const bool isMarker = text[at] == marker[0] && text.substr(at).starts_with(marker);
            if (!isMarker && text[at] != ' ') continue;
            out.append(piece.substr(taken, at - taken));
            if (splits) out.cut();
            out.append(marker, piece.originAt(at));
            taken = at + (isMarker ? marker.size() : 1);
        }
        out.append(piece.substr(taken));
    };
}

void addPrefixSpace(TracedView piece, Pieces& out) {
    if (!piece.text.starts_with(' ')) out.append(" ", piece.origins);
    out.append(piece);
}

void spellBytes(TracedView piece, Pieces& out) {
    for (std::size_t at = 0; at < piece.text.size(); ++at) out.append(spellByte(piece.text[at]), piece.originAt(at));
}

}  // namespace

void PreTokenizer::add(const JsonValue& json, const Normalizer& normalizer) {
    using enum SplitWords::Kind;
    if (!json.exists()) return;
    const std::string_view type = json["type"].text();
    if (type == "Sequence") {
        for (const JsonValue& step : json["pretokenizers"].elements()) add(step, normalizer);
    } else if (type == "Split") {
        steps_.emplace_back(Split<Regex>{Regex::read(json["pattern"]), readDelimiters(json["behavior"]),
                                         json["invert"].boolean(false)});
    } else if (type == "Digits") {
        const bool singly = json["individual_digits"].boolean();
        steps_.emplace_back(Split<Regex>{Regex{R"(\p{N})"}, singly ? Delimiters::Isolated : Delimiters::Contiguous});
    } else if (type == "ByteLevel") {
        if (json["add_prefix_space"].boolean()) steps_.emplace_back(addPrefixSpace);
        if (json["use_regex"].boolean(true)) steps_.emplace_back(Split<Regex>{Regex{gpt2Pattern}});
        steps_.emplace_back(spellBytes);
    } else if (type == "Punctuation") {
        steps_.emplace_back(Split<Punctuation>{{}, readDelimiters(json["behavior"])});
    } else if (type == "BertPreTokenizer") {
        steps_.emplace_back(SplitWords{[](char32_t code) { return isPunctuation(code) ? Lone : Word; }});
    } else if (type == "Whitespace") {
        steps_.emplace_back(SplitWords{[](char32_t code) { return isWordCharacter(code) ? Word : Symbol; }});
    } else if (type == "WhitespaceSplit") {
        steps_.emplace_back(SplitWords{[](char32_t) { return Word; }});
    } else if (type == "Metaspace") {
        const Metaspace metaspace = Metaspace::read(json);
        const bool goesByOrigins = metaspace.prefix == Metaspace::Prefix::First && normalizer.mayDropText();
        steps_.push_back(markSpaces(metaspace, json.optional("split").boolean(true), goesByOrigins));
        needsOrigins_ |= goesByOrigins;
    } else {
        json["type"].unsupported(
            "it has BertPreTokenizer, ByteLevel, Digits, Metaspace, Punctuation, Split, Whitespace, WhitespaceSplit "
            "and Sequence");
    }
}

Pieces PreTokenizer::operator()(TracedView text, bool startsInput) const {
    Pieces pieces{startsInput};
    pieces.append(text);
    pieces.cut();
    for (const Step& step : steps_) {
        Pieces next{pieces.startsInput()};
        next.reserve(text.text.size());
        for (std::size_t i = 0; i < pieces.size(); ++i) {
            step(pieces[i], next);
            next.cut();
        }
        pieces = std::move(next);
    }
    return pieces;
}

}  // namespace keel::formats
