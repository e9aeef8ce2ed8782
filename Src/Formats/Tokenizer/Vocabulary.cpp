#include "Formats/Tokenizer/Vocabulary.h"

#include <bit>
#include <functional>

namespace keel::formats {
namespace {

std::uint64_t hashOf(std::string_view token) {
    return std::hash<std::string_view>{}(token);
}

}  // namespace

TokenId readTokenId(const JsonValue& id) {
    return static_cast<TokenId>(id.integer(0, (1 << 24) - 1));  // Tables are indexed by id.
}

Vocabulary::Vocabulary(const JsonValue& ids) {
    const auto members = ids.members();
    size_ = members.size();
    slots_.resize(std::bit_ceil(2 * size_ + 1));
    for (const auto& [token, value] : members) {
        const TokenId id = readTokenId(value);
        if (id >= idLimit()) extents_.resize(id + 1);
        if (extents_[id].offset != unused) value.expected("an id that no other token has");
        if (text_.size() + token.size() >= unused) ids.fail("holds 4 GiB of text or more");
        extents_[id] = {static_cast<std::uint32_t>(text_.size()), static_cast<std::uint32_t>(token.size())};
        text_ += token;

        const std::uint64_t hash = hashOf(token);
        const std::size_t mask = slots_.size() - 1;
        std::size_t slot = hash & mask;
        while (slots_[slot].id >= 0) slot = (slot + 1) & mask;
        slots_[slot] = {static_cast<std::uint32_t>(hash >> 32), id};
    }
}

std::optional<TokenId> Vocabulary::find(std::string_view token) const noexcept {
    const std::uint64_t hash = hashOf(token);
    const std::size_t mask = slots_.size() - 1;
    for (std::size_t slot = hash & mask; slots_[slot].id >= 0; slot = (slot + 1) & mask) {
        if (slots_[slot].hash == hash >> 32 && this->token(slots_[slot].id) == token) return slots_[slot].id;
    }
    return std::nullopt;
}

std::optional<std::string_view> Vocabulary::token(TokenId id) const noexcept {
    if (id < 0 || id >= idLimit() || extents_[id].offset == unused) return std::nullopt;
    return std::string_view{text_.data() + extents_[id].offset, extents_[id].length};
}

}  // namespace keel::formats
