#include "Chat/Jinja/Arguments.h"

#include <algorithm>

#include "Chat/Jinja/Error.h"
#include "Formats/Support/File.h"

namespace keel::jinja {

const Value& Argument::operator*() const {
    if (value == nullptr) raise("the argument '{}' is missing", name);
    return *value;
}

void Arguments::bindTo(std::span<Argument> parameters) const {
    if (positional.size() > parameters.size()) {
        raise("expected at most {} arguments; found {}", parameters.size(), positional.size());
    }
    for (std::size_t i = 0; i < positional.size(); ++i) parameters[i].value = &positional[i];
    for (const auto& [key, value] : named) {
        const auto found = std::ranges::find(parameters, key.text().view(), &Argument::name);
        if (found == parameters.end() || found->value != nullptr) {
            raise("the argument {} is unknown or repeated", formats::quote(key.text().view()));
        }
        found->value = &value;
    }
}

Arguments Arguments::after(std::size_t count) const {
    const auto skipped = static_cast<std::ptrdiff_t>(std::min(count, positional.size()));
    return {Values(positional.begin() + skipped, positional.end()), named};
}

}  // namespace keel::jinja
