// To recompute a value is to run its node a second time. The plan sees that the value is written anew, and lets others
// use its memory from its last reader until then.
module;

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "Common/Require.h"

module Keel.Graph;

import :Internals;

namespace keel {

// Unless these are instantiated first, GCC 15 deletes the copy constructors of the imported structs that hold them.
static_assert(std::is_copy_constructible_v<Launch> && std::is_copy_constructible_v<GradientRule>);

void GraphData::append(Node node) {
    for (const int tensor : node.outputs) forgotten.erase(tensor);
    for (const int tensor : node.used) {
        const auto maker = forgotten.find(tensor);
        if (maker == forgotten.end()) continue;
        Node again = nodes[maker->second];
        again.name += ".again";
        again.gradient = {};
        append(std::move(again));
    }
    nodes.push_back(std::move(node));
}

void forgetBlock(GraphData& graph, const std::string& prefix, int loss) {
    const std::vector<Node>& nodes = graph.nodes;
    const auto isInBlock = [&](const Node& node) { return node.name.starts_with(prefix); };
    const auto first = std::ranges::find_if(nodes, isInBlock);
    require(first != nodes.end(), "cannot recompute '{}': no node's name starts with it", prefix);
    const auto end = std::find_if(nodes.rbegin(), nodes.rend(), isInBlock).base();

    std::set<int> kept{loss};
    std::set<int> updated;
    for (auto node = first; node != nodes.end(); ++node) {
        updated.insert(node->updated.begin(), node->updated.end());
        if (node >= end) kept.insert(node->used.begin(), node->used.end());
    }
    for (auto node = first; node != end; ++node) {
        // A second run would see other values, or make its update twice.
        if (std::ranges::any_of(node->used, [&](int tensor) { return updated.contains(tensor); })) continue;
        for (const int tensor : node->outputs) {
            if (graph.tensors[tensor].role != Role::Activation || kept.contains(tensor)) continue;
            graph.forgotten[tensor] = node - nodes.begin();
        }
    }
}

}  // namespace keel
