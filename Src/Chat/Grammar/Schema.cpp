#include "Chat/Grammar/Schema.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <string>
#include <utility>

#include "Chat/Grammar/JsonScanner.h"
#include "Chat/Grammar/SchemaKeywords.h"
#include "Common/Require.h"
#include "Formats/Support/Utf8.h"

namespace keel::chat {
namespace {

using Json = Schema::Json;

constexpr std::size_t mostBytes = 256 << 10;
constexpr std::size_t mostDepth = 64;
constexpr std::size_t mostMembers = 1024;
constexpr std::size_t mostSteps = 1'000'000;
constexpr int mostPartsForTypes = 256;

/// Unlike Json's own comparison, this takes no account of the order of an object's members.
bool areEqual(const Json& a, const Json& b) {
    return a.is_structured() && b.is_structured() ? nlohmann::json(a) == nlohmann::json(b) : a == b;
}

bool shareAValue(const Json& some, const Json& others) {
    return std::find_first_of(some.begin(), some.end(), others.begin(), others.end(), areEqual) != some.end();
}

std::size_t sizeOf(const Json& json) {
    std::size_t size = json.is_string() ? 1 + json.get_ref<const std::string&>().size() / 64 : 1;
    if (json.is_structured()) {
        for (const Json& part : json) size += sizeOf(part);
    }
    return size;
}

std::string percentDecoded(std::string_view text) {
    std::string decoded;
    for (std::size_t i = 0; i < text.size(); ++i) {
        auto byte = static_cast<unsigned char>(text[i]);
        if (byte == '%' && i + 2 < text.size()) {
            const char* const digits = &text[i + 1];
            if (std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) i += 2;
        }
        decoded += static_cast<char>(byte);
    }
    return decoded;
}

}  // namespace

Schema::Schema(std::string_view text) {
    require(text.size() <= mostBytes, "the schema has more than {} bytes", mostBytes);
    // An ordered object is searched for each key that is added, so a wide one is refused before it is parsed.
    std::array<std::size_t, mostDepth + 1> members{};
    JsonScanner scanner;
    for (const char byte : text) {
        scanner.push(byte);
        require(scanner.depth() <= mostDepth, "the schema is nested more than {} deep", mostDepth);
        if (scanner.isInString()) continue;
        if (byte == '{') members[scanner.depth()] = 0;
        if (byte == ':') {
            require(++members[scanner.depth()] <= mostMembers, "the schema has an object of more than {} members",
                    mostMembers);
        }
    }
    try {
        root_ = Json::parse(text);
    } catch (const Json::exception& error) {
        const std::string_view cause = error.what();
        refuse("the schema is not valid JSON: {}", formats::repairUtf8(cause.substr(cause.find("] ") + 2, 200)));
    }
    // All of its keys would be ignored, and any answer allowed.
    const bool isWrapped = root_.contains("schema") && root_["schema"].is_object() && !root_.contains("type");
    require(!isWrapped, "the schema is inside OpenAI's wrapper: give only what it has under 'schema'");
}

const Json* Schema::find(std::string_view reference) const {
    if (!reference.starts_with('#')) return nullptr;
    try {
        return &root_.at(Json::json_pointer(percentDecoded(reference.substr(1))));
    } catch (const Json::exception&) {
        return nullptr;
    }
}

const Json* Schema::aliasOf(const Json& part) const {
    if (!part.is_object()) return nullptr;
    const Json* target = nullptr;
    int constraints = 0;
    for (const auto& [name, value] : part.items()) {
        if (constrains(name) || name == "$id") ++constraints;
        if (name == "$ref" && value.is_string()) target = find(value.get_ref<const std::string&>());
        if (name == "allOf" && value.is_array() && value.size() == 1) target = aliasOf(value.front());
    }
    return constraints == 1 ? target : nullptr;
}

Json Schema::flatten(const Json& part) {
    Json flat = Json::object();
    mergeInto(flat, part, 0);
    return flat;
}

void Schema::mergeInto(Json& flat, const Json& part, int depth) {
    require(std::cmp_less_equal(depth, mostDepth), "'$ref' and 'allOf' go round in a circle, or too deep");
    require(typeOf(part) & subschema, "a schema must be an object or a boolean");
    spend(1);
    if (part == false) addKeyword(flat, "enum", Json::array());
    if (!part.is_object()) return;

    Json own = Json::object();
    for (const auto& [name, value] : part.items()) {
        spend(constrains(name) ? sizeOf(value) : 1);
        if (const Keyword* const keyword = keywordNamed(name)) {
            require(typeOf(value) & keyword->takes, "'{}' has the wrong type of value", name);
            require(name != "type" || typesNamed(value), "'type' must name JSON's types, such as \"string\"");
            addKeyword(own, name, value);
        } else if (name == "const") {
            addKeyword(own, "enum", Json::array({value}));
        } else if (name == "not" && (value == true || value == Json::object())) {
            addKeyword(own, "enum", Json::array());  // Zod's way to say that nothing matches.
        } else {
            require(!isUnsupported(name), "'{}' cannot be ensured", name);
            require(name != "$id" || (root_.contains(name) && root_[name] == value) ||
                        part.dump().find("\"$ref\"") == std::string::npos,
                    "an inner '$id' changes what '$ref' means, which is not supported");
        }
    }
    requireIndependent(flat, own);
    requireIndependent(own, flat);
    for (const auto& [name, value] : own.items()) {
        if (flat.contains(name)) spend(flat[name].size() * value.size() / 16);
        addKeyword(flat, name, value);
    }

    if (part.contains("$ref")) {
        const Json& reference = part["$ref"];
        const Json* const target = reference.is_string() ? find(reference.get<std::string>()) : nullptr;
        if (!target) refuse("'$ref' must point to a place in this schema, and {:.100} does not", reference.dump());
        mergeInto(flat, *target, depth + 1);
    }
    if (part.contains("allOf")) {
        require(part["allOf"].is_array(), "'allOf' has the wrong type of value");
        for (const Json& other : part["allOf"]) mergeInto(flat, other, depth + 1);
    }
}

Json Schema::choicesOf(Json flat) {
    const std::string keyword = flat.contains("oneOf") ? "oneOf" : "anyOf";
    Json choices = std::move(flat[keyword]);
    flat.erase(keyword);
    for (Json& choice : choices) {
        spend(sizeOf(flat));
        if (!flat.empty()) choice = both(flat, choice);
    }
    if (keyword == "anyOf") return choices;

    Json flats = Json::array();
    for (const Json& choice : choices) flats.push_back(flatten(choice));
    for (std::size_t i = 0; i < flats.size(); ++i) {
        Json written = flats[i];
        for (std::size_t j = 0; j < flats.size(); ++j) {
            require(i == j || excludes(written, flats[j]),
                    "'oneOf' cannot be ensured, since a value might match both its choices {} and {}. Use 'anyOf'", i,
                    j);
        }
        if (written != flats[i]) choices[i] = std::move(written);
    }
    return choices;
}

/// Whether no value that is written for one part matches the other. It may make a property required to that end.
bool Schema::excludes(Json& written, const Json& other) {
    spend(1);
    const bool hasChoices = written.contains("anyOf") || written.contains("oneOf");
    const int types = hasChoices || written.contains("enum") ? typesOf(written) : typesToWrite(written);
    const int shared = types & typesOf(other);
    if (shared == 0) return true;
    if (written.contains("enum") && other.contains("enum")) {
        spend(sizeOf(written["enum"]) * sizeOf(other["enum"]) / 16);
        return !shareAValue(written["enum"], other["enum"]);
    }
    if (shared != Object || hasChoices || written.contains("enum") || !written.contains("properties")) return false;

    // An object with named properties is written with no others.
    const Json properties = written["properties"];
    const Json required = written.value("required", Json::array());
    const Json needed = other.value("required", Json::array());
    spend(sizeOf(properties) + (required.size() + 1) * needed.size());
    for (const Json& key : needed) {
        const bool mayBeWritten = !key.is_string() || properties.contains(key.get<std::string>()) || has(required, key);
        if (!properties.empty() && !mayBeWritten) return true;
    }
    if (!other.contains("properties")) return false;
    for (const auto& [key, part] : properties.items()) {
        if (!other["properties"].contains(key)) continue;
        Json own = flatten(part);
        if (!own.contains("enum") || !excludes(own, flatten(other["properties"][key]))) continue;
        if (!has(required, key)) written["required"].push_back(key);
        return true;
    }
    return false;
}

int Schema::typesOf(const Json& part) const {
    int budget = mostPartsForTypes;
    return typesOf(part, nullptr, budget);
}

int Schema::typesOfProperty(const std::string& name) const {
    int budget = mostPartsForTypes;
    return typesOf(root_, &name, budget);
}

int Schema::typesOf(const Json& part, const std::string* property, int& budget) const {
    if (part == false) return 0;
    if (!part.is_object() || --budget < 0) return Any;
    int types = property ? Any : declaredTypes(part);
    if (property && part.contains("properties") && part["properties"].contains(*property)) {
        types = typesOf(part["properties"][*property], nullptr, budget);
    } else if (property && part.contains("additionalProperties") && part["additionalProperties"].is_object()) {
        types = typesOf(part["additionalProperties"], nullptr, budget);
    }
    const auto typesOfValue = [&](const Json& value) {
        return !property ? typeOf(value) : value.contains(*property) ? typeOf(value[*property]) : 0;
    };
    for (const auto& [name, value] : part.items()) {
        if (name == "const") types &= typesOfValue(value);
        if (name == "$ref" && value.is_string()) {
            if (const Json* const target = find(value.get<std::string>())) types &= typesOf(*target, property, budget);
        }
        if (!value.is_array()) continue;
        int some = 0;
        if (name == "allOf") {
            for (const Json& each : value) types &= typesOf(each, property, budget);
        } else if (name == "enum" || name == "anyOf" || name == "oneOf") {
            for (const Json& each : value)
                some |= name == "enum" ? typesOfValue(each) : typesOf(each, property, budget);
            types &= some;
        }
    }
    return types;
}

int Schema::typeOf(const Json& value) {
    if (value.is_number_float()) return std::trunc(value.get<double>()) == value.get<double>() ? Integer : Fraction;
    if (value.is_number()) return Integer;
    return typesNamed(value.type_name());
}

int Schema::typesAllowedWhole(const Json& part, int depth) {
    if (std::cmp_greater(depth, mostDepth)) return 0;
    const Json flat = flatten(part);
    int types = declaredTypes(flat);
    for (const auto& [name, value] : flat.items()) {
        int some = 0;
        if (name == "anyOf" || name == "oneOf") {
            for (const Json& choice : value) some |= typesAllowedWhole(choice, depth + 1);
        }
        if (name == "enum" && has(value, nullptr)) some = Null;
        if (name != "type") types &= some | ~keywordNamed(name)->constrains;
    }
    return types;
}

int Schema::typesToWrite(const Json& flat) {
    if (flat.contains("type")) return declaredTypes(flat);
    int types = 0;
    for (const auto& [name, value] : flat.items()) types |= keywordNamed(name)->constrains;
    return types == 0 ? Any : types;
}

Json Schema::valuesOf(const Json& flat) {
    Json values = Json::array();
    for (const Json& value : flat["enum"]) {
        if ((typeOf(value) & declaredTypes(flat)) == 0) continue;
        for (const auto& [name, ignored] : flat.items()) {
            require(name == "enum" || name == "type" || name == "format" ||
                        (keywordNamed(name)->constrains & typeOf(value)) == 0,
                    "'{}' cannot be combined with 'enum' or 'const'", name);
        }
        values.push_back(value);
    }
    return values;
}

Count Schema::countOf(const Json& flat, const char* least, const char* most) {
    const auto read = [&](const char* name, double otherwise) {
        const double count = flat.value(name, otherwise);
        require(count >= 0, "'{}' cannot be negative", name);
        return static_cast<std::int64_t>(std::min<double>(count, unbounded));
    };
    const Count count{read(least, 0), read(most, unbounded)};
    require(count.least <= 1'000'000, "'{}' can be at most 1,000,000", least);
    return count;
}

void Schema::spend(std::size_t steps) {
    steps_ += steps;
    require(steps_ <= mostSteps, "the schema is too large once its parts are combined");
}

}  // namespace keel::chat
