#include <simdutf.h>

#include <bit>
#include <charconv>
#include <cstddef>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Server/JsonText.h"

#include "Server/EncoderShapes.h"

namespace keel::server {
namespace {

std::string asNumbers(std::span<const float> vector) {
    const std::string numbers = listOf(vector, [digits = std::string(32, ' ')](float number) mutable {
        return std::string_view{digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
    });
    return '[' + numbers + ']';
}

std::string asBase64(std::span<const float> vector) {
    static_assert(std::endian::native == std::endian::little);
    std::string text(simdutf::base64_length_from_binary(vector.size_bytes()), ' ');
    simdutf::binary_to_base64(reinterpret_cast<const char*>(vector.data()), vector.size_bytes(), text.data());
    return '"' + text + '"';
}

std::string startAndEnd(const TextPlace& place) {
    return formatted(R"("start":{},"end":{})", place.characters.begin, place.characters.end);
}

}  // namespace

std::string describe(std::span<const float> vector, bool inBase64) {
    return R"("embedding":)" + (inBase64 ? asBase64(vector) : asNumbers(vector));
}

std::string describe(std::span<const TokenVector> tokens, bool inBase64) {
    const std::string list = listOf(tokens, [&](const TokenVector& token) {
        return formatted(R"({{"id":{},{},{}}})", token.id, startAndEnd(token.place), describe(token.vector, inBase64));
    });
    return formatted(R"("tokens":[{}])", list);
}

std::string describe(const Classification& answer, const ClassLabels& labels, std::size_t top) {
    const bool isRegression = labels.problem == ProblemType::Regression;
    std::vector<std::size_t> shown = answer.top(top);
    if (isRegression) std::iota(shown.begin(), shown.end(), 0);
    const std::string list = listOf(shown, [&](std::size_t label) {
        return formatted(R"({{"label":{},"{}":{},"index":{},"logit":{}}})", quote(labels.names[label]),
                         isRegression ? "value" : "probability", answer.probabilities[label], label,
                         answer.logits[label]);
    });
    return formatted(R"("labels":[{}])", list);
}

std::string describe(std::span<const Entity> entities, std::string_view text) {
    const std::string list = listOf(entities, [&](const Entity& entity) {
        return formatted(R"({{"label":{},"score":{},"text":{},{}}})", quote(entity.label), entity.score,
                         quote(entity.in(text)), startAndEnd(entity.place));
    });
    return formatted(R"("entities":[{}])", list);
}

}  // namespace keel::server
