#include "Chat/Jinja/Literals.h"

#include <charconv>
#include <cstdint>
#include <string>
#include <system_error>

#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Strings.h"

namespace keel::jinja {
namespace {

bool isOneOf(std::string_view text, std::size_t at, std::string_view bytes) {
    return at < text.size() && bytes.find(text[at]) != nowhere;
}

/// Appends what the text after a backslash stands for, and returns how many of its bytes that took.
std::size_t readEscape(std::string_view text, std::string& out) {
    constexpr std::string_view letters = "\\'\"abfnrtv";
    constexpr std::string_view meanings = "\\'\"\a\b\f\n\r\t\v";
    if (text.starts_with('\n')) return 1;
    if (text.starts_with('N')) lacks("characters by name, as in \\N{DASH}");
    if (isOneOf(text, 0, letters)) {
        out += meanings[letters.find(text[0])];
        return 1;
    }
    const bool isHex = isOneOf(text, 0, "xuU");
    if (!isHex && !isOneOf(text, 0, "01234567")) {
        out += '\\';
        return 0;
    }
    const std::size_t most = !isHex ? 3 : text[0] == 'x' ? 2 : text[0] == 'u' ? 4 : 8;
    const std::string_view digits = text.substr(isHex ? 1 : 0, most);
    std::uint32_t code = 0;
    const char* const end = std::from_chars(digits.data(), digits.data() + digits.size(), code, isHex ? 16 : 8).ptr;
    if ((isHex && std::cmp_less(end - digits.data(), most)) || code > 0x10FFFF) raise("a string has a bad escape");
    if (code >= 0xD800 && code <= 0xDFFF) lacks("surrogates in a string");
    formats::appendUtf8(out, code);
    return static_cast<std::size_t>(end - text.data());
}

SpeltValue readString(std::string_view text) {
    std::string value;
    for (std::size_t at = 1; at < text.size();) {
        const char byte = text[at++];
        if (byte == text[0]) return {Text{value}, at};
        if (byte == '\\') {
            at += readEscape(text.substr(at), value);
        } else {
            value += byte;
        }
    }
    raise("a string is not closed");
}

constexpr std::string_view decimalDigits = "0123456789";

/// Where a run of digits ends. One underscore may stand between two of them.
std::size_t afterDigits(std::string_view text, std::size_t at, std::string_view digits = decimalDigits) {
    while (isOneOf(text, at, digits) || (isOneOf(text, at, "_") && isOneOf(text, at + 1, digits))) ++at;
    return at;
}

template <class T, class... Base>
Value parse(std::string_view spelling, Base... base) {
    std::string digits{spelling};
    std::erase(digits, '_');
    T number{};
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base...);
    if (error == std::errc::result_out_of_range) lacks("numbers of more than 64 bits");
    if (error != std::errc{} || end != digits.data() + digits.size()) raise("a number has a bad digit");
    return number;
}

SpeltValue readNumber(std::string_view text, bool followsDot) {
    if (text[0] == '0' && isOneOf(text, 1, "bBoOxX")) {
        const int base = isOneOf(text, 1, "bB") ? 2 : isOneOf(text, 1, "oO") ? 8 : 16;
        const std::size_t end = afterDigits(text, 2, "0123456789abcdefABCDEF");
        return {parse<std::int64_t>(text.substr(2, end - 2), base), end};
    }
    const std::size_t whole = afterDigits(text, 0);
    std::size_t end = whole;
    if (isOneOf(text, end, ".") && isOneOf(text, end + 1, decimalDigits)) end = afterDigits(text, end + 1);
    const std::size_t exponent = end + (isOneOf(text, end + 1, "+-") ? 2 : 1);
    if (isOneOf(text, end, "eE") && isOneOf(text, exponent, decimalDigits)) end = afterDigits(text, exponent);
    if (end == whole || followsDot) return {parse<std::int64_t>(text.substr(0, whole)), whole};
    return {parse<double>(text.substr(0, end)), end};
}

}  // namespace

std::optional<SpeltValue> readLiteral(std::string_view text, bool followsDot) {
    if (isOneOf(text, 0, "'\"")) return readString(text);
    if (isOneOf(text, 0, decimalDigits)) return readNumber(text, followsDot);
    return std::nullopt;
}

}  // namespace keel::jinja
