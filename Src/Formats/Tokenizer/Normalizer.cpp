#include "Formats/Tokenizer/Normalizer.h"

#include <cstddef>

#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/CharacterMap.h"
#include "Formats/Tokenizer/NormalForm.h"
#include "Formats/Tokenizer/Regex.h"
#include "Formats/Tokenizer/Unicode.h"

namespace keel::formats {
namespace {

TracedText copyOf(TracedView text) {
    TracedText copy;
    copy.append(text);
    return copy;
}

/// Drops control characters, and makes all white space a plain space.
TracedText clean(TracedView text) {
    TracedText cleaned = rewriteBeyondAscii(text, [](char32_t code, std::string& out) {
        if (code != U'\uFFFD' && !isControl(code)) appendUtf8(out, isSpace(code) ? U' ' : code);
    });
    for (char& byte : cleaned.text) byte = byte == '\t' || byte == '\n' || byte == '\r' ? ' ' : byte;
    const auto isDropped = [](unsigned char byte) { return byte < ' ' || byte == 0x7F; };
    std::size_t kept = 0;
    for (std::size_t at = 0; at < cleaned.origins.size(); ++at) {
        if (!isDropped(cleaned.text[at])) cleaned.origins[kept++] = cleaned.origins[at];
    }
    cleaned.origins.resize(kept);
    std::erase_if(cleaned.text, isDropped);
    return cleaned;
}

TracedText spaceOutIdeographs(TracedView text) {
    return rewriteBeyondAscii(text, [](char32_t code, std::string& out) {
        const bool standsAlone = isIdeograph(code);
        if (standsAlone) out += ' ';
        appendUtf8(out, code);
        if (standsAlone) out += ' ';
    });
}

template <auto isAccent>
TracedText dropAccents(TracedView text) {
    return rewriteBeyondAscii(text, [](char32_t code, std::string& out) {
        if (!isAccent(code)) appendUtf8(out, code);
    });
}

}  // namespace

void Normalizer::add(const JsonValue& json) {
    if (!json.exists()) return;
    const std::string_view type = json["type"].text();
    if (type == "Sequence") {
        for (const JsonValue& step : json["normalizers"].elements()) add(step);
    } else if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
        steps_.emplace_back(NormalForm{.composed = type.ends_with('C'), .compatibility = type.starts_with("NFK")});
    } else if (type == "Lowercase") {
        steps_.emplace_back(lowercaseCharacters);
    } else if (type == "Prepend") {
        steps_.emplace_back([prefix = std::string{json["prepend"].text()}](TracedView source) {
            TracedText out;
            if (!source.text.empty()) out.append(prefix, source.origins);
            out.append(source);
            return out;
        });
    } else if (type == "Replace") {
        const std::string content{json["content"].text()};
        steps_.emplace_back([pattern = Regex::read(json["pattern"]), content](TracedView text) {
            return pattern.replaceAll(text, content);
        });
        mayDropText_ |= content.empty() || !isOneCharacter(json["pattern"]["String"].text(""));
    } else if (type == "Strip") {
        const bool left = json["strip_left"].boolean();
        const bool right = json["strip_right"].boolean();
        steps_.emplace_back([left, right](TracedView source) {
            const std::string_view text = left ? withoutLeadingSpace(source.text) : source.text;
            return copyOf(source.narrowedTo(right ? withoutTrailingSpace(text) : text));
        });
        mayDropText_ |= left;
    } else if (type == "StripAccents") {
        steps_.emplace_back(dropAccents<isMark>);
        mayDropText_ = true;
    } else if (type == "Precompiled") {
        steps_.emplace_back(CharacterMap{json["precompiled_charsmap"]});
        mayDropText_ = true;
    } else if (type == "BertNormalizer") {
        addBert(json);
        mayDropText_ = true;
    } else {
        json["type"].unsupported(
            "it has BertNormalizer, Lowercase, NFC, NFD, NFKC, NFKD, Precompiled, Prepend, Replace, Strip, "
            "StripAccents and Sequence");
    }
}

void Normalizer::addBert(const JsonValue& json) {
    const bool lowercases = json["lowercase"].boolean();
    if (json["clean_text"].boolean()) steps_.emplace_back(clean);
    if (json["handle_chinese_chars"].boolean()) steps_.emplace_back(spaceOutIdeographs);
    if (json.optional("strip_accents").boolean(lowercases)) {
        steps_.emplace_back(NormalForm{});
        steps_.emplace_back(dropAccents<isNonspacingMark>);
    }
    if (lowercases) steps_.emplace_back(lowercaseCharacters);
}

TracedText Normalizer::operator()(TracedView text) const {
    TracedText normalized = steps_.empty() ? copyOf(text) : steps_.front()(text);
    for (std::size_t i = 1; i < steps_.size(); ++i) normalized = steps_[i](normalized.view());
    return normalized;
}

}  // namespace keel::formats
