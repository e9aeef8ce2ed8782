#include "Chat/Grammar/SchemaGrammar.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Chat/Grammar/Scalars.h"
#include "Chat/Grammar/Schema.h"
#include "Chat/Grammar/StringGrammar.h"
#include "Common/Require.h"

namespace keel::chat {
namespace {

using Json = Schema::Json;
using Symbol = Ebnf::Symbol;
using Choices = Ebnf::Choices;

constexpr std::size_t mostDepth = 64;
constexpr Notation plainJson;

const Notation& innerOf(const Notation& notation) {
    return *(notation.inner ? notation.inner : &notation);
}

/// A sequence that starts with this punctuation, and another with a space after it, if that is allowed.
Choices spaced(const std::string& punctuation, const Ebnf::Sequence& rest, const Notation& notation) {
    Choices choices{{Ebnf::literal(punctuation)}};
    if (notation.allowsSpace) choices.push_back({Ebnf::literal(punctuation + ' ')});
    for (Ebnf::Sequence& sequence : choices) sequence.insert(sequence.end(), rest.begin(), rest.end());
    return choices;
}

std::string closeOfObject(const Notation& notation) {
    return formatted("{}{}", notation.objectClose, notation.valueClose);
}

std::string spellKey(const std::string& key, const Notation& notation) {
    const bool isPlain = !key.empty() && std::ranges::none_of(key, [](unsigned char byte) {
        return byte <= ' ' || std::string_view(":,{}[]<>\"").find(static_cast<char>(byte)) != std::string_view::npos;
    });
    require(notation.quotesKeys || isPlain, "the model's calls cannot have the key {:.100}", Json(key).dump());
    return formatted("{}{}{}", notation.keyOpen, notation.quotesKeys ? Json(key).dump() : key, notation.keyClose);
}

std::string spell(const Json& value, const Notation& notation) {
    if (value.is_string() && !notation.forbidden.empty()) {
        const auto& text = value.get_ref<const std::string&>();
        require(text.find(notation.forbidden) == text.npos, "a string cannot contain {}", notation.forbidden);
        return formatted("{}{}{}", notation.stringOpen, text, notation.stringClose);
    }
    if (!value.is_structured()) return formatted("{}{}", value.dump(), notation.valueClose);
    std::string text(value.is_object() ? notation.objectOpen : "[");
    std::string_view comma;
    for (const auto& [key, member] : value.items()) {
        text += std::exchange(comma, notation.comma);
        text += (value.is_object() ? spellKey(key, notation) : "") + spell(member, innerOf(notation));
    }
    return text + (value.is_object() ? closeOfObject(notation) : formatted("]{}", notation.valueClose));
}

class SchemaWriter {
public:
    SchemaWriter(Ebnf& grammar, std::string_view schema) : grammar_(grammar), schema_(schema) {}

    const Json& root() const { return schema_.root(); }

    Symbol write(const Json& part, const Notation& notation) {
        try {
            return value(part, notation);
        } catch (const std::invalid_argument& error) {
            std::string place;
            for (const std::string& step : path_) place += step;
            refuse("in the schema{}{:.200}: {}", place.empty() ? "" : ", at ", place, error.what());
        }
    }

private:
    /// `step` says where the part is in an answer, for messages.
    Symbol value(const Json& part, const Notation& notation, std::string step = {}) {
        require(path_.size() < mostDepth, "values and references are nested more than {} deep", mostDepth);
        path_.push_back(std::move(step));
        const Json* const target = schema_.aliasOf(part);
        Symbol symbol = target ? shared(*target, notation) : fresh(part, notation);
        path_.pop_back();
        return symbol;
    }

    /// For a part that may contain itself.
    Symbol shared(const Json& part, const Notation& notation) {
        const auto [entry, isNew] = shared_.try_emplace({&part, &notation});
        if (isNew) {
            entry->second = grammar_.declare();
            const bool isAny = &part == &anything_;
            grammar_.define(entry->second, {{isAny ? typed(part, notation) : value(part, notation)}});
        }
        return entry->second;
    }

    Symbol fresh(const Json& part, const Notation& notation) {
        const Json flat = schema_.flatten(part);
        Choices choices;
        if (flat.empty()) return shared(anything_, notation);
        if (flat.contains("anyOf") || flat.contains("oneOf")) {
            for (const Json& choice : schema_.choicesOf(flat)) choices.push_back({value(choice, notation)});
        } else if (flat.contains("enum")) {
            for (const Json& each : Schema::valuesOf(flat)) choices.push_back({Ebnf::literal(spell(each, notation))});
        } else {
            return typed(flat, notation);
        }
        return grammar_.rule(std::move(choices));
    }

