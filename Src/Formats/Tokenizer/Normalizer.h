#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/Traced.h"

namespace keel::formats {

/// Rewrites text before it is cut up: the "normalizer" of a tokenizer.json.
class Normalizer {
public:
    explicit Normalizer(const JsonValue& json) { add(json); }

    TracedText operator()(TracedView text) const;
    std::string operator()(std::string_view text) const { return (*this)(TracedView{text}).text; }
    /// Whether the result might start with something that did not come from the first character.
    bool mayDropText() const noexcept { return mayDropText_; }

private:
    void add(const JsonValue& json);
    void addBert(const JsonValue& json);

    std::vector<std::function<TracedText(TracedView)>> steps_;
    bool mayDropText_ = false;
};

}  // namespace keel::formats
