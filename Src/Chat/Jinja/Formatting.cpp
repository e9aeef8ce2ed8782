// Python's two languages for formatting: "%5.2f" and "{:5.2f}".
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>

#include "Chat/Jinja/Access.h"
#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Operators.h"
#include "Chat/Jinja/Printing.h"
#include "Chat/Jinja/Strings.h"
#include "Formats/Support/File.h"

namespace keel::jinja {
namespace {

constexpr std::int64_t maxPrecision = 1000;

struct Spec {
    Text fill{" "};
    char align = 0;
    char sign = 0;
    bool showsBase = false;
    std::int64_t width = 0;
    char grouping = 0;
    std::optional<std::int64_t> precision;
    char type = 0;
};

/// What is left of a pattern.
struct Scanner {
    /// The next byte if it is one of these, or else zero.
    char takeOneOf(std::string_view bytes) {
        Budget::spend();
        return !rest.empty() && bytes.find(rest.view()[0]) != nowhere ? take(1).view()[0] : '\0';
    }
    Text take(std::size_t count) { return std::exchange(rest, rest.substr(count)).substr(0, count); }
    Text takeUntil(std::string_view bytes) {
        Text taken = take(rest.view().find_first_of(bytes));
        Budget::spendOnCharacters(taken.size());
        return taken;
    }
    std::optional<std::int64_t> takeNumber() {
        std::optional<std::int64_t> number;
        while (const char digit = takeOneOf("0123456789")) {
            number = std::min<std::int64_t>(number.value_or(0) * 10 + (digit - '0'), INT32_MAX);
        }
        return number;
    }

