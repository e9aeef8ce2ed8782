#include "Chat/Replies/JsonText.h"

#include <algorithm>
#include <cstddef>
#include <nlohmann/json.hpp>

#include "Chat/Grammar/JsonScanner.h"

namespace keel::chat {

std::string_view trimmed(std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(whitespace), text.size()));
    return text.substr(0, text.find_last_not_of(whitespace) + 1);
}

std::size_t overlap(std::string_view text, std::string_view marker) {
    std::size_t length = std::min(text.size(), marker.size());
    while (!text.ends_with(marker.substr(0, length))) --length;
    return length;
}

std::vector<std::string_view> partsOf(std::string_view json) {
    json = trimmed(json);
    std::vector<std::string_view> parts;
    JsonScanner scanner;
    std::size_t begin = 1;
    for (std::size_t i = 0; i < json.size(); ++i) {
        scanner.push(json[i]);
        const bool separates = scanner.depth() == 1 && !scanner.isInString() && (json[i] == ',' || json[i] == ':');
        if (i < begin || (!separates && scanner.depth() > 0)) continue;
        if (const std::string_view part = trimmed(json.substr(begin, i - begin)); !part.empty()) parts.push_back(part);
        begin = i + 1;
    }
    return parts;
}

std::optional<std::string_view> memberOf(std::string_view json, std::string_view key) {
    if (!trimmed(json).starts_with('{')) return std::nullopt;
    const std::vector<std::string_view> parts = partsOf(json);
    for (std::size_t i = 0; i + 1 < parts.size(); i += 2) {
        if (stringOf(parts[i]) == key) return parts[i + 1];
    }
    return std::nullopt;
}

std::optional<std::string> stringOf(std::string_view json) {
    if (!json.starts_with('"')) return std::nullopt;
    const nlohmann::json value = nlohmann::json::parse(json, nullptr, /*allow_exceptions=*/false);
    return value.is_string() ? std::optional(value.get<std::string>()) : std::nullopt;
}

std::string toJsonString(std::string_view text) {
    return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace keel::chat
