#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "Formats/Support/Json.h"

namespace keel::formats {

using TokenId = std::int32_t;

TokenId readTokenId(const Json& id);

/// The tokens that a model knows, as its file spells them.
class Vocabulary {
public:
    /// From an object that maps each token to an id of its own.
    explicit Vocabulary(const Json& ids);

    std::optional<TokenId> find(std::string_view token) const;
    std::size_t size() const noexcept { return ids_.size(); }

    /// Pairs of a token and its id, in no order.
    auto begin() const noexcept { return ids_.begin(); }
    auto end() const noexcept { return ids_.end(); }

private:
    struct Hash : std::hash<std::string_view> {
        using is_transparent = void;  // NOLINT(readability-identifier-naming): the standard's name.
    };

    std::unordered_map<std::string, TokenId, Hash, std::equal_to<>> ids_;
};

}  // namespace keel::formats
