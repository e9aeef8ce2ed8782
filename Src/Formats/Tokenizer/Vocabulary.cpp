#include "Formats/Tokenizer/Vocabulary.h"

#include <bit>
#include <functional>

#include "Formats/Tokenizer/ByteSpelling.h"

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
        insert(token, id);
    }
}

Vocabulary::Vocabulary(std::span<const std::string_view> tokens)
    : extents_(tokens.size()), slots_(std::bit_ceil(2 * tokens.size() + 1)), size_(tokens.size()) {
    for (TokenId id = 0; const std::string_view token : tokens) insert(token, id++);
}

void Vocabulary::insert(std::string_view token, TokenId id) {
    extents_[id] = {static_cast<std::uint32_t>(text_.size()), static_cast<std::uint32_t>(token.size())};
    text_ += token;
    const std::uint64_t hash = hashOf(token);
    slots_[slotOf(token, hash)] = {static_cast<std::uint32_t>(hash >> 32), id};
}

std::size_t Vocabulary::slotOf(std::string_view token, std::uint64_t hash) const noexcept {
    const std::size_t mask = slots_.size() - 1;
    for (std::size_t slot = hash & mask;; slot = (slot + 1) & mask) {
        const auto [otherHash, id] = slots_[slot];
        if (id < 0 || (otherHash == hash >> 32 && this->token(id) == token)) return slot;
    }
}

std::optional<TokenId> Vocabulary::find(std::string_view token) const noexcept {
    const TokenId id = slots_[slotOf(token, hashOf(token))].id;
    return id >= 0 ? std::optional{id} : std::nullopt;
}

std::optional<std::string_view> Vocabulary::token(TokenId id) const noexcept {
    if (id < 0 || id >= idLimit() || extents_[id].offset == unused) return std::nullopt;
    return std::string_view{text_.data() + extents_[id].offset, extents_[id].length};
}

std::array<TokenId, 256> findByteTokens(const Vocabulary& vocabulary, const JsonValue& settings) {
    std::array<TokenId, 256> ids{};
    const bool fallsBack = settings.optional("byte_fallback").boolean(false);
    for (std::size_t byte = 0; byte < ids.size(); ++byte) {
        ids[byte] = fallsBack ? vocabulary.find(byteToken(static_cast<char>(byte))).value_or(-1) : -1;
    }
    return ids;
}

}  // namespace keel::formats
