/// JSON Schema's keywords, and how those of two parts combine.
#pragma once

#include <string>
#include <string_view>

#include "Chat/Grammar/Schema.h"

namespace keel::chat {

struct Keyword {
    std::string_view name;
    int constrains;  ///< The types of value that it says something about.
    int takes;       ///< The types that its own value may have.
};

inline constexpr int subschema = Schema::Object | Schema::Boolean;

/// One of those that a flat part may have, or nothing.
const Keyword* keywordNamed(std::string_view name);
bool isUnsupported(std::string_view name);
/// Unlike an annotation.
bool constrains(std::string_view name);

/// Of one name or a list. Nothing if any is not a type's.
int typesNamed(const Schema::Json& names);
int declaredTypes(const Schema::Json& flat);

bool has(const Schema::Json& list, const Schema::Json& value);
/// A part that asks for what two others do.
Schema::Json both(const Schema::Json& a, const Schema::Json& b);
/// Adds one keyword to a flat part that may have it already.
void addKeyword(Schema::Json& flat, const std::string& name, const Schema::Json& value);
/// Some keywords look at their neighbours, so they would change their meaning among those of another part.
void requireIndependent(const Schema::Json& part, const Schema::Json& other);

}  // namespace keel::chat
