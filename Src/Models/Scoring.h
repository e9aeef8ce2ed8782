/// What a generator and a service share to score a text.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "Common/Require.h"

namespace keel {

inline void requireInVocabulary(std::string_view what, std::span<const std::int32_t> ids, std::int64_t vocabulary) {
    for (const std::int32_t id : ids)
        require(id >= 0 && id < vocabulary, "{} has the id {}, outside the vocabulary of {}", what, id, vocabulary);
}

/// As Generator::score, from a function that scores up to a context of ids.
template <class ScoreWindow>
std::vector<float> scoreInWindows(std::span<const std::int32_t> ids, std::int64_t context,
                                  std::optional<std::int64_t> stride, const ScoreWindow& scoreWindow) {
    const std::int64_t step = stride.value_or(std::max<std::int64_t>(context / 2, 1));
    // Windows must overlap, since nothing predicts the first token of one.
    require((step > 0 && step < context) || (!stride && std::ssize(ids) <= context),
            "expected a stride of one token or more, and less than the context of {}; found {}", context, step);
    std::vector<float> logProbs;
    for (std::int64_t begin = 0;; begin += step) {
        const std::int64_t length = std::min(context, std::ssize(ids) - begin);
        const std::vector<float> window = scoreWindow(ids.subspan(begin, length));
        logProbs.insert(logProbs.end(), window.begin() + (std::ssize(logProbs) - begin), window.end());
        if (begin + length == std::ssize(ids)) return logProbs;
    }
}

}  // namespace keel
