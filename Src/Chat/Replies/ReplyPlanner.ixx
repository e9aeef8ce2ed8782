module;

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "Chat/Grammar/MaskCompiler.h"
#include "Chat/Replies/ReplyParser.h"

module Keel.Chat:ReplyPlanner;

import Keel.Formats;
import Keel.Models;
import :Grammar;
import :Query;

namespace keel {

struct ReplyPlan {
    /// Empty if the reply is free. Otherwise it only clears bits, and the reply is to be decoded with `continues`.
    TokenMask mask;
    chat::ReplyParser parser;
};

/// Works out how one model's replies are to be constrained and read. Any number of threads may use one at once.
class ReplyPlanner {
public:
    /// `vocabulary` is the model's. This is quick: the tables are built for the first mask.
    ReplyPlanner(const Tokenizer& tokenizer, std::int64_t vocabulary);

    /// From the query's format, tools and tool choice. `templateSource` and `prompt`, the rendered text, matter only
    /// for a conversation. Throws std::invalid_argument for what cannot be ensured.
    ReplyPlan plan(const Query& query, std::span<const std::int32_t> stopIds, std::string_view templateSource = {},
                   std::string_view prompt = {}) const;

private:
    std::shared_ptr<chat::MaskCompiler> masks_;
};

}  // namespace keel