    Symbol typed(const Json& flat, const Notation& notation) {
        const int types = Schema::typesToWrite(flat);
        Choices choices;
        const auto addWord = [&](std::string_view json, std::string_view python) {
            choices.push_back({Ebnf::literal(formatted("{}{}", json, notation.valueClose))});
            if (notation.allowsPython)
                choices.push_back({Ebnf::literal(formatted("{}{}", python, notation.valueClose))});
        };
        if (types & Schema::Null) addWord("null", "None");
        if (types & Schema::Boolean) {
            addWord("true", "True");
            addWord("false", "False");
        }
        if (types & Schema::Number) {
            const Regex numbers = numbersOf(flat, types & Schema::Fraction);
            choices.push_back({grammar_.regex(Regex::sequence({numbers, Regex::literal(notation.valueClose)}))});
        }
        if (types & Schema::String) choices.push_back({addString(grammar_, stringsOf(flat), notation)});
        if (types & Schema::Array) choices.push_back({array(flat, notation)});
        if (types & Schema::Object) choices.push_back({object(flat, notation)});
        return grammar_.rule(std::move(choices));
    }

    /// What follows the first `done` of a list's items, when all the rest are alike.
    Symbol restOfList(const Symbol& item, std::int64_t done, Count count, const std::string& close,
                      const Notation& notation) {
        Choices choices;
        if (done >= count.least) choices.push_back({Ebnf::literal(close)});
        if (done < count.most) {
            const Count more{std::max<std::int64_t>(count.least - done, 1),
                             count.most == unbounded ? unbounded : count.most - done};
            const Symbol next = grammar_.rule(spaced(std::string(notation.comma), {item}, notation));
            choices.push_back({Ebnf::repeated(next, more), Ebnf::literal(close)});
        }
        return grammar_.rule(std::move(choices));
    }

    Symbol array(const Json& flat, const Notation& notation) {
        const Count count = Schema::countOf(flat, "minItems", "maxItems");
        require(!flat.value("uniqueItems", false) || count.most <= 1, "'uniqueItems' cannot be ensured");
        if (count.least > count.most) return grammar_.rule({});

        // Before draft 2020-12, a tuple was a list in `items`.
        const bool isOld = flat.contains("items") && flat["items"].is_array();
        require(!isOld || !flat.contains("prefixItems"), "'items' cannot be a list beside 'prefixItems'");
        const Json tuple = flat.value(isOld ? "items" : "prefixItems", Json::array());
        const auto length = static_cast<std::int64_t>(tuple.size());
        const Json others = flat.value(isOld ? "additionalItems" : "items", Json(length == 0 || count.least > length));

        const std::string close = formatted("]{}", notation.valueClose);
        const Symbol other = value(others, innerOf(notation), "[]");
        const std::int64_t listed = std::min(std::max<std::int64_t>(length, 1), count.most);
        Symbol rest = restOfList(other, listed, count, close, notation);
        for (std::int64_t i = listed - 1; i >= 0; --i) {
            const Symbol item =
                i < length ? value(tuple[static_cast<std::size_t>(i)], innerOf(notation), formatted("[{}]", i)) : other;
            Choices choices =
                i > 0 ? spaced(std::string(notation.comma), {item, rest}, notation) : Choices{{item, rest}};
            if (i >= count.least) choices.push_back({Ebnf::literal(close)});
            rest = grammar_.rule(std::move(choices));
        }
        return grammar_.rule({{Ebnf::literal("["), rest}});
    }

    Symbol object(const Json& flat, const Notation& notation) {
        const Count count = Schema::countOf(flat, "minProperties", "maxProperties");
        if (count.least > count.most) return grammar_.rule({});
        Json properties = flat.value("properties", Json::object());
        std::set<std::string> required;
        for (const Json& key : flat.value("required", Json::array())) {
            require(key.is_string(), "'required' must be a list of names");
            const std::string& name = *required.insert(key.get<std::string>()).first;
            require(required.size() <= 1024, "'required' has more than 1,024 names");
            if (!properties.contains(name)) properties[name] = flat.value("additionalProperties", Json(true));
        }
        const Symbol members =
            properties.empty() ? map(flat, count, notation) : record(flat, properties, required, count, notation);
        return grammar_.rule({{Ebnf::literal(notation.objectOpen), members}});
    }

