#include "Chat/Replies/ReplyParser.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <random>
#include <utility>

#include "Chat/Replies/CallScanner.h"
#include "Chat/Replies/Harmony.h"
#include "Chat/Replies/JsonText.h"
#include "Chat/Replies/ReadCalls.h"

namespace keel::chat {

/// It takes a byte at a time, so that splits cannot matter, and looks again at no more than a marker's worth.
class ReplyParser::State {
public:
    State(ReplyRules rules, std::uint64_t seed) : rules_(std::move(rules)), markers_(rules_.markers()), random_(seed) {
        const bool mayReason = std::ranges::count(markers_, format().reasoningOpen) > 0;
        phase_ = rules_.reasoning == ReplyRules::Reasoning::IsOpen ? Phase::Reasoning
                 : mayReason                                       ? Phase::Opening
                                                                   : Phase::Between;
        if (format().syntax == CallSyntax::Harmony) harmony_.emplace(rules_);
    }

    bool isMarker(std::string_view token) const {
        return !token.empty() && std::ranges::any_of(markers_, [&](auto marker) { return marker.starts_with(token); });
    }

    ParsedReply push(std::string_view text) {
        if (harmony_) return withIds(harmony_->push(text));
        pushAll(text);
        return withIds(std::exchange(out_, {}));
    }

    ParsedReply finish() {
        if (harmony_) return withIds(harmony_->finish());
        if (phase_ == Phase::Reasoning) {
            if (!held_.empty()) out_.reasoning += space_ + held_;
        } else if (phase_ != Phase::Between || !hasCalled_ || !held_.empty()) {
            out_.text += space_ + held_;
            if (call_) out_.text += call_->text();
        }
        startText();
        return std::exchange(out_, {});
    }

private:
    enum class Phase : std::uint8_t {
        Opening,  ///< Reasoning may yet begin.
        Reasoning,
        AfterReasoning,
        Between,  ///< At the start of the answer, or just after a call.
        Text,
        Call,
    };

    const ReplyFormat& format() const { return rules_.format; }

    bool mayCall() const {
        return !rules_.tools.empty() && format().syntax != CallSyntax::Unknown &&
               (rules_.allowsSeveralCalls || !hasCalled_);
    }

    void pushAll(std::string_view text) {
        for (const char byte : text) {
            switch (phase_) {
                case Phase::Opening: inOpening(byte); break;
                case Phase::Reasoning: inReasoning(byte); break;
                case Phase::AfterReasoning: afterReasoning(byte); break;
                case Phase::Between: between(byte); break;
                case Phase::Text: inText(byte); break;
                case Phase::Call: inCall(byte); break;
            }
        }
    }

    /// Reads what was held back once more, in another phase.
    void retryIn(Phase phase) {
        phase_ = phase;
        pushAll(std::exchange(space_, {}) + std::exchange(held_, {}));
    }

    void enter(Phase phase) {
        phase_ = phase;
        space_.clear();
        held_.clear();
        call_.reset();
    }

    void startText() { enter(Phase::Text); }

    /// Passes a byte on to `sink`, unless it may be part of the marker or of whitespace before that. Returns whether it
    /// completes the marker.
    bool reaches(std::string_view marker, char byte, std::string& sink) {
        held_ += byte;
        const std::size_t free = held_.size() - overlap(held_, marker);
        for (const char each : std::string_view(held_).substr(0, free)) {
            space_ += each;
            if (!isWhitespace(each)) sink += std::exchange(space_, {});
        }
        held_.erase(0, free);
        return held_ == marker;
    }

    void inOpening(char byte) {
        (held_.empty() && isWhitespace(byte) && !rules_.hasOutputFormat ? space_ : held_) += byte;
        if (held_ == format().reasoningOpen) return enter(Phase::Reasoning);
        if (!format().reasoningOpen.starts_with(held_)) retryIn(Phase::Between);
    }

    void inReasoning(char byte) {
        if (!hasReasoned_ && isWhitespace(byte)) return;
        hasReasoned_ = true;
        if (reaches(format().reasoningClose, byte, out_.reasoning)) enter(Phase::AfterReasoning);
    }

    /// Under a format, the mask puts an exact separator here, and any more whitespace belongs to the answer.
    void afterReasoning(char byte) {
        if (isWhitespace(byte) && (!rules_.hasOutputFormat || skipped_++ < format().afterReasoning.size())) return;
        phase_ = Phase::Between;
        between(byte);
    }

    void between(char byte) {
        const bool isLlama = format().syntax == CallSyntax::Llama;
        const bool pads = hasCalled_ ? isWhitespace(byte) || (isLlama && byte == ';')
                                     : isWhitespace(byte) && mayCall() && !rules_.hasOutputFormat;
        if (held_.empty() && pads) {
            space_ += byte;
        } else if (held_.empty() && byte == '{' && isLlama && mayCall()) {
            startCall();
            inCall(byte);
        } else {
            held_ += byte;
            if (!mayCall() || !format().callOpen.starts_with(held_)) return retryIn(Phase::Text);
            if (held_ == format().callOpen) startCall();
        }
    }

    void inText(char byte) {
        if (!mayCall() || rules_.hasOutputFormat) {
            out_.text += byte;
        } else if (reaches(format().callOpen, byte, out_.text)) {
            startCall();
        }
    }

    void startCall() {
        phase_ = Phase::Call;
        call_.emplace(format());
    }

    void inCall(char byte) {
        const CallScanner::Verdict verdict = call_->push(byte);
        if (verdict == CallScanner::Verdict::Open) return;
        if (verdict == CallScanner::Verdict::Ended && tookCalls()) return enter(Phase::Between);

        // What spoilt this call may be the start of the next.
        const std::string text = call_->text();
        const std::size_t given = text.size() - overlap(text, format().callOpen);
        out_.text += space_ + held_ + text.substr(0, given);
        startText();
        pushAll(std::string_view(text).substr(given));
    }

    bool tookCalls() {
        const std::string_view text = call_->text();
        const std::vector<ParsedCall> calls =
            readCalls(text.substr(0, text.size() - format().callClose.size()), rules_);
        if (calls.empty() || (calls.size() > 1 && !rules_.allowsSeveralCalls)) return false;
        out_.calls.insert(out_.calls.end(), calls.begin(), calls.end());
        return hasCalled_ = true;
    }

    ParsedReply withIds(ParsedReply reply) {
        constexpr std::string_view alphabet = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
        for (ParsedCall& call : reply.calls) {
            while (call.id.size() < 9) call.id += alphabet[random_() % alphabet.size()];
        }
        return reply;
    }

    ReplyRules rules_;
    std::vector<std::string_view> markers_;
    std::mt19937_64 random_;
    std::optional<harmony::Parser> harmony_;  ///< In place of all that follows.

    Phase phase_;
    std::string space_;  ///< Whitespace that is dropped if a marker follows.
    std::string held_;   ///< After that, as much of the marker as has come.
    std::optional<CallScanner> call_;
    std::size_t skipped_ = 0;
    bool hasReasoned_ = false;
    bool hasCalled_ = false;
    ParsedReply out_;
};

ReplyParser::ReplyParser(ReplyRules rules, std::uint64_t seed)
    : state_(std::make_unique<State>(std::move(rules), seed)) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

bool ReplyParser::isMarker(std::string_view token) const {
    return state_->isMarker(token);
}
ParsedReply ReplyParser::push(std::string_view text) {
    return state_->push(text);
}
ParsedReply ReplyParser::finish() {
    return state_->finish();
}

}  // namespace keel::chat
