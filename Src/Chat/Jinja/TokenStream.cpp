#include "Chat/Jinja/TokenStream.h"

#include <algorithm>

#include "Chat/Jinja/Error.h"
#include "Formats/Support/File.h"

namespace keel::jinja {

void requireShallow(int depth) {
    if (depth > maxSyntaxDepth) throw LimitError{formatted("it is nested more than {} deep", maxSyntaxDepth)};
}

const Token& TokenStream::peek(std::size_t ahead) const noexcept {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& TokenStream::next() noexcept {
    const Token& token = peek();
    ++position_;
    return token;
}

bool TokenStream::sees(std::string_view word, std::size_t ahead) const noexcept {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::Name || token.kind == Token::Kind::Symbol) && token.spelling.view() == word;
}

bool TokenStream::accept(std::string_view word) noexcept {
    if (!sees(word)) return false;
    next();
    return true;
}

void TokenStream::expect(std::string_view word) {
    if (!accept(word)) expected(formats::quote(word));
}

const Token& TokenStream::expect(Token::Kind kind, std::string_view description) {
    if (peek().kind != kind) expected(description);
    return next();
}

void TokenStream::expected(std::string_view description) const {
    switch (peek().kind) {
        case Token::Kind::End: raise("expected {}; found the end of the template", description);
        case Token::Kind::CloseOutput:
        case Token::Kind::CloseTag: raise("expected {}; found the end of the tag", description);
        default: raise("expected {}; found {}", description, formats::quote(peek().spelling.view()));
    }
}

}  // namespace keel::jinja
