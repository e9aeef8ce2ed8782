#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Tokenizer/Vocabulary.h"

namespace keel::formats {

/// Finds every token that a text starts with, in one walk: a trie of bytes.
class PrefixTree {
public:
    explicit PrefixTree(const Vocabulary& vocabulary);

    /// Calls `use(id, length)` for each, the shortest first.
    template <class Use>
    void forEachPrefix(std::string_view text, Use use) const {
        std::size_t node = 0;
        for (std::size_t length = 1; length <= text.size(); ++length) {
            const std::size_t first = nodes_[node].firstChild;
            const std::string_view children{labels_.data() + first, nodes_[node + 1].firstChild - first};
            const std::size_t child = children.find(text[length - 1]);
            if (child == std::string_view::npos) return;
            node = first + child;
            if (nodes_[node].id >= 0) use(nodes_[node].id, length);
        }
    }

private:
    struct Node {
        std::uint32_t firstChild = 0;  ///< Its children end where the next node's begin.
        TokenId id = -1;               ///< Of the token that ends here.
    };

    std::vector<Node> nodes_;  ///< Level by level, and one more to end the last.
    std::string labels_;       ///< The byte that leads to each node.
};

}  // namespace keel::formats
