#pragma once

#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "Chat/Grammar/Regex.h"

namespace keel::chat {

/// A JSON Schema, and what can be told of its parts. Anything damaged, or that a mask cannot ensure, is refused by
/// name.
class Schema {
public:
    /// It keeps the order of the properties, in which the model then writes them.
    using Json = nlohmann::ordered_json;

    /// A set of these is their sum.
    enum Type : std::uint8_t {
        Null = 1,
        Boolean = 2,
        Integer = 4,
        Fraction = 8,
        String = 16,
        Array = 32,
        Object = 64,
        Number = Integer | Fraction,
        Any = 127,
    };

    explicit Schema(std::string_view text);

    const Json& root() const noexcept { return root_; }

    /// The target of a part that is nothing but a $ref.
    const Json* aliasOf(const Json& part) const;
    /// An object with the part's constraints alone, and its $ref and allOf merged in.
    Json flatten(const Json& part);
    /// Of a flat part with anyOf or oneOf: its choices, each with the other keywords. What is written for a choice of
    /// oneOf matches no other.
    Json choicesOf(Json flat);

    /// The types of the values that a part may accept. Unlike the others, this refuses nothing.
    int typesOf(const Json& part) const;
    /// The same, for one of the root's properties.
    int typesOfProperty(const std::string& name) const;
    static int typeOf(const Json& value);
    /// Types of which a part accepts every value.
    int typesAllowedWhole(const Json& part, int depth = 0);

    /// The types to write for a flat part. With no `type`, they are those that its keywords speak of.
    static int typesToWrite(const Json& flat);
    /// Of a flat part with `enum`: the values that its other keywords allow.
    static Json valuesOf(const Json& flat);
    /// From a pair such as minItems and maxItems.
    static Count countOf(const Json& flat, const char* least, const char* most);

private:
    const Json* find(std::string_view reference) const;
    int typesOf(const Json& part, const std::string* property, int& budget) const;
    void mergeInto(Json& flat, const Json& part, int depth);
    bool excludes(Json& written, const Json& other);
    void spend(std::size_t steps);

    Json root_;
    std::size_t steps_ = 0;
};

}  // namespace keel::chat
