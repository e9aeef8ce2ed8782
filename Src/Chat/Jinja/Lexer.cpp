#include "Chat/Jinja/Lexer.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Literals.h"
#include "Chat/Jinja/Strings.h"
#include "Formats/Support/File.h"

namespace keel::jinja {
namespace {

using enum Token::Kind;

constexpr std::size_t maxNameBytes = 256;
constexpr auto pairedSymbols = std::to_array<std::string_view>({"//", "**", "==", "!=", ">=", "<="});
constexpr std::string_view singleSymbols = "+-/*%~[](){}><=.:|,";

/// Every line ends in LF, except that the last has no end.
Text normalized(std::string_view source) {
    std::string text;
    for (std::size_t i = 0; i < source.size(); ++i) {
        if (source.substr(i, 2) != "\r\n") text += source[i] == '\r' ? '\n' : source[i];
    }
    if (text.ends_with('\n')) text.pop_back();
    return Text{text};
}

class Lexer {
public:
    explicit Lexer(std::string_view source) : source_(normalized(source)) {}

    std::vector<Token> run() {
        try {
            while (!rest().empty()) readDataAndTag();
        } catch (Error& error) {
            error.line = line_;
            throw;
        }
        emit(End, 0);
        return std::move(tokens_);
    }

private:
    std::string_view rest() const { return source_.view().substr(position_); }

    void advance(std::size_t bytes) {
        line_ += static_cast<int>(std::ranges::count(rest().substr(0, bytes), '\n'));
        position_ += bytes;
    }

    void emit(Token::Kind kind, std::size_t bytes, Value value = {}) {
        tokens_.push_back({kind, line_, source_.substr(position_, bytes), std::move(value)});
        advance(bytes);
    }

    /// The first position from here on that is not white space.
    std::size_t afterSpace(std::size_t from) const {
        return source_.size() - strip(source_.substr(from), Side::Left).size();
    }

    bool has(std::size_t at, std::string_view text) const { return source_.view().substr(at).starts_with(text); }

    /// How long the "{%" here is, with its sign.
    std::size_t openerSize(std::size_t at) const { return has(at + 2, "-") || has(at + 2, "+") ? 3 : 2; }

    /// If a closer such as "%}" is here, where the text after it starts.
    std::optional<std::size_t> afterCloser(std::size_t at, std::string_view closer, bool trimsLine) const {
        if (has(at, "-") && has(at + 1, closer)) return afterSpace(at + 3);
        if (trimsLine && has(at, "+") && has(at + 1, closer)) return at + 3;
        if (!has(at, closer)) return std::nullopt;
        return at + (trimsLine && has(at + 2, "\n") ? 3 : 2);
    }

    /// The same for a whole tag that has only this word in it.
    std::optional<std::size_t> afterBareTag(std::size_t at, std::string_view word, bool trimsLine) const {
        const std::size_t start = afterSpace(at + openerSize(at));
        return has(start, word) ? afterCloser(afterSpace(start + word.size()), "%}", trimsLine) : std::nullopt;
    }

    /// Reads up to a tag, less the white space that the tag takes away.
    void readData(std::size_t tag) {
        Text data = source_.substr(position_, tag - position_);
        if (tag < source_.size() && has(tag + 2, "-")) {
            data = strip(data, Side::Right);
        } else if (tag < source_.size() && !has(tag, "{{") && !has(tag + 2, "+")) {
            const std::size_t lastLine = data.view().rfind('\n') + 1;
            const bool startsLine = lastLine > 0 || position_ == 0 || has(position_ - 1, "\n");
            if (startsLine && afterSpace(position_ + lastLine) == tag) data = data.substr(0, lastLine);
        }
        if (!data.empty()) emit(Data, data.size());
        advance(tag - position_);
    }

    void readDataAndTag() {
        std::size_t tag = position_;
        while (tag < source_.size() && !has(tag, "{{") && !has(tag, "{%") && !has(tag, "{#")) ++tag;
        readData(tag);
        if (rest().empty()) return;
        if (has(tag, "{#")) return skipComment();
        if (has(tag, "{{")) return readCode(OpenOutput, CloseOutput, "}}");
        const auto raw = afterBareTag(tag, "raw", false);
        if (!raw) return readCode(OpenTag, CloseTag, "%}");
        advance(*raw - position_);
        readRaw();
    }

    void skipComment() {
        for (std::size_t at = position_ + openerSize(position_); at < source_.size(); ++at) {
            if (const auto end = afterCloser(at, "#}", true)) return advance(*end - position_);
        }
        raise("a comment is not closed");
    }

    void readRaw() {
        for (std::size_t at = position_; (at = findFirst(source_.view(), "{%", at)) != nowhere; ++at) {
            if (const auto end = afterBareTag(at, "endraw", true)) {
                readData(at);
                return advance(*end - position_);
            }
        }
        raise("'raw' has no 'endraw'");
    }

    void readCode(Token::Kind open, Token::Kind close, std::string_view closer) {
        emit(open, openerSize(position_));
        for (int brackets = 0;;) {
            advance(afterSpace(position_) - position_);
            if (rest().empty()) raise("expected '{}'; found the end of the template", closer);
            // Within brackets, "}}" closes two dicts.
            if (const auto end = brackets > 0 ? std::nullopt : afterCloser(position_, closer, close == CloseTag)) {
                emit(close, closer.size());
                return advance(*end - position_);
            }
            if (rest().substr(0, 1).find_first_of("([{") == 0) ++brackets;
            if (rest().substr(0, 1).find_first_of(")]}") == 0) --brackets;
            readWord();
        }
    }

    void readWord() {
        const std::string_view text = rest();
        if (auto literal = readLiteral(text, has(position_ - 1, "."))) {
            return emit(Literal, literal->bytes, std::move(literal->value));
        }
        if (std::ranges::count(pairedSymbols, text.substr(0, 2)) > 0) return emit(Symbol, 2);
        if (singleSymbols.find(text[0]) != nowhere) return emit(Symbol, 1);

        std::size_t size = 0;
        while (size < text.size()) {
            const auto character = formats::firstCharacter(text.substr(size));
            if (!isAlphanumeric(character.code) && character.code != '_') break;
            size += character.length;
        }
        if (size == 0) raise("{} is out of place", formats::quote(text.substr(0, offsetOfCharacter(text, 1))));
        if (size > maxNameBytes) lacks(formatted("names of more than {} bytes", maxNameBytes));
        emit(Name, size);
    }

    Text source_;
    std::size_t position_ = 0;
    int line_ = 1;
    std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
    if (source.size() > maxSourceBytes) throw LimitError{formatted("it is longer than {} bytes", maxSourceBytes)};
    if (const auto offset = formats::findInvalidUtf8(source)) raise("it is not valid UTF-8 at byte {}", *offset);
    return Lexer{source}.run();
}

}  // namespace keel::jinja
