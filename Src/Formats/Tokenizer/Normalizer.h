#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Support/Json.h"

namespace keel::formats {

/// Rewrites text before it is cut up: the "normalizer" of a tokenizer.json.
class Normalizer {
public:
    explicit Normalizer(const Json& json) { add(json); }

    std::string operator()(std::string_view text) const;

private:
    void add(const Json& json);

    std::vector<std::function<void(std::string&)>> steps_;
};

}  // namespace keel::formats
