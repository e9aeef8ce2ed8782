#include "Formats/Tokenizer/BertFiles.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "Formats/Support/File.h"
#include "Formats/Support/JsonDocument.h"
#include "Formats/Support/JsonFile.h"
#include "Formats/Support/Text.h"
#include "Formats/Tokenizer/Vocabulary.h"

namespace keel::formats {
namespace {

using Ids = std::unordered_map<std::string, TokenId>;

void requireBertRules(const JsonValue& config) {
    constexpr std::array alike{"BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "MobileBertTokenizer"};
    std::string_view name = config.optional("tokenizer_class").text(alike[0]);
    if (name.ends_with("Fast")) name.remove_suffix(4);
    if (std::find(alike.begin(), alike.end(), name) == alike.end()) {
        config["tokenizer_class"].unsupported("without a tokenizer.json it has BertTokenizer");
    }
    if (!config.optional("do_basic_tokenize").boolean(true)) config["do_basic_tokenize"].unsupported();
    if (config["never_split"].isTruthy()) config["never_split"].unsupported();
}

/// A token's id is its line. Of two equal lines the later one counts.
Ids readLines(const std::filesystem::path& path) {
    const std::string text = readText(path, maxDescriptionBytes);
    requireRealFile(path, text);
    Ids ids;
    TokenId id = 0;
    for (std::string_view rest = text; !rest.empty(); ++id) {
        std::string_view line = rest.substr(0, rest.find('\n'));
        rest.remove_prefix(std::min(line.size() + 1, rest.size()));
        if (line.ends_with('\r')) line.remove_suffix(1);
        ids[std::string{line}] = id;
    }
    return ids;
}

struct Token {
    std::string content;
    bool special = false;
    std::map<std::string, bool> flags{};
    TokenId id = 0;
};

/// A token is named by a string, or by an object that also has its flags.
Token readToken(const JsonValue& named, bool special) {
    Token token{std::string{(named.isObject() ? named["content"] : named).text()}, special};
    if (!named.isObject()) return token;
    for (const char* const flag : {"normalized", "single_word", "lstrip", "rstrip"}) {
        if (named[flag].exists()) token.flags[flag] = named[flag].boolean();
    }
    return token;
}

/// Gathers the added tokens, and numbers those that the vocabulary lacks.
class AddedList {
public:
    explicit AddedList(const Ids& vocabulary)
        : vocabulary_(vocabulary), nextFree_(static_cast<TokenId>(vocabulary.size())) {}

    /// Gives the token with its id. The first mention of a token sets its flags, but any mention can make it special.
    Token add(const Token& token) {
        const auto [index, isNew] = indices_.try_emplace(token.content, tokens_.size());
        if (isNew) {
            tokens_.push_back(token);
            tokens_.back().id = vocabulary_.contains(token.content) ? vocabulary_.at(token.content) : nextFree_++;
        }
        Token& entry = tokens_[index->second];
        entry.special |= token.special;
        return entry;
    }

    void describeIn(nlohmann::json& list) const {
        for (const Token& token : tokens_) {
            list.emplace_back(token.flags)
                .update({{"id", token.id}, {"content", token.content}, {"special", token.special}});
        }
    }

private:
    const Ids& vocabulary_;
    TokenId nextFree_;
    std::vector<Token> tokens_;
    std::map<std::string, std::size_t> indices_;
};

/// Adds the tokens that the folder lists with their ids.
void addNumbered(const std::filesystem::path& folder, const JsonValue& byId, AddedList& added) {
    std::multimap<TokenId, std::pair<Token, JsonValue>> listed;
    if (byId.exists()) {
        for (const auto& [key, token] : byId.members()) {
            TokenId id = 0;
            const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
            if (error != std::errc{} || end != key.data() + key.size()) token.fail("has a key that is not an id");
            listed.emplace(id, std::pair{readToken(token, token["special"].boolean(false)), token});
        }
    } else {
        for (const auto& [content, id] : readJsonIfListed(folder / "added_tokens.json").members()) {
            listed.emplace(readTokenId(id), std::pair{Token{std::string{content}}, id});
        }
    }
    for (const auto& [id, entry] : listed) {
        if (const TokenId given = added.add(entry.first).id; given != id) {
            entry.second.fail("has the id " + std::to_string(id) + "; expected " + std::to_string(given) +
                              ", the id that transformers gives it");
        }
    }
}

}  // namespace

JsonValue describeBertFiles(const std::filesystem::path& folder) {
    const JsonValue config = readJsonIfListed(folder / "tokenizer_config.json");
    requireBertRules(config);
    const std::filesystem::path path = folder / "vocab.txt";
    const Ids vocabulary = readLines(path);

    // A configuration that lists its added tokens has replaced the two older files.
    const JsonValue byId = config["added_tokens_decoder"];
    const JsonValue names = byId.exists() ? config : readJsonIfListed(folder / "special_tokens_map.json");
    AddedList added{vocabulary};
    addNumbered(folder, byId, added);

    const auto addSpecial = [&](const char* key, const char* usual) -> std::optional<Token> {
        const JsonValue named = names[key].orElse(config[key]);
        if (named.exists() ? !named.isTruthy() : usual == nullptr) return std::nullopt;
        return added.add(named.exists() ? readToken(named, true) : Token{usual, true});
    };
    const auto addNeeded = [&](const char* key, const char* usual) {
        const std::optional<Token> token = addSpecial(key, usual);
        if (!token) names[key].orElse(config[key]).expected("a token");
        if (!vocabulary.contains(token->content)) fail(path, "lacks " + quote(token->content) + ", the " + key);
        return *token;
    };
    addSpecial("bos_token", nullptr);
    addSpecial("eos_token", nullptr);
    const Token unknown = addNeeded("unk_token", "[UNK]");
    const Token separator = addNeeded("sep_token", "[SEP]");
    addSpecial("pad_token", "[PAD]");
    const Token start = addNeeded("cls_token", "[CLS]");
    addSpecial("mask_token", "[MASK]");
    for (const char* const key : {"additional_special_tokens", "extra_special_tokens"}) {
        const JsonValue more = names[key].orElse(config[key]);
        if (more.isObject()) {
            for (const auto& [name, token] : more.members()) added.add(readToken(token, true));
        } else if (more.isTruthy()) {
            for (const JsonValue& token : more.elements()) added.add(readToken(token, true));
        }
    }

    const bool lowercases = config.optional("do_lower_case").boolean(true);
    const auto document = std::make_shared<JsonDocument>();
    document->origin = path;
    document->root = {
        {"added_tokens", nlohmann::json::array()},
        {"normalizer",
         {{"type", "BertNormalizer"},
          {"clean_text", true},
          {"handle_chinese_chars", config.optional("tokenize_chinese_chars").boolean(true)},
          {"strip_accents", config.optional("strip_accents").boolean(lowercases)},
          {"lowercase", lowercases}}},
        {"pre_tokenizer", {{"type", "BertPreTokenizer"}}},
        {"model",
         {{"type", "WordPiece"},
          {"unk_token", unknown.content},
          {"continuing_subword_prefix", "##"},
          {"max_input_chars_per_word", 100}}},
        {"post_processor",
         {{"type", "BertProcessing"}, {"cls", {start.content, start.id}}, {"sep", {separator.content, separator.id}}}},
        {"decoder", {{"type", "WordPiece"}, {"prefix", "##"}, {"cleanup", true}}}};
    document->root["model"]["vocab"] = vocabulary;
    added.describeIn(document->root["added_tokens"]);
    return JsonValue{document};
}

}  // namespace keel::formats
