/// What networks and trainers share. Include it after every standard header.
#pragma once

#include <optional>
#include <vector>

#include "Common/Require.h"

#include "CApi/Model.h"

import Keel.ByName;

struct KeelNetworkGraph : keel::TargetedGraph {
    using TargetedGraph::TargetedGraph;
    explicit KeelNetworkGraph(const TargetedGraph& place) : TargetedGraph(place) {}

    KeelValue keep(const keel::ValueOrNumber& value) {
        values.push_back(value);
        return static_cast<KeelValue>(values.size());
    }
    const keel::ValueOrNumber& operand(KeelValue number) const {
        keel::require(number > 0 && number <= std::ssize(values), "the graph has no value {}", number);
        return values[number - 1];
    }
    keel::Value tensor(KeelValue number) const {
        const std::optional<keel::Value>& found = operand(number).value;
        if (!found) keel::refuse("value {} is a number", number);
        return *found;
    }

    std::vector<keel::ValueOrNumber> values;
};
