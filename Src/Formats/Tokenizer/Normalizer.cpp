#include "Formats/Tokenizer/Normalizer.h"

#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/NormalForm.h"
#include "Formats/Tokenizer/Regex.h"
#include "Formats/Tokenizer/Unicode.h"

namespace keel::formats {
namespace {

/// Drops control characters, and makes all white space a plain space.
std::string clean(std::string_view text) {
    std::string cleaned = rewriteBeyondAscii(text, [](char32_t code, std::string& out) {
        if (code != U'\uFFFD' && !isControl(code)) appendUtf8(out, isSpace(code) ? U' ' : code);
    });
    for (char& byte : cleaned) byte = byte == '\t' || byte == '\n' || byte == '\r' ? ' ' : byte;
    std::erase_if(cleaned, [](unsigned char byte) { return byte < ' ' || byte == 0x7F; });
    return cleaned;
}

std::string spaceOutIdeographs(std::string_view text) {
    return rewriteBeyondAscii(text, [](char32_t code, std::string& out) {
        const bool standsAlone = isIdeograph(code);
        if (standsAlone) out += ' ';
        appendUtf8(out, code);
        if (standsAlone) out += ' ';
    });
}

template <auto isAccent>
std::string dropAccents(std::string_view text) {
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
        steps_.emplace_back([prefix = std::string{json["prepend"].text()}](std::string_view text) {
            return text.empty() ? "" : prefix + std::string{text};
        });
    } else if (type == "Replace") {
        const std::string content{json["content"].text()};
        steps_.emplace_back([pattern = Regex::read(json["pattern"]), content](std::string_view text) {
            return pattern.replaceAll(text, content);
        });
        mayDropText_ |= content.empty() || !isOneCharacter(json["pattern"]["String"].text(""));
    } else if (type == "Strip") {
        const bool left = json["strip_left"].boolean();
        const bool right = json["strip_right"].boolean();
        steps_.emplace_back([left, right](std::string_view text) {
            if (left) text = withoutLeadingSpace(text);
            return std::string{right ? withoutTrailingSpace(text) : text};
        });
        mayDropText_ |= left;
    } else if (type == "StripAccents") {
        steps_.emplace_back(dropAccents<isMark>);
        mayDropText_ = true;
    } else if (type == "BertNormalizer") {
        addBert(json);
        mayDropText_ = true;
    } else {
        json["type"].unsupported(
            "it has BertNormalizer, Lowercase, NFC, NFD, NFKC, NFKD, Prepend, Replace, Strip, StripAccents and "
            "Sequence");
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

std::string Normalizer::operator()(std::string_view text) const {
    std::string normalized{text};
    for (const auto& step : steps_) normalized = step(normalized);
    return normalized;
}

}  // namespace keel::formats
