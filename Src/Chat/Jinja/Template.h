/// Jinja as transformers sets it up for chat templates. Docs/templates.md says what it has and lacks.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "Chat/Jinja/Value.h"

namespace keel::jinja {

struct Statement;

/// Any number of threads may render one at once. Its members throw Error.
class Template {
public:
    explicit Template(std::string_view source);

    /// The thread needs a Budget, or else nothing is limited.
    Text render(const Dict& variables) const;
    /// Every variable that it mentions.
    const std::vector<std::string>& names() const noexcept { return names_; }

private:
    std::shared_ptr<const std::vector<Statement>> body_;
    std::vector<std::string> names_;
};

}  // namespace keel::jinja
