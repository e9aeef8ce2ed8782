#include <cmath>
#include <cstdint>
#include <string>

#include "Chat/Jinja/Access.h"
#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Json.h"
#include "Chat/Jinja/Printing.h"
#include "Chat/Jinja/Sorting.h"
#include "Chat/Jinja/Strings.h"

namespace keel::jinja {
namespace {

std::string escapeOf(char32_t code, bool asciiOnly) {
    switch (code) {
        case '"': return "\\\"";
        case '\\': return "\\\\";
        case '\b': return "\\b";
        case '\f': return "\\f";
        case '\n': return "\\n";
        case '\r': return "\\r";
        case '\t': return "\\t";
        default: break;
    }
    if (code >= ' ' && (code <= '~' || !asciiOnly)) return {};
    const auto number = static_cast<std::uint32_t>(code);
    if (number < 0x10000) return formatted("\\u{:04x}", number);
    return formatted("\\u{:04x}\\u{:04x}", 0xD800 + ((number - 0x10000) >> 10), 0xDC00 + (number & 0x3FFU));
}

Text scalarOf(const Value& value) {
    if (value.is<None>()) return Text{"null"};
    if (value.is<bool>()) return Text{value.isTrue() ? "true" : "false"};
    if (!value.asNumber()) raise("{} cannot be written as JSON", value.typeName());
    if (!value.is<double>() || std::isfinite(value.number())) return repr(value);
    return Text{std::isnan(value.number()) ? "NaN" : value.number() > 0 ? "Infinity" : "-Infinity"};
}

struct Writer {
    void write(const Value& value) {
        const Budget::Level level;
        if (const Text* const text = value.asText()) {
            writeString(*text);
        } else if (const Dict* const dict = value.asDict()) {
            writeDict(*dict);
        } else if (value.isA(SequenceKind::List) || value.isA(SequenceKind::Tuple)) {
            writeAll("[", value.asSequence()->items, "]", [&](const Value& item) { write(item); });
        } else {
            out += scalarOf(value);
        }
    }

    void writeString(const Text& text) {
        out += "\"";
        out += escape(text, [&](char32_t code) { return escapeOf(code, style.asciiOnly); });
        out += "\"";
    }

    void writeDict(const Dict& dict) {
        Values pairs = pairsOf(dict);
        if (style.sortsKeys) pairs = sortedBy(pairs, false, [](const Value& pair) { return itemOf(pair, 0); });
        writeAll("{", pairs, "}", [&](const Value& pair) {
            const Value key = itemOf(pair, 0);
            writeString(key.asText() != nullptr ? key.text() : scalarOf(key));
            out += style.afterKey;
            write(itemOf(pair, 1));
        });
    }

    template <class Write>
    void writeAll(std::string_view open, const Values& items, std::string_view close, const Write& writeOne) {
        out += open;
        ++depth;
        for (const Value& item : items) {
            if (&item != items.data()) out += style.afterItem;
            breakLine();
            writeOne(item);
        }
        --depth;
        if (!items.empty()) breakLine();
        out += close;
    }

    void breakLine() {
        if (!style.indent) return;
        out += "\n";
        out += repeat(*style.indent, depth);
    }

    const JsonStyle& style;
    Text out;
    int depth = 0;
};

}  // namespace

Text toJson(const Value& value, const JsonStyle& style) {
    Writer writer{style};
    writer.write(value);
    return writer.out;
}

}  // namespace keel::jinja
