#include "Chat/Jinja/Printing.h"

#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>

#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Strings.h"

namespace keel::jinja {
namespace {

void write(Text& out, const Value& value);

void writeString(Text& out, const Text& text) {
    const bool prefersDouble = findFirst(text.view(), "'") != nowhere && findFirst(text.view(), "\"") == nowhere;
    const std::string_view mark = prefersDouble ? "\"" : "'";
    out += mark;
    out += escape(text, [&](char32_t code) -> std::string {
        if (code == '\\' || code == static_cast<char32_t>(mark[0])) return {'\\', static_cast<char>(code)};
        if (isPrintable(code)) return {};
        if (code == '\n') return "\\n";
        if (code == '\r') return "\\r";
        if (code == '\t') return "\\t";
        const auto number = static_cast<std::uint32_t>(code);
        if (code < 0x100) return formatted("\\x{:02x}", number);
        return code < 0x10000 ? formatted("\\u{:04x}", number) : formatted("\\U{:08x}", number);
    });
    out += mark;
}

void writeItems(Text& out, std::string_view open, const Values& items, std::string_view close) {
    out += open;
    for (const Value& item : items) {
        if (&item != items.data()) out += ", ";
        write(out, item);
    }
    out += close;
}

void writeSequence(Text& out, const Value& value) {
    const Values& items = value.asSequence()->items;
    switch (value.asSequence()->kind) {
        case SequenceKind::List: return writeItems(out, "[", items, "]");
        case SequenceKind::Tuple: return writeItems(out, "(", items, items.size() == 1 ? ",)" : ")");
        case SequenceKind::Range: lacks("printing a range");
        case SequenceKind::Generator: out += "<generator object>"; return;
        default: return writeItems(out, formatted("{}([", value.typeName()), items, "])");
    }
}

void writeDict(Text& out, const Dict& dict) {
    out += "{";
    std::string_view separator;
    for (const auto& [key, value] : dict) {
        out += std::exchange(separator, ", ");
        write(out, key);
        out += ": ";
        write(out, value);
    }
    out += "}";
}

void write(Text& out, const Value& value) {
    const Budget::Level level;
    if (const auto* const text = value.as<Text>()) {
        writeString(out, *text);
    } else if (const auto* const markup = value.as<Markup>()) {
        writeItems(out, "Markup(", {markup->text}, ")");
    } else if (value.asSequence() != nullptr) {
        writeSequence(out, value);
    } else if (const Dict* const dict = value.asDict()) {
        writeDict(out, *dict);
    } else if (Object* const object = value.asObject()) {
        out += object->describe();
    } else if (value.is<bool>()) {
        out += value.isTrue() ? "True" : "False";
    } else if (const auto integer = value.asInteger()) {
        out += std::to_string(*integer);
    } else if (const auto* const huge = value.as<HugeInteger>()) {
        out += huge->digits;
    } else if (const auto* const number = value.as<double>()) {
        out += reprOfFloat(*number);
    } else {
        out += value.typeName();
    }
}

}  // namespace

Text str(const Value& value) {
    if (const Text* const text = value.asText()) return *text;
    return value.is<Undefined>() ? Text{} : repr(value);
}

Text repr(const Value& value) {
    Text out;
    write(out, value);
    return out;
}

std::string reprOfFloat(double number) {
    if (std::isnan(number)) return "nan";
    if (std::isinf(number)) return number > 0 ? "inf" : "-inf";
    Budget::spend(8);
    const double size = std::abs(number);
    const bool isFixed = size == 0 || (size >= 1e-4 && size < 1e16);
    std::array<char, 32> buffer{};
    const auto style = isFixed ? std::chars_format::fixed : std::chars_format::scientific;
    std::string digits{buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), number, style).ptr};
    return isFixed && digits.find('.') == nowhere ? digits + ".0" : digits;
}

Markup escaped(const Value& value) {
    if (const auto* const markup = value.as<Markup>()) return *markup;
    return {escape(str(value), [](char32_t code) -> std::string {
        switch (code) {
            case '&': return "&amp;";
            case '<': return "&lt;";
            case '>': return "&gt;";
            case '"': return "&#34;";
            case '\'': return "&#39;";
            default: return {};
        }
    })};
}

}  // namespace keel::jinja
