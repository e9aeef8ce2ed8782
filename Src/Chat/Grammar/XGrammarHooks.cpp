/// What xgrammar needs from the program that it is compiled into.

#include <json_schema_converter.h>
#include <lark_converter.h>
#include <regex_converter.h>
#include <structural_tag.h>
#include <support/logging.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace xgrammar {

void LogFatalImpl(const std::string&, int, const std::string& message) {
    throw std::runtime_error(message);
}
void LogMessageImpl(const std::string&, int, int, const std::string&) {}

// The converters that the build leaves out. Keel never calls them, but the linker asks for them.

[[noreturn]] static void failAsLeftOut() {
    throw std::logic_error("Keel's xgrammar reads only EBNF");
}

// NOLINTBEGIN(performance-unnecessary-value-param): The signature is xgrammar's.
Grammar JSONSchemaToGrammar(const std::string&, bool, std::optional<int>,
                            std::optional<std::pair<std::string, std::string>>, bool, std::optional<int>, bool,
                            JSONFormat, std::vector<std::string>) {
    failAsLeftOut();
}
// NOLINTEND(performance-unnecessary-value-param)

Grammar LarkToGrammar(const std::string&, const std::optional<TokenizerInfo>&, const std::vector<NamedGrammar>&) {
    failAsLeftOut();
}

std::string RegexToEBNF(const std::string&, bool) {
    failAsLeftOut();
}

Result<Grammar, StructuralTagError> StructuralTagToGrammar(const std::string&, const std::optional<TokenizerInfo>&) {
    failAsLeftOut();
}

}  // namespace xgrammar
