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
#include "Formats/Tokenizer/Tokens.h"
#include "Formats/Tokenizer/Traced.h"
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
        if (token.normalized) token.text = normalize(lowercaseCharacters({token.content}).text);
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

    /// The tokens of one text, with nothing around them. They have places if `isTraced`.
    Tokens findTokens(std::string_view text, const EncodeOptions& options, const Quotes& quotes, bool isTraced) const {
        const AddedTokenFinder& laterTokens = options.lowercase ? lowercasedTokens : normalizedTokens;
        const bool matchSpecial = options.matchSpecialTokens && matchesSpecialTokens;
        const auto countsRaw = [&](std::string_view part) { return matchSpecial && !quotes.overlap(part); };
        const std::vector<Origin> origins = isTraced ? ownOrigins(text) : std::vector<Origin>{};
        Tokens tokens{vocabulary()};
        rawTokens.split({text, isTraced ? origins.data() : nullptr}, countsRaw, tokens, [&](TracedView raw) {
            const TracedText normalized =
                options.lowercase ? normalize(lowercaseCharacters(raw).view()) : normalize(raw);
            std::optional<Quotes> moved;
            const auto counts = [&](std::string_view part) {
                if (!matchSpecial || !quotes.overlap(raw.text)) return matchSpecial;
                if (!moved) moved = quotes.traced(raw.text, normalized.text, normalize);
                return !moved->overlap(part.substr(std::min(prefixBytes(normalize), part.size() - 1)));
            };
            laterTokens.split(normalized.view(), counts, tokens, [&](TracedView plain) {
                const bool startsInput = raw.text.data() == text.data() && plain.text.data() == normalized.text.data();
                const Pieces pieces = preTokenize(plain, startsInput);
                std::visit([&](const auto& kind) { kind.encode(pieces, tokens); }, model);
            });
        });
        return tokens;
    }

    std::vector<TokenId> encode(std::string_view text, const EncodeOptions& options,
                                const Quotes& quotes = Quotes{}) const {
        return findTokens(text, options, quotes, preTokenize.needsOrigins()).ids;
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

std::vector<PlacedToken> Tokenizer::encodeWithOffsets(std::string_view text, EncodeOptions options) const {
    using enum Template::Kind;
    requireUtf8(text, "the text");
    Tokens found = stages_->findTokens(text, options, Quotes{}, true);
    stages_->postProcessor.trim(found.places, text);

    const Template& frame = stages_->postProcessor.single();
    const std::vector<TokenId> ids = frame.fill(found.ids, {}, options.addSpecialTokens, options.truncateTo);
    const std::size_t first = options.addSpecialTokens ? frame.find(FirstText) : 0;
    const std::size_t kept = ids.size() - (options.addSpecialTokens ? frame.count(Special) : 0);
    std::vector<PlacedToken> tokens(ids.size());
    for (std::size_t i = 0; i < ids.size(); ++i) tokens[i].id = ids[i];
    for (std::size_t i = 0; i < kept; ++i) {
        const Place& place = found.places[i];
        tokens[first + i].range = {place.origin.begin, place.origin.end};
        tokens[first + i].word = place.word;
    }
    return tokens;
}

std::vector<std::int32_t> Tokenizer::encodeQuoting(std::string_view text, std::span<const TextRange> quoted) const {
    requireUtf8(text, "the text");
    const auto isEdge = [&](std::size_t at) { return at == text.size() || startsCharacter(text[at]); };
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
