#include "Formats/Tokenizer/Vocabulary.h"

#include <vector>

namespace keel::formats {
namespace {

constexpr TokenId idLimit = 1 << 24;  // Tables are indexed by id.

}  // namespace

TokenId readTokenId(const Json& id) {
    return static_cast<TokenId>(id.integer(0, idLimit - 1));
}

Vocabulary::Vocabulary(const Json& ids) {
    const auto members = ids.members();
    ids_.reserve(members.size());
    std::vector<bool> taken(idLimit);
    for (const auto& [token, value] : members) {
        const TokenId id = readTokenId(value);
        if (taken[id]) value.expected("an id that no other token has");
        taken[id] = true;
        ids_.emplace(token, id);
    }
}

std::optional<TokenId> Vocabulary::find(std::string_view token) const {
    const auto entry = ids_.find(token);
    return entry == ids_.end() ? std::nullopt : std::optional{entry->second};
}

}  // namespace keel::formats
