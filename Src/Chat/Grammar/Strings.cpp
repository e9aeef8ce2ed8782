#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "Chat/Grammar/Scalars.h"
#include "Common/Require.h"

namespace keel::chat {
namespace {

/// Each of these gives only valid values, though not all of them.
std::optional<std::string> patternOfFormat(std::string_view format) {
    const std::string leapYear = R"(([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00))";
    const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
    std::string date = R"(([1-9]\d{3}-)" + day + "|" + leapYear + "-02-29)";
    std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
    const std::string clock = R"(T(\d{1,4}H(\d{1,4}M(\d{1,4}S)?)?|\d{1,4}M(\d{1,4}S)?|\d{1,4}S))";
    const std::string calendar = R"((\d{1,3}Y(\d{1,3}M(\d{1,4}D)?)?|\d{1,3}M(\d{1,4}D)?|\d{1,4}D))";
    const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    std::string host = R"([a-z0-9]+([.-][a-z0-9]+)*)";

    if (format == "date") return date;
    if (format == "time") return time;
    if (format == "date-time") return date + "T" + time;
    if (format == "duration") return "P(" + calendar + "(" + clock + ")?|" + clock + R"(|\d{1,4}W))";
    if (format == "email") return R"([\w+-]+(\.[\w+-]+)*@)" + host + R"(\.[a-z]{2,})";
    if (format == "hostname") return host;
    if (format == "ipv4") return octet + R"((\.)" + octet + "){3}";
    if (format == "ipv6") return "[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}";
    if (format == "uri" || format == "url" || format == "uri-reference") {
        return R"(http://[a-z0-9][\w.~/?=&+-]*|https://[a-z0-9][\w.~/?=&+-]*)";
    }
    if (format == "uuid" || format == "uuid4") {
        return "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}";
    }
    return std::nullopt;
}

constexpr auto formatsOfAnyText =
    std::to_array<std::string_view>({"binary", "password", "path", "file-path", "directory-path"});

/// Libraries write these patterns, which look ahead, for everyday types. A narrower one does as well.
std::optional<std::string> patternInPlaceOf(std::string_view pattern) {
    constexpr std::string_view pydanticDecimal = R"(^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$)";
    constexpr std::string_view zodEmail =
        R"(^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$)";
    if (pattern == pydanticDecimal) return R"(-?\d{1,19}(\.\d{1,17})?)";
    if (pattern == zodEmail) return patternOfFormat("email");
    return std::nullopt;
}

Regex shapeOf(const Schema::Json& flat) {
    // Where there are both, the pattern is the more exact statement of the format.
    if (flat.contains("pattern")) {
        const auto& pattern = flat["pattern"].get_ref<const std::string&>();
        const std::optional<std::string> narrower = patternInPlaceOf(pattern);
        return narrower ? Regex::parse(*narrower) : Regex::parseToFind(pattern);
    }
    if (flat.contains("format")) {
        const auto& format = flat["format"].get_ref<const std::string&>();
        if (const std::optional<std::string> pattern = patternOfFormat(format)) return Regex::parse(*pattern);
        require(std::ranges::count(formatsOfAnyText, format) > 0,
                "the format '{:.100}' cannot be ensured. Give a 'pattern' for it", format);
    }
    return Regex::repeat(Regex::character(CharacterSet::all()), {});
}

}  // namespace

Regex stringsOf(const Schema::Json& flat) {
    return shapeOf(flat).withLength(Schema::countOf(flat, "minLength", "maxLength"));
}

}  // namespace keel::chat