    Text rest;
};

Text aligned(const Text& prefix, const Text& body, const Spec& spec, char usual) {
    const auto room = spec.width - static_cast<std::int64_t>(prefix.size() + countCharacters(body.view()));
    switch (spec.align != 0 ? spec.align : usual) {
        case '<': return prefix + body + repeat(spec.fill, room);
        case '^': return repeat(spec.fill, room / 2) + prefix + body + repeat(spec.fill, room - room / 2);
        case '=': return prefix + repeat(spec.fill, room) + body;
        default: return repeat(spec.fill, room) + prefix + body;
    }
}

Text formatText(const Text& text, const Spec& spec) {
    return aligned({}, spec.precision ? text.substr(0, offsetOfCharacter(text.view(), *spec.precision)) : text, spec,
                   '<');
}

std::string digitsOf(std::int64_t integer, char type) {
    const std::uint64_t size = integer < 0 ? 0 - static_cast<std::uint64_t>(integer) : integer;
    return formatErased(std::string{"{:"} + type + "}", std::make_format_args(size));
}

std::string digitsOf(double number, const Spec& spec) {
    const double size = std::abs(number) * (spec.type == '%' ? 100 : 1);
    if (spec.type == 0 && !spec.precision) return reprOfFloat(size);
    if (spec.type == 0) lacks("a precision with no type in a format");
    const std::int64_t precision = spec.precision.value_or(6);
    Budget::spend(static_cast<std::size_t>(precision) + 32);
    const std::string pattern = formatted("{{:.{}{}}}", precision, spec.type == '%' ? 'f' : spec.type);
    return formatErased(pattern, std::make_format_args(size)) + (spec.type == '%' ? "%" : "");
}

Text formatNumber(const Value& value, const Spec& spec) {
    if (spec.precision > maxPrecision) lacks("a precision of more than 1000 digits");
    const bool isWhole = spec.type != 0 ? std::string_view{"dboxX"}.find(spec.type) != nowhere : !value.is<double>();
    std::string digits =
        isWhole ? digitsOf(value.integer(), spec.type != 0 ? spec.type : 'd') : digitsOf(value.number(), spec);
    if (isWhole && spec.precision > std::ssize(digits)) digits.insert(0, *spec.precision - digits.size(), '0');
    if (spec.grouping != 0) {
        for (std::size_t at = std::min(digits.find_first_not_of("0123456789"), digits.size()); at > 3;) {
            digits.insert(at -= 3, 1, spec.grouping);
        }
    }
    std::string prefix;
    if (std::signbit(value.number()) && !std::isnan(value.number())) {
        prefix = "-";
    } else if (spec.sign == '+' || spec.sign == ' ') {
        prefix = spec.sign;
    }
    if (spec.showsBase && isWhole && spec.type != 0 && spec.type != 'd') prefix += {'0', spec.type};
    return aligned(Text{prefix}, Text{digits}, spec, '>');
}

Spec readPercentSpec(Scanner& scanner) {
    Spec spec{.align = '>'};
    bool padsWithZeros = false;
    while (const char flag = scanner.takeOneOf("-+ #0")) {
        if (flag == '-') spec.align = '<';
        if (flag == '+' || (flag == ' ' && spec.sign == 0)) spec.sign = flag;
        spec.showsBase |= flag == '#';
        padsWithZeros |= flag == '0';
    }
    spec.width = scanner.takeNumber().value_or(0);
    if (scanner.takeOneOf(".") != 0) spec.precision = scanner.takeNumber().value_or(0);
    spec.type = scanner.takeOneOf("srdiuoxXeEfFgG");
    if (spec.type == 0) lacks("the format " + formats::quote("%" + std::string{scanner.rest.view()}));
    if (spec.type == 'i' || spec.type == 'u') spec.type = 'd';
    if (padsWithZeros && spec.align == '>' && spec.type != 's' && spec.type != 'r') {
        spec.fill = Text{"0"};
        spec.align = '=';
    }
    return spec;
}

Text formatBySpec(const Value& value, const Text& written) {
    if (written.empty()) return str(value);
    Scanner scanner{written};
    Spec spec;
    const std::size_t fillBytes = offsetOfCharacter(written.view(), 1);
    const bool hasFill = written.view().substr(fillBytes, 1).find_first_of("<>^=") == 0;
    if (hasFill) spec.fill = scanner.take(fillBytes);
    spec.align = scanner.takeOneOf("<>^=");
    spec.sign = scanner.takeOneOf("+- ");
    spec.showsBase = scanner.takeOneOf("#") != 0;
    if (scanner.takeOneOf("0") != 0 && !hasFill) {
        spec.fill = Text{"0"};
        if (spec.align == 0 && value.asText() == nullptr) spec.align = '=';
    }
    spec.width = scanner.takeNumber().value_or(0);
    spec.grouping = scanner.takeOneOf(",_");
    if (scanner.takeOneOf(".") != 0) spec.precision = scanner.takeNumber();
    spec.type = scanner.takeOneOf(value.asText() != nullptr ? "s" : "dboxXeEfFgG%");
    if (!scanner.rest.empty())
        lacks(formatted("the format {} for {}", formats::quote(written.view()), value.typeName()));
    return value.asText() != nullptr ? formatText(value.text(), spec) : formatNumber(value, spec);
}

/// A number if it is all digits.
Value keyOf(const Text& name) {
    Scanner scanner{name};
    const auto number = scanner.takeNumber();
    return number && scanner.rest.empty() ? Value{*number} : Value{name};
}

/// Reads the "0.name[1]" of a field.
Value readField(Scanner& scanner, const Arguments& arguments, std::int64_t& nextIndex) {
    const Text name = scanner.takeUntil(".[!:}");
    const Value key = name.empty() ? Value{nextIndex++} : keyOf(name);
    const Value* found = arguments.named.find(key);
    if (const auto index = key.asInteger(); index && *index < std::ssize(arguments.positional)) {
        found = &arguments.positional[static_cast<std::size_t>(*index)];
    }
    if (found == nullptr) raise("the format has no argument {}", formats::quote(str(key).view()));
    Value value = *found;
    while (const char opener = scanner.takeOneOf(".[")) {
        value = opener == '.' ? attributeOf(value, scanner.takeUntil(".[!:}"))
                              : itemOf(value, keyOf(scanner.takeUntil("]")));
        if (opener == '[') scanner.take(1);
    }
    return value;
}

}  // namespace

Text formatWithPercent(const Text& pattern, const Value& values) {
    const Values items = values.isA(SequenceKind::Tuple) ? values.asSequence()->items : Values{values};
    std::size_t used = 0;
    Text out;
    for (Scanner scanner{pattern}; out += scanner.takeUntil("%"), !scanner.take(1).empty();) {
        if (scanner.rest.view().starts_with('%')) {
            out += scanner.take(1);
            continue;
        }
        const Value* value = nullptr;
        if (scanner.takeOneOf("(") != 0) {
            value = values.dict().find(scanner.takeUntil(")").view());
            scanner.take(1);
        } else if (used < items.size()) {
            value = &items[used++];
        }
        if (value == nullptr) raise("the format has too few arguments");
        const Spec spec = readPercentSpec(scanner);
        if (spec.type == 's' || spec.type == 'r') {
            out += formatText(spec.type == 's' ? str(*value) : repr(*value), spec);
        } else {
            out += formatNumber(spec.type == 'd' && value->is<double>() ? truncated(value->number()) : *value, spec);
        }
    }
    const bool mayGoUnused = values.asDict() != nullptr || values.isA(SequenceKind::List) || values.is<Undefined>();
    if (used < items.size() && !mayGoUnused) raise("the format has too many arguments");
    return out;
}

Text formatWithBraces(const Text& pattern, const Arguments& arguments) {
    std::int64_t nextIndex = 0;
    Text out;
    for (Scanner scanner{pattern}; out += scanner.takeUntil("{}"), !scanner.rest.empty();) {
        const Text brace = scanner.take(1);
        if (scanner.takeOneOf(brace.view()) != 0) {
            out += brace;
            continue;
        }
        if (brace.view() == "}") raise("the format has a lone '}}'");
        Value value = readField(scanner, arguments, nextIndex);
        if (scanner.takeOneOf("!") != 0) {
            const char conversion = scanner.takeOneOf("sr");
            if (conversion == 0) lacks("conversions other than !s and !r in a format");
            value = conversion == 's' ? str(value) : repr(value);
        }
        const Text spec = scanner.takeOneOf(":") != 0 ? scanner.takeUntil("{}") : Text{};
        if (scanner.takeOneOf("{") != 0) lacks("nested fields in a format");
        if (scanner.takeOneOf("}") == 0) raise("the format has a lone '{{'");
        out += formatBySpec(value, spec);
    }
    return out;
}

}  // namespace keel::jinja
