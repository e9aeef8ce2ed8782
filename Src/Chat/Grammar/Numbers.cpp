#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Chat/Grammar/Scalars.h"
#include "Common/Require.h"

namespace keel::chat {
namespace {

using Json = Schema::Json;

/// A number, counted in units of its last decimal place.
using Scaled = __int128;

// Every number ends, however weak the model, and none overflows a double.
constexpr std::size_t wholeDigits = 19;
constexpr std::size_t fractionDigits = 17;
constexpr Scaled mostListedMultiples = 400;

Scaled powerOfTen(std::size_t exponent) {
    return exponent == 0 ? 1 : 10 * powerOfTen(exponent - 1);
}

std::string digitsOf(Scaled number, std::size_t leastDigits = 1) {
    std::string digits;
    for (; number > 0 || digits.size() < leastDigits; number /= 10) digits += static_cast<char>('0' + number % 10);
    return {digits.rbegin(), digits.rend()};
}

Regex digitBetween(int low, int high) {
    if (low > high) return Regex::choice({});
    return Regex::character(CharacterSet::between(static_cast<char32_t>(low), static_cast<char32_t>(high)));
}

Regex anyDigits(std::size_t least, std::size_t most) {
    return Regex::repeat(digitBetween('0', '9'), {static_cast<std::int64_t>(least), static_cast<std::int64_t>(most)});
}

Regex optional(Regex part) {
    return Regex::repeat(std::move(part), {0, 1});
}

Regex anyFraction(std::size_t places) {
    return optional(Regex::sequence({Regex::literal("."), anyDigits(1, places)}));
}

/// The digits between two strings of one length. The point comes after `whole` of them, or has passed if that is
/// negative. From there on, trailing zeros may be left out.
Regex digitsBetween(const std::string& low, const std::string& high, std::ptrdiff_t whole) {
    if (low.empty()) return {};
    const auto isAll = [](std::string_view digits, char digit) {
        return digits.find_first_not_of(digit) == digits.npos;
    };
    if (isAll(low, '0') && isAll(high, '9')) {
        if (whole < 0) return anyDigits(0, low.size());
        const auto count = static_cast<std::size_t>(whole);
        return Regex::sequence({anyDigits(count, count), anyFraction(low.size() - count)});
    }

    std::vector<Regex> choices;
    const auto add = [&](int first, int last, const std::string& restLow, const std::string& restHigh) {
        if (first > last) return;
        choices.push_back(Regex::sequence({digitBetween(first, last), digitsBetween(restLow, restHigh, whole - 1)}));
    };
    const std::string restLow = low.substr(1);
    const std::string restHigh = high.substr(1);
    const std::string zeros(restLow.size(), '0');
    const std::string nines(restLow.size(), '9');
    if (low[0] == high[0]) {
        add(low[0], low[0], restLow, restHigh);
    } else {
        if (restLow != zeros) add(low[0], low[0], restLow, nines);
        add(low[0] + (restLow != zeros ? 1 : 0), high[0] - (restHigh != nines ? 1 : 0), zeros, nines);
        if (restHigh != nines) add(high[0], high[0], zeros, restHigh);
    }
    Regex digits = Regex::sequence({Regex::literal(whole == 0 ? "." : ""), Regex::choice(std::move(choices))});
    return whole <= 0 && isAll(low, '0') ? optional(std::move(digits)) : digits;
}

/// For bounds that are not negative.
Regex magnitudesBetween(Scaled low, Scaled high, std::size_t places) {
    if (low > high) return Regex::choice({});
    const std::string first = digitsOf(low, places + 1);
    const std::string last = digitsOf(high, places + 1);
    const std::size_t shortest = first.size() - places;
    const std::size_t longest = last.size() - places;
    if (shortest == longest) return digitsBetween(first, last, static_cast<std::ptrdiff_t>(shortest));
    return Regex::choice({
        magnitudesBetween(low, powerOfTen(first.size()) - 1, places),
        Regex::sequence({digitBetween('1', '9'), anyDigits(shortest, longest - 2), anyFraction(places)}),
        magnitudesBetween(powerOfTen(last.size() - 1), high, places),
    });
}

/// For bounds that are not negative. If the step divides 1,000, the last digits alone tell a multiple.
Regex multiplesBetween(Scaled low, Scaled high, Scaled step) {
    std::vector<Regex> choices;
    const auto list = [step](std::vector<Regex>& listed, Scaled from, Scaled to, std::size_t digits) {
        require((to - from) / step <= mostListedMultiples,
                "'multipleOf' must divide 1,000, or leave at most {} values between the bounds",
                static_cast<int>(mostListedMultiples));
        for (Scaled value = (from + step - 1) / step * step; value <= to; value += step) {
            listed.push_back(Regex::literal(digitsOf(value, digits)));
        }
    };
    std::size_t digits = 1;
    while (digits <= 3 && powerOfTen(digits) % step != 0) ++digits;
    const Scaled block = powerOfTen(digits);
    const Scaled first = std::max<Scaled>(1, (low + block - 1) / block);
    const Scaled last = (high + 1) / block - 1;
    if (digits > 3 || first > last) {
        list(choices, low, high, 1);
    } else {
        std::vector<Regex> endings;
        list(endings, 0, block - 1, digits);
        list(choices, low, first * block - 1, 1);
        choices.push_back(Regex::sequence({magnitudesBetween(first, last, 0), Regex::choice(std::move(endings))}));
        list(choices, (last + 1) * block, high, 1);
    }
    return Regex::choice(std::move(choices));
}

/// The least number that is at least `sign` times the bound, or more than that.
Scaled leastFrom(const Json& bound, int sign, bool isExclusive, std::size_t places) {
    // A fraction is read back as a double, so only the next double is surely past an exclusive bound.
    const bool isExact = bound.is_number_integer() && places == 0;
    std::string text = bound.dump();
    if (!isExact) {
        double value = std::clamp(bound.get<double>(), -1e20, 1e20);
        if (isExclusive || (bound.is_number_integer() && std::abs(value) >= 0x1p53)) {
            value = std::nextafter(value, sign * std::numeric_limits<double>::infinity());
        }
        std::array<char, 400> buffer{};
        text.assign(buffer.data(), std::to_chars(buffer.data(), &buffer.back(), value, std::chars_format::fixed).ptr);
    }

    const bool hasMinus = text.starts_with('-');
    text.erase(0, hasMinus ? 1 : 0);
    const std::size_t point = std::min(text.find('.'), text.size());
    text.erase(point, 1);
    text.append(places, '0');
    Scaled magnitude = 0;
    for (const char digit : text.substr(0, point + places)) magnitude = magnitude * 10 + (digit - '0');
    const bool wasCut = text.find_first_not_of('0', point + places) != std::string::npos;
    const Scaled least = hasMinus != (sign < 0) ? -magnitude : magnitude + (wasCut ? 1 : 0);
    return least + (isExact && isExclusive ? 1 : 0);
}

/// The lower bound, or with a sign of -1, the negated upper bound.
Scaled boundOf(const Json& flat, const char* inclusive, const char* exclusive, int sign, std::size_t places) {
    Scaled least = 1 - powerOfTen(wholeDigits + places);
    const Json strict = flat.value(exclusive, Json());  // Draft 4 has a boolean here.
    if (flat.contains(inclusive)) least = std::max(least, leastFrom(flat[inclusive], sign, strict == true, places));
    if (strict.is_number()) least = std::max(least, leastFrom(strict, sign, true, places));
    return least;
}

}  // namespace

Regex numbersOf(const Json& flat, bool allowsFractions) {
    const double step = flat.value("multipleOf", 1.0);
    require(step >= 1 && step <= 1e15 && std::trunc(step) == step,
            "'multipleOf' can be ensured only for a whole number");
    const std::size_t places = allowsFractions && !flat.contains("multipleOf") ? fractionDigits : 0;
    const Scaled low = boundOf(flat, "minimum", "exclusiveMinimum", 1, places);
    const Scaled high = -boundOf(flat, "maximum", "exclusiveMaximum", -1, places);

    const Scaled largest = powerOfTen(wholeDigits + places) - 1;
    if (places > 0 && low == -largest && high == largest) {
        return Regex::parse(
            formatted(R"(-?(0|[1-9]\d{{0,{}}})(\.\d{{1,{}}})?([eE][+-]?\d\d?)?)", wholeDigits - 1, places));
    }
    const auto between = [&](Scaled least, Scaled most) {
        if (step == 1 || least > most) return magnitudesBetween(least, most, places);
        return multiplesBetween(least, most, static_cast<std::int64_t>(step));
    };
    return Regex::choice({between(std::max<Scaled>(low, 0), high),
                          Regex::sequence({Regex::literal("-"), between(std::max<Scaled>(-high, 1), -low)})});
}

}  // namespace keel::chat
