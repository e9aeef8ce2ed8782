// RoBERTa and XLM-RoBERTa are BERT with another head, and with positions that start after the padding token's id.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module Keel.Models;

import :BertStyle;

namespace keel {
namespace {

ModelSpec readRoberta(const JsonValue& config) {
    const BertBody body = BertBody::read(config, config["model_type"].text() == "xlm-roberta" ? 30522 : 50265);
    const auto padId = static_cast<std::int32_t>(config["pad_token_id"].integer(0, body.vocabulary - 1, 1));
    if (body.positions <= padId + 1) config["max_position_embeddings"].expected("more than pad_token_id + 1");
    return withBertHead(config, body.sizes, {.hidden = "classifier.dense", .output = "classifier.out_proj"},
                        {.names = {.blocks = "encoder.", .prefixes = {"roberta."}, .headLayers = {"classifier"}},
                         .vocabulary = body.vocabulary,
                         .contextLimit = body.positions - padId - 1,
                         .segments = body.segments,
                         .hidden = body,
                         .positionsAfterId = padId});
}

}  // namespace

ModelFamily robertaFamily() {
    return {.modelTypes = {"roberta", "xlm-roberta"}, .classPrefixes = {"Roberta", "XLMRoberta"}, .read = readRoberta};
}

}  // namespace keel