    /// The named properties, in their order, and no others.
    Symbol record(const Json& flat, const Json& properties, const std::set<std::string>& required, Count count,
                  const Notation& notation) {
        for (const char* const keyword : {"patternProperties", "propertyNames"}) {
            require(!flat.contains(keyword) || namesAllOf(flat[keyword], keyword, properties),
                    "'{}' cannot be combined with named properties", keyword);
        }
        require(std::cmp_less_equal(count.least, std::max<std::size_t>(required.size(), 1)),
                "'minProperties' cannot be ensured. Name the properties in 'required'");
        require(std::cmp_greater_equal(count.most, properties.size()), "'maxProperties' cannot be ensured");

        // From the last back: `rest` starts at a property or a later one, and `after` is what follows a value.
        const Symbol close = Ebnf::literal(closeOfObject(notation));
        Symbol rest = grammar_.rule({});
        bool mayClose = true;
        for (auto property = properties.rbegin(); property != properties.rend(); ++property) {
            Choices after = spaced(std::string(notation.comma), {rest}, notation);
            if (mayClose) after.push_back({close});
            const Symbol member = value(property.value(), innerOf(notation), '.' + property.key());
            requireReadable(property.key(), property.value(), notation);
            Choices choices = spaced(spellKey(property.key(), notation), {member, grammar_.rule(after)}, notation);
            if (required.contains(property.key())) {
                mayClose = false;
            } else {
                choices.push_back({rest});
            }
            rest = grammar_.rule(std::move(choices));
        }
        return mayClose && count.least == 0 ? grammar_.rule({{rest}, {close}}) : rest;
    }

    /// Where strings have no quotes, one such as 12 is read as another type if the property may have that type. It must
    /// then be valid as that too.
    void requireReadable(const std::string& key, const Json& part, const Notation& notation) {
        if (!innerOf(notation).stringOpen.empty() || !(schema_.typesOf(part) & Schema::String)) return;
        const int readable = schema_.typesOfProperty(key) & ~Schema::String;
        require((readable & ~schema_.typesAllowedWhole(part)) == 0,
                "the model's calls cannot tell the strings of {:.100} from its other values", Json(key).dump());
    }

    /// Whether a keyword about keys plainly allows these properties, as those of Zod's records do.
    bool namesAllOf(const Json& part, std::string_view keyword, const Json& properties) {
        if (keyword == "patternProperties") return part.empty();
        Json names = schema_.flatten(part);
        if (schema_.typesOf(names) & Schema::String) names.erase("type");
        if (names.size() != 1 || !names.contains("enum")) return names.empty();
        const auto isProperty = [&](const Json& name) {
            return name.is_string() && properties.contains(name.get<std::string>());
        };
        const std::set<Json> distinct(names["enum"].begin(), names["enum"].end());
        return std::cmp_equal(std::ranges::count_if(distinct, isProperty), properties.size());
    }

    /// Members whose keys the model chooses.
    Symbol map(const Json& flat, Count count, const Notation& notation) {
        require(count.least <= 1, "'minProperties' cannot be ensured, since a key might repeat");
        Json keys = {{"type", "string"}};
        Json values = flat.value("additionalProperties", Json(!flat.contains("properties") || count.least > 0));
        if (flat.contains("propertyNames")) keys["allOf"] = Json::array({flat["propertyNames"]});
        if (const Json patterns = flat.value("patternProperties", Json::object()); !patterns.empty()) {
            require(patterns.size() == 1, "'patternProperties' can have only one pattern");
            keys["pattern"] = patterns.begin().key();
            values = patterns.front();
        }
        require(notation.quotesKeys || keys.size() == 1 || schema_.flatten(keys).size() == 1,
                "'propertyNames' and 'patternProperties' cannot be ensured in the model's calls");

        const Symbol key = notation.quotesKeys ? value(keys, plainJson) : grammar_.regex(Regex::parse(R"([\w.-]+)"));
        const Symbol afterKey =
            grammar_.rule(spaced(std::string(notation.keyClose), {value(values, innerOf(notation), ".*")}, notation));
        requireReadable("", values, notation);
        const Symbol member = grammar_.rule({{Ebnf::literal(notation.keyOpen), key, afterKey}});
        const std::string close = closeOfObject(notation);
        Choices choices;
        if (count.least == 0) choices.push_back({Ebnf::literal(close)});
        if (count.most > 0) choices.push_back({member, restOfList(member, 1, count, close, notation)});
        return grammar_.rule(std::move(choices));
    }

    Ebnf& grammar_;
    Schema schema_;
    const Json anything_ = Json::object();
    std::map<std::pair<const Json*, const Notation*>, Symbol> shared_;
    std::vector<std::string> path_;
};

}  // namespace

Symbol addSchema(Ebnf& grammar, std::string_view schema) {
    SchemaWriter writer(grammar, schema);
    return writer.write(writer.root(), plainJson);
}

Symbol addArguments(Ebnf& grammar, std::string_view schema, const Notation& notation) {
    SchemaWriter writer(grammar, schema);
    return writer.write({{"type", "object"}, {"$ref", "#"}}, notation);
}

}  // namespace keel::chat
