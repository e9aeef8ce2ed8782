module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Formats/Support/File.h"
#include "Formats/Support/Json.h"
#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/AddedTokens.h"
#include "Formats/Tokenizer/BytePairModel.h"
#include "Formats/Tokenizer/ByteSpelling.h"
#include "Formats/Tokenizer/Normalizer.h"
#include "Formats/Tokenizer/PostProcessor.h"
#include "Formats/Tokenizer/PreTokenizer.h"

module Keel.Formats;

namespace keel {
namespace {

using namespace formats;

std::filesystem::path findTokenizer(const std::filesystem::path& folder) {
    std::filesystem::path path = folder / "tokenizer.json";
    if (isListed(path)) return path;
    for (const std::string older : {"tokenizer.model", "vocab.json", "vocab.txt"}) {
        if (isListed(folder / older)) {
            fail(folder, "has " + older + " but no tokenizer.json; save_pretrained in transformers writes one");
        }
    }
    fail(folder, "has no tokenizer.json");
}

void requireByteLevel(const Json& decoder) {
    if (decoder["type"].text("") == "Sequence") {
        const std::vector<Json> steps = decoder["decoders"].elements();
        std::ranges::for_each(steps, requireByteLevel);
        if (steps.size() != 1) decoder["decoders"].refuse("it takes exactly one");
    } else if (decoder["type"].text("") != "ByteLevel") {
        decoder["type"].refuse("it has ByteLevel");
    }
}

}  // namespace

/// The stages of a tokenizer.json. Each reads its own part of the file, and refuses what it does not know.
struct Tokenizer::Pipeline {
    struct Decoded {
        std::string bytes;
        bool special = false;
    };

    explicit Pipeline(const Json& json)
        : model(json["model"]),
          normalize(json.optional("normalizer")),
          preTokenize(json.optional("pre_tokenizer")),
          postProcessor(json.optional("post_processor")),
          added(readAddedTokens(json.optional("added_tokens"), model.vocabulary(), normalize)),
          rawTokens(added, false),
          normalizedTokens(added, true) {
        requireByteLevel(json.optional("decoder"));
        for (const auto& [token, id] : model.vocabulary()) define(id, token, false);
        for (const AddedToken& token : added) define(token.id, token.text, token.special);
    }

    void define(TokenId id, std::string_view token, bool special) {
        decoded.resize(std::max(decoded.size(), static_cast<std::size_t>(id) + 1));
        decoded[id] = {unspellBytes(token), special};
    }

    void encode(std::string_view text, bool matchSpecial, std::vector<TokenId>& ids) const {
        rawTokens.split(text, matchSpecial, ids, [&](std::string_view raw) {
            normalizedTokens.split(normalize(raw), matchSpecial, ids,
                                   [&](std::string_view plain) { model.encode(preTokenize(plain), ids); });
        });
    }

    std::string_view bytesOf(TokenId id, DecodeOptions options) const {
        if (id < 0 || id >= std::ssize(decoded) || (decoded[id].special && options.skipSpecialTokens)) return {};
        return decoded[id].bytes;
    }

    BytePairModel model;
    Normalizer normalize;
    PreTokenizer preTokenize;
    PostProcessor postProcessor;
    std::vector<AddedToken> added;
    AddedTokenFinder rawTokens;
    AddedTokenFinder normalizedTokens;
    std::vector<Decoded> decoded;  ///< By id.
};

Tokenizer::Tokenizer(const std::filesystem::path& folderOrFile)
    : pipeline_(
          std::make_shared<Pipeline>(Json::read(isFolder(folderOrFile) ? findTokenizer(folderOrFile) : folderOrFile))) {
}

std::vector<std::int32_t> Tokenizer::encode(std::string_view text, EncodeOptions options) const {
    if (const auto offset = findInvalidUtf8(text)) {
        throw std::invalid_argument("the text is not valid UTF-8 at byte " + std::to_string(*offset));
    }
    const PostProcessor& around = pipeline_->postProcessor;
    std::vector<TokenId> ids;
    if (options.addSpecialTokens) ids = around.before;
    pipeline_->encode(text, options.matchSpecialTokens, ids);
    if (options.addSpecialTokens) ids.insert(ids.end(), around.after.begin(), around.after.end());
    return ids;
}

std::string Tokenizer::decode(std::span<const std::int32_t> ids, DecodeOptions options) const {
    std::string bytes;
    for (const TokenId id : ids) bytes += pipeline_->bytesOf(id, options);
    return repairUtf8(bytes);
}

std::int64_t Tokenizer::size() const noexcept {
    return std::ssize(pipeline_->decoded);
}

StreamingDecoder::StreamingDecoder(Tokenizer tokenizer, DecodeOptions options)
    : tokenizer_(std::move(tokenizer)), options_(options) {}

std::string StreamingDecoder::push(std::int32_t id) {
    pending_ += tokenizer_.pipeline_->bytesOf(id, options_);
    const std::size_t settled = pending_.size() - unfinishedUtf8(pending_);
    std::string text = repairUtf8(std::string_view{pending_}.substr(0, settled));
    pending_.erase(0, settled);
    return text;
}

std::string StreamingDecoder::finish() {
    return repairUtf8(std::exchange(pending_, {}));
}

}  // namespace keel
