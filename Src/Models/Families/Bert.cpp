module;

#include <functional>
#include <optional>
#include <string>
#include <vector>

module Keel.Models;

import :BertStyle;

namespace keel {
namespace {

ModelSpec readBert(const JsonValue& config) {
    const BertBody body = BertBody::read(config, 30522);
    return withBertHead(config, body.sizes, {.hidden = "pooler.dense"},
                        {.names = {.blocks = "encoder.", .prefixes = {"bert."}},
                         .vocabulary = body.vocabulary,
                         .contextLimit = body.positions,
                         .segments = body.segments,
                         .hidden = body});
}

}  // namespace

ModelFamily bertFamily() {
    return {.modelTypes = {"bert"}, .classPrefixes = {"Bert"}, .read = readBert};
}

}  // namespace keel
