module;

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

module Keel.Models;

import Keel.Operations;
import :PrefixIndex;

namespace keel {

std::vector<PrefixId> PrefixIndex::find(const Scope& scope, std::span<const std::int32_t> text) const {
    std::vector<PrefixId> known;
    while (known.size() < text.size() / cachePageTokens) {
        const auto child = children_.find(edgeAfter(scope, text, known));
        if (child == children_.end()) break;
        known.push_back(child->second);
    }
    return known;
}

PrefixId PrefixIndex::add(const Scope& scope, std::span<const std::int32_t> text, std::span<const PrefixId> known) {
    const auto [child, isNew] = children_.emplace(edgeAfter(scope, text, known), PrefixId{++named_});
    if (isNew) edgeTo_.emplace(child->second, child);
    return child->second;
}

// No token is below zero, so no edge from this prefix comes before one of zeros.
bool PrefixIndex::goesOn(PrefixId prefix) const {
    const auto child = children_.lower_bound({.parent = prefix});
    return child != children_.end() && child->first.parent == prefix;
}

void PrefixIndex::erase(PrefixId prefix) {
    children_.erase(edgeTo_.at(prefix));
    edgeTo_.erase(prefix);
}

PrefixIndex::Edge PrefixIndex::edgeAfter(const Scope& scope, std::span<const std::int32_t> text,
                                         std::span<const PrefixId> known) {
    Edge edge = known.empty() ? Edge{.scope = scope} : Edge{.parent = known.back()};
    std::ranges::copy(text.subspan(known.size() * cachePageTokens, cachePageTokens), edge.tokens.begin());
    return edge;
}

}  // namespace keel
