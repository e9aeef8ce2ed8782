#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/CharacterCounter.h"
#include "Common/Require.h"
#include "Server/JsonText.h"

#include "Server/Tokens.h"

namespace keel::server {
namespace {

// An answer is many times the size of its text, so these are well below a body's limit.
constexpr std::int64_t mostBytesToTokenize = std::int64_t{1} << 20;
constexpr std::int64_t mostTokensToScore = std::int64_t{1} << 20;

template <class Lists>
std::int64_t totalLength(const Lists& lists) {
    std::int64_t total = 0;
    for (const auto& list : lists) total += std::ssize(list);
    return total;
}

std::string describe(std::string_view text, std::span<const PlacedToken> tokens) {
    CharacterCounter characters{text};
    const std::string list = listOf(tokens, [&](const PlacedToken& token) {
        return formatted(R"({{"id":{},"start":{},"end":{},"word":{}}})", token.id, characters.before(token.range.begin),
                         characters.before(token.range.end), token.word ? std::to_string(*token.word) : "null");
    });
    return formatted(R"("tokens":[{}])", list);
}

std::string describe(std::span<const std::int32_t> ids, std::span<const float> logProbs) {
    const double mean = std::accumulate(logProbs.begin(), logProbs.end(), 0.0) / static_cast<double>(logProbs.size());
    return formatted(R"("ids":[{}],"logprobs":[{}],"perplexity":{})",
                     listOf(ids, [](std::int32_t id) { return std::to_string(id); }),
                     listOf(logProbs, [](float logProb) { return formatted("{}", finiteLogProb(logProb)); }),
                     std::min(std::exp(-mean), std::numeric_limits<double>::max()));
}

}  // namespace

std::string tokenize(const Fields& request, std::string_view model, const Tokenizer& tokenizer, bool lowercase) {
    const Inputs inputs = request.inputs("input", mostInputs);
    require(inputs.ids.empty(), "'input' must be texts here, and not token ids");
    const std::int64_t bytes = totalLength(inputs.texts);
    require(bytes <= mostBytesToTokenize, "'input' may have {} bytes of text, and has {}", mostBytesToTokenize, bytes);
    const EncodeOptions options{.addSpecialTokens = request.flag("add_special_tokens", true), .lowercase = lowercase};
    std::vector<std::vector<PlacedToken>> tokens;
    for (const std::string& text : inputs.texts) tokens.push_back(tokenizer.encodeWithOffsets(text, options));
    return listAnswer(
        "tokenization", tokens.size(), [&](std::size_t i) { return describe(inputs.texts[i], tokens[i]); },
        modelAndUsage(model, totalLength(tokens)));
}

std::string score(const Fields& request, std::string_view model, Service& service, const Call& call) {
    const std::optional<std::int64_t> stride = request.integer("stride", 1, service.contextTokens() - 1);
    const EncodeOptions options{.addSpecialTokens = request.flag("add_special_tokens", true)};
    Inputs inputs = request.inputs("input", mostInputs);
    for (const std::string& text : inputs.texts) inputs.ids.push_back(service.tokenizer().encode(text, options));
    const std::int64_t tokens = totalLength(inputs.ids);
    require(tokens <= mostTokensToScore, "'input' may have {} tokens, and has {}", mostTokensToScore, tokens);
    for (std::size_t i = 0; i < inputs.ids.size(); ++i) {
        require(inputs.ids[i].size() >= 2, "a score needs two tokens or more, and the input at index {} has {}", i,
                inputs.ids[i].size());
    }
    const auto scoreOf = [&](std::size_t i) {
        return describe(inputs.ids[i], service.score(inputs.ids[i], stride, [&] { call.requireWanted(); }));
    };
    return listAnswer("score", inputs.ids.size(), scoreOf, modelAndUsage(model, tokens));
}

}  // namespace keel::server
