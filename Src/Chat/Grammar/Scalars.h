/// The regular expressions for a schema's numbers and strings.
#pragma once

#include "Chat/Grammar/Regex.h"
#include "Chat/Grammar/Schema.h"

namespace keel::chat {

/// The numbers that a flat part allows, of at most 19 digits before the point and 17 after it.
Regex numbersOf(const Schema::Json& flat, bool allowsFractions);

/// The strings that a flat part allows, before they are quoted or escaped.
Regex stringsOf(const Schema::Json& flat);

}  // namespace keel::chat
