#include "Formats/Tokenizer/Decoder.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/ByteSpelling.h"
#include "Formats/Tokenizer/Metaspace.h"
#include "Formats/Tokenizer/Regex.h"

namespace keel::formats {
namespace {

void replaceAll(std::string& token, std::string_view from, std::string_view to) {
    for (std::size_t at = token.find(from); at != std::string::npos; at = token.find(from, at + to.size())) {
        token.replace(at, from.size(), to);
    }
}

/// Takes out the space before English punctuation and contractions.
void tidy(std::string& text) {
    for (const std::string_view spaced : {" .", " ?", " !", " ,"}) replaceAll(text, spaced, spaced.substr(1));
    replaceAll(text, " ' ", "'");
    for (const std::string_view spaced : {" n't", " 'm", " 's", " 've", " 're"}) {
        replaceAll(text, spaced, spaced.substr(1));
    }
}

/// Whether what follows could change how the text is tidied. Each pattern is a space and up to three more bytes.
bool mayTidyFurther(std::string_view text) {
    return text.substr(text.size() - std::min<std::size_t>(text.size(), 3)).find(' ') != std::string_view::npos;
}

/// The WordPiece decoder's own form of that, which sees one token at a time.
void cleanUp(std::string& token, bool /*isFirst*/) {
    tidy(token);
    replaceAll(token, " do not", " don't");
}

void separate(std::string& token, bool isFirst) {
    if (!isFirst) token.insert(0, 1, ' ');
}

Decoder::Edit joinWordPieces(std::string_view prefix) {
    return [prefix = std::string{prefix}](std::string& token, bool isFirst) {
        if (!isFirst && token.starts_with(prefix)) {
            token.erase(0, prefix.size());
        } else {
            separate(token, isFirst);
        }
    };
}

Decoder::Edit restoreSpaces(const Metaspace& metaspace) {
    return [metaspace](std::string& token, bool isFirst) {
        replaceAll(token, metaspace.marker, isFirst && metaspace.prefix != Metaspace::Prefix::Never ? "" : " ");
    };
}

/// Takes up to so many of one character off each end of a token.
struct Strip {
    explicit Strip(const JsonValue& json)
        : character(json["content"].text()),
          start(json["start"].integer(0, INT32_MAX)),
          stop(json["stop"].integer(0, INT32_MAX)) {
        if (!isOneCharacter(character)) json["content"].expected("one character");
    }

    void operator()(std::string& token, bool /*isFirst*/) const {
        for (std::int64_t i = 0; i < start && token.starts_with(character); ++i) token.erase(0, character.size());
        for (std::int64_t i = 0; i < stop && token.ends_with(character); ++i)
            token.erase(token.size() - character.size());
    }

    std::string character;
    std::int64_t start;
    std::int64_t stop;
};

}  // namespace

Decoder::Decoder(const JsonValue& json) {
    if (json.exists()) {
        add(json);
    } else {
        edits_.emplace_back(separate);
    }
}

void Decoder::add(const JsonValue& json) {
    const std::string_view type = json["type"].text();
    if (type == "Sequence") {
        for (const JsonValue& step : json["decoders"].elements()) add(step);
    } else if (type == "Fuse") {
        joined_ = true;
    } else if (joined_) {
        addAfterJoining(json);
    } else if (type == "ByteLevel" || type == "ByteFallback") {
        if (bytes_ != Bytes::None) json["type"].unsupported("only one step may decode bytes");
        bytes_ = type == "ByteLevel" ? Bytes::Spelt : Bytes::Fallback;
        joined_ = bytes_ == Bytes::Spelt;
        editsBeforeBytes_ = std::exchange(edits_, {});
    } else if (type == "Replace") {
        edits_.emplace_back([pattern = Regex::read(json["pattern"]), content = std::string{json["content"].text()}](
                                std::string& token, bool) { token = pattern.replaceAll({token}, content).text; });
    } else if (type == "Strip") {
        edits_.emplace_back(Strip{json});
    } else if (type == "Metaspace") {
        edits_.push_back(restoreSpaces(Metaspace::read(json)));
        treatsFirstTokenApart_ = true;
    } else if (type == "WordPiece") {
        edits_.push_back(joinWordPieces(json["prefix"].text()));
        if (json["cleanup"].boolean()) edits_.emplace_back(cleanUp);
        treatsFirstTokenApart_ = true;
    } else {
        json["type"].unsupported(
            "it has ByteFallback, ByteLevel, Fuse, Metaspace, Replace, Strip, WordPiece and Sequence");
    }
}

void Decoder::addAfterJoining(const JsonValue& json) {
    if (json["type"].text() != "Strip" || !strippedStart_.empty()) {
        json["type"].unsupported("only one Strip may follow Fuse or ByteLevel");
    }
    if (treatsFirstTokenApart_)
        json["type"].unsupported("after Fuse or ByteLevel it cannot go with Metaspace or WordPiece");
    const Strip strip{json};
    if (strip.start > 1) json["start"].unsupported("after Fuse or ByteLevel it is at most 1");
    if (strip.stop > 0) json["stop"].unsupported("after Fuse or ByteLevel it is 0");
    if (strip.start == 1) strippedStart_ = strip.character;
}

void Decoder::tidySpaces(const JsonValue& setting) {
    if (bytes_ != Bytes::None) setting.unsupported("it cannot follow a decoder of bytes");
    tidies_ = true;
}

void Decoder::push(std::string_view token, State state, std::string& text) const {
    std::string edited{token};
    for (const Edit& edit : editsBeforeBytes_) edit(edited, !state.started && state.pending.empty());

    if (tidies_) {
        write(std::move(edited), state, state.pending);
        if (!mayTidyFurther(state.pending)) settle(state, text);
    } else if (bytes_ == Bytes::Spelt) {
        state.pending += unspellBytes(edited);
        const std::size_t settled = state.pending.size() - unfinishedUtf8(state.pending);
        write(repairUtf8(std::string_view{state.pending}.substr(0, settled)), state, text);
        state.pending.erase(0, settled);
    } else if (const auto byte = bytes_ == Bytes::Fallback ? parseByteToken(edited) : std::nullopt) {
        state.pending += *byte;  // One bad byte spoils the whole run, so none of it is settled until it ends.
    } else {
        settle(state, text);
        write(std::move(edited), state, text);
    }
}

void Decoder::settle(State state, std::string& text) const {
    if (state.pending.empty()) return;
    if (tidies_) {
        tidy(state.pending);
        text += state.pending;
    } else if (bytes_ == Bytes::Fallback && findInvalidUtf8(state.pending)) {
        for (std::size_t i = 0; i < state.pending.size(); ++i) write("\uFFFD", state, text);
    } else {
        write(repairUtf8(state.pending), state, text);
    }
    state.pending.clear();
}

std::string Decoder::bytesOf(std::string_view token) const {
    std::string bytes{token};
    for (const Edit& edit : editsBeforeBytes_) edit(bytes, false);
    if (bytes_ == Bytes::Spelt) return unspellBytes(bytes);
    if (const auto byte = bytes_ == Bytes::Fallback ? parseByteToken(bytes) : std::nullopt) return {*byte};
    for (const Edit& edit : edits_) edit(bytes, false);
    return bytes;
}

void Decoder::write(std::string token, State state, std::string& text) const {
    for (const Edit& edit : edits_) edit(token, !state.started);
    if (!strippedStart_.empty() && !state.started) {
        if (token.empty()) return;
        if (token.starts_with(strippedStart_)) token.erase(0, strippedStart_.size());
    }
    state.started = true;
    text += token;
}

}  // namespace keel::formats
