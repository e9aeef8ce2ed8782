#include "Chat/Replies/CallScanner.h"

#include <utility>

#include "Chat/Replies/JsonText.h"

namespace keel::chat {
namespace {

using Verdict = CallScanner::Verdict;

constexpr std::size_t longestHead = 256;

}  // namespace

Verdict CallScanner::push(char byte) {
    const bool isPadding = phase_ != Phase::Body && start_ == text_.size() && isWhitespace(byte);
    text_ += byte;
    if (isPadding) {
        ++start_;
        return Verdict::Open;
    }
    if (phase_ == Phase::Head) return inHead(byte);
    if (phase_ == Phase::Tail) return inTail();
    return format_.syntax == CallSyntax::QwenXml || format_.syntax == CallSyntax::Gemma ? inTags() : inJson(byte);
}

Verdict CallScanner::inHead(char byte) {
    const std::string_view head = std::string_view(text_).substr(start_);
    if (format_.syntax == CallSyntax::QwenXml || format_.syntax == CallSyntax::Gemma) {
        const std::string_view expected = format_.syntax == CallSyntax::Gemma ? gemmaCall : functionOpen;
        if (head == expected) phase_ = Phase::Body;
        return expected.starts_with(head) ? Verdict::Open : Verdict::NoCall;
    }
    if (byte == (format_.syntax == CallSyntax::MistralList ? '[' : '{')) {
        phase_ = Phase::Body;
        return inJson(byte);
    }
    const bool mayBeName =
        format_.syntax == CallSyntax::MistralNamed && head.size() < longestHead && !head.ends_with(format_.callOpen);
    return mayBeName ? Verdict::Open : Verdict::NoCall;
}

Verdict CallScanner::inJson(char byte) {
    constexpr std::string_view outsideStrings = "{}[]:,\" \t\n\r0123456789+-.Eaeflnrstu";
    if (json_.isInString() ? byte == '\n' : outsideStrings.find(byte) == std::string_view::npos) return Verdict::NoCall;
    // Llama's calls have no marker, so other JSON is let go at its first key, and can be streamed.
    if (format_.syntax == CallSyntax::Llama && byte == ':' && !std::exchange(hasKey_, true)) {
        const std::string_view key = trimmed(std::string_view(text_).substr(start_ + 1, text_.size() - start_ - 2));
        if (key != R"("name")" && key != R"("type")" && key != R"("parameters")") return Verdict::NoCall;
    }
    json_.push(byte);
    if (json_.depth() > 0) return Verdict::Open;
    phase_ = Phase::Tail;
    start_ = text_.size();
    return inTail();
}

Verdict CallScanner::inTags() {
    if (format_.syntax == CallSyntax::Gemma) {
        if (text_.ends_with(format_.quote)) isInValue_ = !isInValue_;
    } else if (isInValue_ ? parameter_.endsAt(text_) : text_.ends_with(parameterOpen)) {
        isInValue_ = !isInValue_;
        parameter_ = {};
    }
    if (isInValue_) return Verdict::Open;
    if (text_.ends_with(format_.callOpen)) return Verdict::NoCall;
    return text_.ends_with(format_.callClose) ? Verdict::Ended : Verdict::Open;
}

Verdict CallScanner::inTail() {
    const std::string_view tail = std::string_view(text_).substr(start_);
    if (tail == format_.callClose) return Verdict::Ended;
    return format_.callClose.starts_with(tail) ? Verdict::Open : Verdict::NoCall;
}

}  // namespace keel::chat
