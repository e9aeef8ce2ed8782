module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "Common/Require.h"
#include "Formats/AdapterFolder.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"
#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/Quotes.h"
#include "Formats/Tokenizer/TokenizerParts.h"
#include "Formats/Tokenizer/Unicode.h"
#include "Formats/TokenizerFolder/TokenizerFolder.h"

module Keel.Formats;

namespace keel {
namespace {

using namespace formats;

TokenizerParts readParts(const std::filesystem::path& folderOrFile) {
    return isFolder(folderOrFile) ? readTokenizerFolder(folderOrFile) : TokenizerParts{readJson(folderOrFile)};
}

/// The tokens as they appear in text that is lowercased before it is normalized.
std::vector<AddedToken> lowercased(std::vector<AddedToken> tokens, const Normalizer& normalize) {
    for (AddedToken& token : tokens) {
        if (token.normalized) token.text = normalize(lowercaseCharacters(token.content));
    }
    return tokens;
}

void requireUtf8(std::string_view text, std::string_view name) {
    if (const auto offset = findInvalidUtf8(text)) {
        throw std::invalid_argument(std::string{name} + " is not valid UTF-8 at byte " + std::to_string(*offset));
    }
}

/// An adapter's base model need not be at hand unless the tokenizer is its.
std::filesystem::path ownOrBase(const std::filesystem::path& path) {
    return formats::hasAdapter(path) && !formats::hasTokenizer(path) ? ModelFiles{path}.tokenizer() : path;
}

}  // namespace

struct Tokenizer::Stages : TokenizerParts {
    explicit Stages(TokenizerParts parts)
        : TokenizerParts(std::move(parts)),
          added(addedList.tokens(normalize)),
          rawTokens(added, false),
          normalizedTokens(added, true),
          lowercasedTokens(lowercased(added, normalize), true),
          size(vocabulary().idLimit()) {
        for (const AddedToken& token : added) {
            addedById[token.id] = &token;
            size = std::max(size, token.id + 1);
        }
    }

    /// The tokens of one text, with nothing around them.
    std::vector<TokenId> encode(std::string_view text, const EncodeOptions& options,
                                const Quotes& quotes = Quotes{}) const {
        const AddedTokenFinder& laterTokens = options.lowercase ? lowercasedTokens : normalizedTokens;
        const bool matchSpecial = options.matchSpecialTokens && matchesSpecialTokens;
        const auto countsRaw = [&](std::string_view part) { return matchSpecial && !quotes.overlap(part); };
        std::vector<TokenId> ids;
        rawTokens.split(text, countsRaw, ids, [&](std::string_view raw) {
            const std::string normalized = options.lowercase ? normalize(lowercaseCharacters(raw)) : normalize(raw);
            std::optional<Quotes> moved;
            const auto counts = [&](std::string_view part) {
                if (!matchSpecial || !quotes.overlap(raw)) return matchSpecial;
                if (!moved) moved = quotes.traced(raw, normalized, normalize);
                return !moved->overlap(part.substr(std::min(prefixBytes(normalize), part.size() - 1)));
            };
            laterTokens.split(normalized, counts, ids, [&](std::string_view plain) {
                const Pieces pieces =
                    preTokenize(plain, raw.data() == text.data() && plain.data() == normalized.data());
                std::visit([&](const auto& kind) { kind.encode(pieces, ids); }, model);
            });
        });
        return ids;
    }

    void decode(TokenId id, DecodeOptions options, Decoder::State state, std::string& text) const {
        if (const auto found = addedById.find(id); found != addedById.end()) {
            const AddedToken& token = *found->second;
            if (!token.special || !options.skipSpecialTokens) decoder.push(token.text, state, text);
        } else if (const auto token = vocabulary().token(id)) {
            decoder.push(*token, state, text);
        }
    }

    std::vector<AddedToken> added;
    AddedTokenFinder rawTokens;
    AddedTokenFinder normalizedTokens;
    AddedTokenFinder lowercasedTokens;
    std::unordered_map<TokenId, const AddedToken*> addedById;
    TokenId size;
};

Tokenizer::Tokenizer(const std::filesystem::path& folderOrFile)
    : stages_(std::make_shared<Stages>(readParts(ownOrBase(folderOrFile)))) {}

std::vector<std::int32_t> Tokenizer::encode(std::string_view text, EncodeOptions options) const {
    requireUtf8(text, "the text");
    const std::vector<TokenId> ids = stages_->encode(text, options);
    return stages_->postProcessor.single().fill(ids, {}, options.addSpecialTokens, options.truncateTo);
}

std::vector<std::int32_t> Tokenizer::encodeQuoting(std::string_view text, std::span<const TextRange> quoted) const {
    requireUtf8(text, "the text");
    const auto isEdge = [&](std::size_t at) { return at == text.size() || (text[at] & 0xC0) != 0x80; };
    std::vector<std::string_view> parts;
    std::size_t reached = 0;
    for (const auto [begin, end] : quoted) {
        require(reached <= begin && begin <= end && end <= text.size() && isEdge(begin) && isEdge(end),
                "expected quoted ranges in order, of whole characters among the text's {} bytes; found {} to {}",
                text.size(), begin, end);
        if (begin < end) parts.push_back(text.substr(begin, end - begin));
        reached = end;
    }
    return stages_->encode(text, {}, Quotes{std::move(parts)});
}

Encoding Tokenizer::encodePair(std::string_view first, std::string_view second, EncodeOptions options) const {
    requireUtf8(first, "the first text");
    requireUtf8(second, "the second text");
    Encoding pair;
    pair.ids = stages_->postProcessor.pair().fill(stages_->encode(first, options), stages_->encode(second, options),
                                                  options.addSpecialTokens, options.truncateTo, &pair.segments);
    return pair;
}

std::string Tokenizer::decode(std::span<const std::int32_t> ids, DecodeOptions options) const {
    StreamingDecoder decoder{*this, options};
    std::string text;
    for (const TokenId id : ids) text += decoder.push(id);
    text += decoder.finish();
    return text;
}

std::int64_t Tokenizer::size() const noexcept {
    return stages_->size;
}

std::optional<std::int32_t> Tokenizer::find(std::string_view token) const {
    const auto added = stages_->addedList.find(token);
    return added ? added : stages_->vocabulary().find(token);
}

bool Tokenizer::isSpecial(std::int32_t id) const noexcept {
    const auto found = stages_->addedById.find(id);
    return found != stages_->addedById.end() && found->second->special;
}

std::string Tokenizer::bytesOf(std::int32_t id) const {
    const auto added = stages_->addedById.find(id);
    if (added != stages_->addedById.end()) return stages_->decoder.bytesOf(added->second->text);
    const auto token = stages_->vocabulary().token(id);
    return token ? stages_->decoder.bytesOf(*token) : std::string{};
}

StreamingDecoder::StreamingDecoder(Tokenizer tokenizer, DecodeOptions options)
    : tokenizer_(std::move(tokenizer)), options_(options), started_(options.continues) {}

std::string StreamingDecoder::push(std::int32_t id) {
    std::string text;
    tokenizer_.stages_->decode(id, options_, {pending_, started_}, text);
    return text;
}

std::string StreamingDecoder::finish() {
    std::string text;
    tokenizer_.stages_->decoder.settle({pending_, started_}, text);
    started_ = options_.continues;
    return text;
}

}  // namespace keel
