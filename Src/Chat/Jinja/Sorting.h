#pragma once

#include <list>

#include "Chat/Jinja/Value.h"

namespace keel::jinja {

/// Python's sorted(items, key=keyOf, reverse=descends).
template <class KeyOf>
Values sortedBy(const Values& items, bool descends, const KeyOf& keyOf) {
    // A list is sorted by merging, which stays in bounds even where a NaN breaks the order.
    std::list<Dict::Entry, Metered<Dict::Entry>> keyed;
    for (const Value& item : items) keyed.emplace_back(keyOf(item), item);
    keyed.sort(
        [&](const auto& a, const auto& b) { return descends ? isLess(b.first, a.first) : isLess(a.first, b.first); });
    Values sorted;
    for (const auto& [key, item] : keyed) sorted.push_back(item);
    return sorted;
}

}  // namespace keel::jinja
