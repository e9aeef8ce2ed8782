module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

module Keel.Models;

namespace keel {

Classification Classification::fromLogits(const ClassLabels& labels, std::span<const float> logits) {
    requireFinite("logits", logits);
    Classification result{{logits.begin(), logits.end()}, {logits.begin(), logits.end()}};
    if (labels.problem == ProblemType::Regression) return result;
    if (labels.problem == ProblemType::MultiLabel || logits.size() <= 1) {
        std::ranges::transform(logits, result.probabilities.begin(),
                               [](float logit) { return 1 / (1 + std::exp(-logit)); });
        return result;
    }
    const float largest = std::ranges::max(logits);
    std::ranges::transform(logits, result.probabilities.begin(),
                           [&](float logit) { return std::exp(logit - largest); });
    const auto total =
        static_cast<float>(std::accumulate(result.probabilities.begin(), result.probabilities.end(), 0.0));
    for (float& probability : result.probabilities) probability /= total;
    return result;
}

std::vector<std::size_t> Classification::top(std::size_t count) const {
    std::vector<std::size_t> labels(logits.size());
    std::iota(labels.begin(), labels.end(), 0);
    const auto kept = labels.begin() + static_cast<std::ptrdiff_t>(std::min(count, labels.size()));
    std::ranges::partial_sort(labels, kept, {}, [&](std::size_t label) { return std::pair{-logits[label], label}; });
    labels.erase(kept, labels.end());
    return labels;
}

}  // namespace keel
