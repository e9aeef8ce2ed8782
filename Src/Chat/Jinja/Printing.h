/// Values as text, the way that Python writes them.
#pragma once

#include <string>

#include "Chat/Jinja/Arguments.h"
#include "Chat/Jinja/Value.h"

namespace keel::jinja {

Text str(const Value& value);
Text repr(const Value& value);
std::string reprOfFloat(double number);
/// For HTML, unless it is Markup already.
Markup escaped(const Value& value);

/// pattern % values
Text formatWithPercent(const Text& pattern, const Value& values);
/// pattern.format(arguments)
Text formatWithBraces(const Text& pattern, const Arguments& arguments);

}  // namespace keel::jinja
