module;

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

module Keel.Models:PrefixIndex;

import Keel.Operations;

namespace keel {

/// Names a text of whole pages within a scope. No name is given twice.
enum class PrefixId : std::uint64_t {};

/// A trie of pages of tokens. It compares the tokens themselves, so there is no hash to collide.
class PrefixIndex {
public:
    /// The names of the text's first page, of its first two, and so on for as long as they are known.
    std::vector<PrefixId> find(std::string_view scope, std::span<const std::int32_t> text) const;
    /// The name of the prefix that is one page longer than those in `known`, which are the text's.
    PrefixId add(std::string_view scope, std::span<const std::int32_t> text, std::span<const PrefixId> known);
    /// Longer prefixes that start with this one can no longer be found.
    void erase(PrefixId prefix);

private:
    struct Edge {
        PrefixId parent{};
        std::array<std::int32_t, cachePageTokens> tokens{};
        std::string scope;  ///< Only of a first page.

        auto operator<=>(const Edge&) const = default;
    };

    static Edge edgeAfter(std::string_view scope, std::span<const std::int32_t> text, std::span<const PrefixId> known);

    std::map<Edge, PrefixId> children_;
    std::unordered_map<PrefixId, std::map<Edge, PrefixId>::iterator> edgeTo_;
    std::uint64_t named_ = 0;
};

}  // namespace keel
