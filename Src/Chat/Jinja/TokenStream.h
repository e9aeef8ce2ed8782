#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "Chat/Jinja/Lexer.h"

namespace keel::jinja {

/// Throws if syntax is nested past the limit.
void requireShallow(int depth);

class TokenStream {
public:
    explicit TokenStream(std::string_view source) : tokens_(tokenize(source)) {}

    const Token& peek(std::size_t ahead = 0) const noexcept;
    const Token& next() noexcept;
    /// Whether the next token is this name or symbol.
    bool sees(std::string_view word, std::size_t ahead = 0) const noexcept;
    bool accept(std::string_view word) noexcept;
    void expect(std::string_view word);
    const Token& expect(Token::Kind kind, std::string_view description);
    [[noreturn]] void expected(std::string_view description) const;

    /// One level of a parser's recursion.
    class Level {
    public:
        explicit Level(TokenStream& stream) : depth_(stream.depth_) { requireShallow(++depth_); }
        Level(const Level&) = delete;
        Level& operator=(const Level&) = delete;
        ~Level() { --depth_; }

    private:
        int& depth_;
    };

private:
    std::vector<Token> tokens_;
    std::size_t position_ = 0;
    int depth_ = 0;
};

}  // namespace keel::jinja
