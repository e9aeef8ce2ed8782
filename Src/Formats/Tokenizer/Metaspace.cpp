#include "Formats/Tokenizer/Metaspace.h"

#include <string_view>

#include "Formats/Support/Utf8.h"

namespace keel::formats {

Metaspace Metaspace::read(const JsonValue& json) {
    const std::string marker{json["replacement"].text()};
    if (!isOneCharacter(marker)) json["replacement"].expected("one character");

    const bool addsPrefix = json.optional("add_prefix_space").boolean(true);  // The older spelling.
    const JsonValue scheme = json["prepend_scheme"];
    const std::string_view name = scheme.text(addsPrefix ? "always" : "never");
    if (name == "never") return {marker, Prefix::Never};
    if (!addsPrefix) scheme.expected("\"never\", since add_prefix_space is false");
    if (name == "always") return {marker, Prefix::Always};
    if (name == "first") return {marker, Prefix::First};
    scheme.unsupported("it has always, first and never");
}

}  // namespace keel::formats
