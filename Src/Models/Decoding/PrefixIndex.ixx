module;

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

module Keel.Models:PrefixIndex;

import Keel.Operations;

namespace keel {

/// Nothing is shared from one to another.
struct Scope {
    std::string name;
    bool isLong = false;  ///< LongRoPE gives a long sequence other keys than a short one that starts alike.

    auto operator<=>(const Scope&) const = default;
};

/// Names a text of whole pages within a scope. No name is given twice.
enum class PrefixId : std::uint64_t {};

/// A trie of pages of tokens. It compares the tokens themselves, so there is no hash to collide.
class PrefixIndex {
public:
    /// The names of the text's first page, of its first two, and so on for as long as they are known.
    std::vector<PrefixId> find(const Scope& scope, std::span<const std::int32_t> text) const;
    /// The name of the prefix that is one page longer than those in `known`, which are the text's.
    PrefixId add(const Scope& scope, std::span<const std::int32_t> text, std::span<const PrefixId> known);
    /// Whether a longer prefix starts with this one.
    bool goesOn(PrefixId prefix) const;
    /// Longer prefixes that start with this one can no longer be found.
    void erase(PrefixId prefix);

private:
    struct Edge {
        PrefixId parent{};
        std::array<std::int32_t, cachePageTokens> tokens{};
        Scope scope;  ///< Only of a first page.

        auto operator<=>(const Edge&) const = default;
    };

    static Edge edgeAfter(const Scope& scope, std::span<const std::int32_t> text, std::span<const PrefixId> known);

    std::map<Edge, PrefixId> children_;
    std::unordered_map<PrefixId, std::map<Edge, PrefixId>::iterator> edgeTo_;
    std::uint64_t named_ = 0;
};

}  // namespace keel
