#include "Server/Fields.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "Common/Require.h"

namespace keel::server {
namespace {

using Json = nlohmann::json;

/// Ahead of the parser, which would first build every level. Tools and schemas keep their members in order, at a cost
/// that grows with the square of their number.
void requireModestShape(std::string_view text) {
    constexpr std::size_t deepest = 100;
    constexpr int mostMembers = 4096;
    std::vector<int> members;  // Of each object or list that is open.
    bool isQuoted = false;
    for (std::size_t at = 0; at < text.size(); ++at) {
        const char character = text[at];
        if (character == '"') {
            isQuoted = !isQuoted;
        } else if (isQuoted) {
            if (character == '\\') ++at;
        } else if (character == '{' || character == '[') {
            members.push_back(0);
            require(members.size() <= deepest, "the body's JSON is more than {} levels deep", deepest);
        } else if (!members.empty() && (character == '}' || character == ']')) {
            members.pop_back();
        } else if (!members.empty() && character == ':') {
            require(++members.back() <= mostMembers, "the body has an object with more than {} members", mostMembers);
        }
    }
}

Json parse(const std::string& text) try {
    requireModestShape(text);
    return Json::parse(text);
} catch (const Json::parse_error& error) {
    refuse("the body is not valid JSON, at byte {}", error.byte);
} catch (const Json::out_of_range&) {
    refuse("the body has a number that is too large");
}

bool isWithin(const Json& value, std::int64_t lowest, std::int64_t highest) {
    return value.is_number_integer() && value.get<double>() >= static_cast<double>(lowest) &&
           value.get<double>() <= static_cast<double>(highest);
}

std::vector<std::int32_t> idsOf(const Json& list, const std::string& key) {
    require(list.is_array(), "'{}' must be a text, a list of token ids, or a list of either", key);
    std::vector<std::int32_t> ids;
    for (const Json& id : list) {
        require(isWithin(id, 0, std::numeric_limits<std::int32_t>::max()), "'{}' has a value that is no token id", key);
        ids.push_back(id.get<std::int32_t>());
    }
    return ids;
}

void requireCount(const Json& list, const std::string& key, std::size_t most) {
    require(!list.empty() && list.size() <= most, "'{}' must have 1 to {} entries, and has {}", key, most, list.size());
}

}  // namespace

Fields::Fields(Body body) : body_(std::move(body)), root_(std::make_unique<Json>(parse(body_.text()))) {
    require(root_->is_object(), "the body must be a JSON object");
}

Fields::Fields(Fields&&) noexcept = default;
Fields::~Fields() = default;

const Json* Fields::find(const std::string& key) const {
    const std::size_t slash = key.rfind('/');
    const Json* const parent = slash == std::string::npos ? root_.get() : find(key.substr(0, slash));
    if (parent == nullptr) return nullptr;
    require(parent->is_object(), "'{}' must be an object", key.substr(0, slash));
    const auto found = parent->find(key.substr(slash + 1));
    return found == parent->end() || found->is_null() ? nullptr : &*found;
}

bool Fields::flag(const std::string& key, bool fallback) const {
    const Json* const value = find(key);
    if (value == nullptr) return fallback;
    require(value->is_boolean(), "'{}' must be true or false", key);
    return value->get<bool>();
}

std::optional<std::int64_t> Fields::integer(const std::string& key, std::int64_t lowest, std::int64_t highest) const {
    const Json* const value = find(key);
    if (value == nullptr) return std::nullopt;
    require(isWithin(*value, lowest, highest), "'{}' must be a whole number from {} to {}", key, lowest, highest);
    return value->get<std::int64_t>();
}

std::optional<std::string> Fields::text(const std::string& key) const {
    const Json* const value = find(key);
    if (value == nullptr) return std::nullopt;
    require(value->is_string(), "'{}' must be a string", key);
    return value->get<std::string>();
}

Inputs Fields::inputs(const std::string& key, std::size_t most) const {
    const Json* const value = find(key);
    require(value != nullptr, "'{}' is missing", key);
    if (value->is_string()) return {.texts = {value->get<std::string>()}};
    if (!value->is_array() || (!value->empty() && value->front().is_number())) return {.ids = {idsOf(*value, key)}};

    requireCount(*value, key, most);
    Inputs inputs;
    for (const Json& entry : *value) {
        if (entry.is_string()) {
            inputs.texts.push_back(entry.get<std::string>());
        } else {
            inputs.ids.push_back(idsOf(entry, key));
        }
    }
    require(inputs.texts.empty() || inputs.ids.empty(), "'{}' must not mix texts with token ids", key);
    return inputs;
}

std::vector<std::string> Fields::documents(const std::string& key, std::size_t most) const {
    const Json* const list = find(key);
    require(list != nullptr && list->is_array(), "'{}' must be a list", key);
    requireCount(*list, key, most);
    std::vector<std::string> texts;
    for (const Json& entry : *list) {
        const Json& text = entry.contains("text") ? entry["text"] : entry;
        require(text.is_string(), "entry {} of '{}' must be a string, or an object with a 'text'", texts.size(), key);
        texts.push_back(text.get<std::string>());
    }
    return texts;
}

}  // namespace keel::server
