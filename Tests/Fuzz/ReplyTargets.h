#pragma once

#include <string_view>

namespace keel::test {

/// The input is a reply, in each family's format.
void parseReply(std::string_view bytes);
/// The input is a JSON Schema, and then a regular expression.
void compileFormat(std::string_view bytes);

}  // namespace keel::test
