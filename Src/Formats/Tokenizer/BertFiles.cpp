#include "Formats/Tokenizer/BertFiles.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "Formats/Support/File.h"
#include "Formats/Support/JsonText.h"
#include "Formats/Support/Text.h"
#include "Formats/Tokenizer/Vocabulary.h"
#include "Substitutes/Formatted.h"

namespace keel::formats {
namespace {

using Ids = std::unordered_map<std::string, TokenId>;

void requireBertRules(const Json& config) {
    constexpr std::array alike{"BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "MobileBertTokenizer"};
    std::string_view name = config.optional("tokenizer_class").text(alike[0]);
    if (name.ends_with("Fast")) name.remove_suffix(4);
    if (std::find(alike.begin(), alike.end(), name) == alike.end()) {
        config["tokenizer_class"].refuse("without a tokenizer.json it has BertTokenizer");
    }
    if (!config.optional("do_basic_tokenize").boolean(true)) config["do_basic_tokenize"].refuse();
    if (config["never_split"].isTruthy()) config["never_split"].refuse();
}

/// A token's id is its line. Of two equal lines the later one counts.
Ids readLines(const std::filesystem::path& path) {
    const std::string text = readText(path, maxDescriptionBytes);
    refusePlaceholder(path, text);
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
    std::string flags{};  ///< As members of a JSON object, each after a comma.
    TokenId id = 0;
};

/// A token is named by a string, or by an object that also has its flags.
Token readToken(const Json& named, bool special) {
    Token token{std::string{(named.isObject() ? named["content"] : named).text()}, special};
    if (!named.isObject()) return token;
    for (const char* const flag : {"normalized", "single_word", "lstrip", "rstrip"}) {
        if (named[flag].exists()) token.flags += formatted(R"(,"{}":{})", flag, named[flag].boolean());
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

    std::string describe() const {
        return jsonList(tokens_, [](const Token& token) {
            return formatted(R"({{"id":{},"content":{},"special":{}{}}})", token.id, jsonString(token.content),
                             token.special, token.flags);
        });
    }

private:
    const Ids& vocabulary_;
    TokenId nextFree_;
    std::vector<Token> tokens_;
    std::map<std::string, std::size_t> indices_;
};

/// Adds the tokens that the folder lists with their ids.
void addNumbered(const std::filesystem::path& folder, const Json& byId, AddedList& added) {
    std::multimap<TokenId, std::pair<Token, Json>> listed;
    if (byId.exists()) {
        for (const auto& [key, token] : byId.members()) {
            TokenId id = 0;
            const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
            if (error != std::errc{} || end != key.data() + key.size()) token.fail("has a key that is not an id");
            listed.emplace(id, std::pair{readToken(token, token["special"].boolean(false)), token});
        }
    } else {
        for (const auto& [content, id] : Json::readIfListed(folder / "added_tokens.json").members()) {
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

Json describeBertFiles(const std::filesystem::path& folder) {
    const Json config = Json::readIfListed(folder / "tokenizer_config.json");
    requireBertRules(config);
    const std::filesystem::path path = folder / "vocab.txt";
    const Ids vocabulary = readLines(path);

    // A configuration that lists its added tokens has replaced the two older files.
    const Json byId = config["added_tokens_decoder"];
    const Json names = byId.exists() ? config : Json::readIfListed(folder / "special_tokens_map.json");
    AddedList added{vocabulary};
    addNumbered(folder, byId, added);

    const auto addSpecial = [&](const char* key, const char* usual) -> std::optional<Token> {
        const Json named = names[key].orElse(config[key]);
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
        const Json more = names[key].orElse(config[key]);
        if (more.isObject()) {
            for (const auto& [name, token] : more.members()) added.add(readToken(token, true));
        } else if (more.isTruthy()) {
            for (const Json& token : more.elements()) added.add(readToken(token, true));
        }
    }

    const bool lowercases = config.optional("do_lower_case").boolean(true);
    const std::string ids = jsonObject(vocabulary, [](TokenId id) { return std::to_string(id); });
    const std::string description = formatted(
        R"({{"added_tokens": {},
             "normalizer": {{"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": {},
                             "strip_accents": {}, "lowercase": {}}},
             "pre_tokenizer": {{"type": "BertPreTokenizer"}},
             "model": {{"type": "WordPiece", "vocab": {}, "unk_token": {}, "continuing_subword_prefix": "##",
                        "max_input_chars_per_word": 100}},
             "post_processor": {{"type": "BertProcessing", "cls": [{}, {}], "sep": [{}, {}]}},
             "decoder": {{"type": "WordPiece", "prefix": "##", "cleanup": true}}}})",
        added.describe(), config.optional("tokenize_chinese_chars").boolean(true),
        config.optional("strip_accents").boolean(lowercases), lowercases, ids, jsonString(unknown.content),
        jsonString(start.content), start.id, jsonString(separator.content), separator.id);
    return Json::parseStrictly(description, path);
}

}  // namespace keel::formats
