/// JSON is written as text, because nlohmann's lists and objects allocate as they are destroyed.
#pragma once

#include <string>
#include <string_view>

namespace keel::formats {

/// The text, which must be UTF-8, with JSON's quotes and escapes.
std::string jsonString(std::string_view text);

/// `describe` gives the JSON of one item.
template <class Items, class Describe>
std::string jsonList(const Items& items, const Describe& describe) {
    std::string text;
    for (const auto& item : items) text.append(text.empty() ? "" : ",").append(describe(item));
    return '[' + text + ']';
}

/// `describe` gives the JSON of one of the map's values.
template <class Map, class Describe>
std::string jsonObject(const Map& members, const Describe& describe) {
    std::string text;
    for (const auto& [key, value] : members) {
        text.append(text.empty() ? "" : ",").append(jsonString(key)).append(":").append(describe(value));
    }
    return '{' + text + '}';
}

}  // namespace keel::formats
