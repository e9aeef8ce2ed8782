#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <system_error>

#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Library.h"
#include "Chat/Jinja/Operators.h"
#include "Chat/Jinja/Strings.h"

namespace keel::jinja {
namespace {

constexpr std::int64_t mostDecimals = 330;  // Any more make no difference to a double.

/// In lower case, and without the spaces, plus sign and underscores that Python allows.
std::string bareNumber(const Text& text) {
    std::string bare{changeCase(strip(text, Side::Both), Case::Lower).view()};
    if (bare.starts_with('+') && !bare.starts_with("+-")) bare.erase(0, 1);
    if (!bare.starts_with('_') && !bare.ends_with('_') && bare.find("__") == nowhere) std::erase(bare, '_');
    return bare;
}

template <class T, class... Base>
std::optional<T> parse(std::string_view text, Base... base) {
    T number{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base...);
    return error == std::errc{} && end == text.data() + text.size() ? std::optional{number} : std::nullopt;
}

std::optional<double> floatOf(const Value& subject) {
    subject.requireDefined();
    return subject.asText() != nullptr ? parse<double>(bareNumber(subject.text())) : subject.asNumber();
}

Value asFloat(const Value& subject, const Arguments& arguments) {
    const auto [fallback] = arguments.bind("default");
    const auto number = floatOf(subject);
    return number ? *number : fallback.orElse(0.0);
}

Value asInteger(const Value& subject, const Arguments& arguments) {
    const auto [fallback, radix] = arguments.bind("default", "base");
    if (subject.is<HugeInteger>()) return subject;
    if (const auto integer = subject.asInteger()) return *integer;
    if (const std::int64_t base = radix.integerOr(10); subject.asText() != nullptr && base >= 2 && base <= 36) {
        std::string digits = bareNumber(subject.text());
        const std::string_view prefix = base == 16 ? "0x" : base == 8 ? "0o" : base == 2 ? "0b" : "";
        if (digits.starts_with(prefix)) digits.erase(0, prefix.size());
        if (const auto integer = parse<std::int64_t>(digits, static_cast<int>(base))) return *integer;
    }
    const auto number = floatOf(subject);
    return number && std::isfinite(*number) ? truncated(*number) : fallback.orElse(0);
}

Value absolute(const Value& subject) {
    if (subject.is<double>()) return std::abs(subject.number());
    return subject.integer() < 0 ? negated(subject) : Value{subject.integer()};
}

Value rounded(const Value& subject, const Arguments& arguments) {
    const auto [precision, method] = arguments.bind("precision", "method");
    const std::int64_t decimals = std::clamp(precision.integerOr(0), -mostDecimals, mostDecimals);
    const std::string_view way = method.value != nullptr ? method->text().view() : "common";
    const double number = subject.number();
    const double scale = std::pow(10.0, static_cast<double>(std::abs(decimals)));
    const double scaled = decimals < 0 ? number / scale : number * scale;
    const auto unscaled = [&](double whole) { return decimals < 0 ? whole * scale : whole / scale; };
    if (way == "ceil") return unscaled(std::ceil(scaled)) + 0.0;  // Adding zero drops the sign of -0.
    if (way == "floor") return unscaled(std::floor(scaled));
    if (way != "common") raise("'round' takes the method common, ceil or floor");

    if (!subject.is<double>()) return decimals < 0 ? truncated(unscaled(std::nearbyint(scaled))) : subject.integer();
    if (decimals < 0) return unscaled(std::nearbyint(scaled));
    // Through decimal digits, as Python does, since scaling would itself round.
    Budget::spend(mostDecimals);
    return parse<double>(formatted("{:.{}f}", number, decimals)).value_or(number);
}

constexpr NamedBuiltin filters[] = {
    {"abs", plain<absolute>},
    {"float", asFloat},
    {"int", asInteger},
    {"round", rounded},
};

}  // namespace

Builtin findNumberFilter(std::string_view name) noexcept {
    return findIn(filters, name);
}

}  // namespace keel::jinja
