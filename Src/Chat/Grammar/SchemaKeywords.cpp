#include "Chat/Grammar/SchemaKeywords.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "Common/Require.h"

namespace keel::chat {
namespace {

using Json = Schema::Json;
using enum Schema::Type;

/// The standard has a validator ignore any keyword that it does not know, as it does `title`.
constexpr auto keywords = std::to_array<Keyword>({
    {"type", Any, String | Array},
    {"enum", Any, Array},
    {"anyOf", Any, Array},
    {"oneOf", Any, Array},
    {"minimum", Number, Number},
    {"maximum", Number, Number},
    {"exclusiveMinimum", Number, Number | Boolean},
    {"exclusiveMaximum", Number, Number | Boolean},
    {"multipleOf", Number, Number},
    {"minLength", String, Integer},
    {"maxLength", String, Integer},
    {"pattern", String, String},
    {"format", String, String},
    {"items", Array, subschema | Array},
    {"prefixItems", Array, Array},
    {"additionalItems", Array, subschema},
    {"minItems", Array, Integer},
    {"maxItems", Array, Integer},
    {"uniqueItems", Array, Boolean},
    {"properties", Object, Object},
    {"required", Object, Array},
    {"additionalProperties", Object, subschema},
    {"patternProperties", Object, Object},
    {"propertyNames", Object, subschema},
    {"minProperties", Object, Integer},
    {"maxProperties", Object, Integer},
});

constexpr auto unsupported = std::to_array<std::string_view>(
    {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems",
     "unevaluatedProperties", "$dynamicRef", "$recursiveRef", "divisibleBy", "disallow", "extends"});

constexpr auto typeNames = std::to_array<std::pair<std::string_view, int>>({
    {"null", Null},
    {"boolean", Boolean},
    {"integer", Integer},
    {"number", Number},
    {"string", String},
    {"array", Array},
    {"object", Object},
});

}  // namespace

const Keyword* keywordNamed(std::string_view name) {
    const auto found = std::ranges::find(keywords, name, &Keyword::name);
    return found == keywords.end() ? nullptr : &*found;
}

bool isUnsupported(std::string_view name) {
    return std::ranges::count(unsupported, name) > 0;
}

bool constrains(std::string_view name) {
    return keywordNamed(name) || isUnsupported(name) || name == "$ref" || name == "allOf" || name == "const";
}

int typesNamed(const Json& names) {
    int types = 0;
    for (const Json& name : names) {
        if (!name.is_string()) return 0;
        const std::string_view text = name.get_ref<const std::string&>();
        const auto found = std::ranges::find(typeNames, text, &decltype(typeNames)::value_type::first);
        if (found == typeNames.end()) return 0;
        types |= found->second;
    }
    return types;
}

int declaredTypes(const Json& flat) {
    return flat.contains("type") ? typesNamed(flat["type"]) : Any;
}

bool has(const Json& list, const Json& value) {
    return std::find(list.begin(), list.end(), value) != list.end();
}

Json both(const Json& a, const Json& b) {
    return {{"allOf", Json::array({a, b})}};
}

void addKeyword(Json& flat, const std::string& name, const Json& value) {
    if (!flat.contains(name)) {
        flat[name] = value;
        return;
    }
    Json& held = flat[name];
    if (held == value) return;
    if (name == "required") {
        held.insert(held.end(), value.begin(), value.end());
    } else if (name == "properties") {
        for (const auto& [key, part] : value.items()) held[key] = held.contains(key) ? both(held[key], part) : part;
    } else if (name == "enum") {
        std::erase_if(held.get_ref<Json::array_t&>(), [&](const Json& own) { return !has(value, own); });
    } else if (name == "type") {
        const int types = typesNamed(held) & typesNamed(value);
        if (types == 0) return addKeyword(flat, "enum", Json::array());
        held = Json::array();
        for (const auto& [type, bits] : typeNames) {
            if ((types & bits) == bits) held.push_back(type);
        }
    } else if (name.starts_with("min") || name.starts_with("max")) {
        if (name.starts_with("min") == (held < value)) held = value;
    } else {
        refuse("two different values of '{}' cannot be combined", name);
    }
}

void requireIndependent(const Json& part, const Json& other) {
    const auto limits = [&](const char* name) { return part.contains(name) && part[name] != true; };
    if (limits("additionalProperties")) {
        const Json own = part.value("properties", Json::object());
        const Json others = other.value("properties", Json::object());
        for (const auto& [key, value] : others.items()) {
            require(own.contains(key), "'additionalProperties' cannot be combined with another part's properties");
        }
        require(!other.contains("patternProperties"), "'additionalProperties' cannot be combined with another part's");
    }
    require(!(limits("items") && other.contains("prefixItems")), "'items' cannot be combined with another part's");
}

}  // namespace keel::chat
