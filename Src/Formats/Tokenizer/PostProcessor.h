#pragma once

#include <vector>

#include "Formats/Support/Json.h"
#include "Formats/Tokenizer/Vocabulary.h"

namespace keel::formats {

/// The special tokens that go around one text: the "post_processor" of a tokenizer.json.
struct PostProcessor {
    explicit PostProcessor(const Json& json) { add(json); }

    std::vector<TokenId> before;
    std::vector<TokenId> after;

private:
    void add(const Json& json);
    void addTemplate(const Json& json);
};

}  // namespace keel::formats
