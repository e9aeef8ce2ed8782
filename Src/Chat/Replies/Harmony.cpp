#include "Chat/Replies/Harmony.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <utility>

#include "Chat/Replies/JsonText.h"
#include "Chat/Replies/ReadCalls.h"

namespace keel::chat::harmony {
namespace {

constexpr std::size_t longestHeader = 512;

bool mayBeHeader(std::string_view text) {
    if (text.size() > longestHeader) return false;
    text.remove_prefix(std::min(text.find_first_not_of(whitespace), text.size()));
    return std::ranges::any_of(std::array{start, channel, constrain, message, recipient}, [&](std::string_view first) {
        return text.starts_with(first) || first.starts_with(text);
    });
}

/// Nothing if the header lacks the key.
std::string_view wordAfter(std::string_view key, std::string_view header) {
    const std::size_t found = header.find(key);
    if (found == std::string_view::npos) return {};
    header = trimmed(header.substr(found + key.size()));
    return header.substr(0, header.find_first_of(" \t\n\r<"));
}

/// A mask lets the last two be only stop tokens, and anything else that spells them is text.
std::span<const std::string_view> endingsOf(const ReplyRules& rules) {
    static constexpr std::array all{end, endOfCall, endOfAnswer};
    return std::span{all}.first(rules.isMasked() ? 1 : all.size());
}

}  // namespace

Parser::Parser(ReplyRules rules)
    : rules_(std::move(rules)),
      isInHeader_(rules_.reasoning == ReplyRules::Reasoning::MayOpen),
      body_(rules_.reasoning == ReplyRules::Reasoning::IsOpen ? Body::Reasoning : Body::Text) {}

ParsedReply Parser::push(std::string_view text) {
    for (const char byte : text) isInHeader_ ? inHeader(byte) : inBody(byte);
    return std::exchange(out_, {});
}

ParsedReply Parser::finish() {
    // A header that was cut off says nothing.
    if (isInHeader_ && ending_.empty() && header_.find("<|") == std::string::npos) rejectHeader();
    if (!isInHeader_) closeBody();
    return std::exchange(out_, {});
}

void Parser::inHeader(char byte) {
    header_ += byte;
    if (!mayBeHeader(header_)) return rejectHeader();
    if (header_.ends_with(message)) openBody();
}

void Parser::rejectHeader() {
    if (body_ == Body::Call) {
        body_ = Body::Text;
    } else {
        emit(body_, ending_);
    }
    isInHeader_ = false;
    ending_ = {};
    // The header may hold another end, but what follows that is shorter, so this comes to an end.
    for (const char byte : std::exchange(header_, {})) isInHeader_ ? inHeader(byte) : inBody(byte);
}

void Parser::openBody() {
    isInHeader_ = false;
    isBodyNew_ = true;
    std::string_view callee = wordAfter(recipient, header_);
    if (callee.empty() || callee == "assistant") {
        body_ = wordAfter(channel, header_) == "analysis" ? Body::Reasoning : Body::Text;
        header_.clear();
        return;
    }
    if (callee.starts_with(functions)) callee.remove_prefix(functions.size());
    body_ = Body::Call;
    callee_ = callee;
    arguments_ = {};
}

void Parser::inBody(char byte) {
    held_ += byte;
    if (body_ == Body::Call) arguments_.push(byte);
    // Within a formatted answer, or a string of a call's, a marker is only text.
    const bool mayEnd = body_ == Body::Call ? !arguments_.isInString() : body_ != Body::Text || !rules_.hasOutputFormat;
    std::size_t undecided = 0;
    for (const std::string_view ending : mayEnd ? endingsOf(rules_) : std::span<const std::string_view>{}) {
        undecided = std::max(undecided, overlap(held_, ending));
        if (!held_.ends_with(ending)) continue;
        held_.resize(held_.size() - ending.size());
        closeBody();
        isInHeader_ = true;
        ending_ = ending;
        return;
    }
    if (body_ == Body::Call) return;
    emit(body_, std::string_view{held_}.substr(0, held_.size() - undecided));
    held_.erase(0, held_.size() - undecided);
}

void Parser::closeBody() {
    const std::string body = std::exchange(held_, {});
    const std::string header = std::exchange(header_, {});
    if (body_ != Body::Call) return emit(body_, body);
    ParsedCall call{.name = std::exchange(callee_, {}), .arguments = std::string{trimmed(body)}};
    if (!isSound(call, rules_) || (hasCalled_ && !rules_.allowsSeveralCalls)) return emit(Body::Text, header + body);
    out_.calls.push_back(std::move(call));
    hasCalled_ = true;
}

/// A line break parts the messages of one kind.
void Parser::emit(Body body, std::string_view bytes) {
    if (bytes.empty()) return;
    std::string& sink = body == Body::Reasoning ? out_.reasoning : out_.text;
    const bool hasEarlier = std::exchange(body == Body::Reasoning ? hasReasoning_ : hasText_, true);
    if (std::exchange(isBodyNew_, false) && hasEarlier) sink += '\n';
    sink += bytes;
}

}  // namespace keel::chat::harmony
