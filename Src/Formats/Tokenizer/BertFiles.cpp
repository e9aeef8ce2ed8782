#include "Formats/Tokenizer/BertFiles.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Support/File.h"
#include "Formats/Tokenizer/Vocabulary.h"

import Keel.Formats;

namespace keel::formats {
namespace {

using Value = nlohmann::json;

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
Value readLines(const std::filesystem::path& path) {
    const std::string text = readTextFile(path);
    refusePlaceholder(path, text);
    Value ids = Value::object();
    TokenId id = 0;
    for (std::string_view rest = text; !rest.empty(); ++id) {
        std::string_view line = rest.substr(0, rest.find('\n'));
        rest.remove_prefix(std::min(line.size() + 1, rest.size()));
        if (line.ends_with('\r')) line.remove_suffix(1);
        ids[std::string{line}] = id;
    }
    return ids;
}

/// A token is named by a string, or by an object that also has its flags.
Value describeToken(const Json& token, bool special) {
    if (!token.isObject()) return {{"content", token.text()}, {"special", special}};
    Value described{{"content", token["content"].text()}, {"special", special}};
    for (const char* const flag : {"normalized", "single_word", "lstrip", "rstrip"}) {
        if (token[flag].exists()) described[flag] = token[flag].boolean();
    }
    return described;
}

/// Gathers the added tokens, and numbers those that the vocabulary lacks.
class AddedList {
public:
    explicit AddedList(const Value& vocabulary)
        : vocabulary_(vocabulary), nextFree_(static_cast<TokenId>(vocabulary.size())) {}

    /// Gives the token's id. The first mention of a token sets its flags, but any mention can make it special.
    TokenId add(const Value& token) {
        const auto content = token["content"].get<std::string>();
        const auto [index, isNew] = indices_.try_emplace(content, tokens_.size());
        if (isNew) {
            tokens_.push_back(token);
            tokens_.back()["id"] = vocabulary_.contains(content) ? vocabulary_[content].get<TokenId>() : nextFree_++;
        }
        Value& entry = tokens_[index->second];
        if (token["special"].get<bool>()) entry["special"] = true;
        return entry["id"].get<TokenId>();
    }

    const Value& tokens() const noexcept { return tokens_; }

private:
    const Value& vocabulary_;
    TokenId nextFree_;
    Value tokens_ = Value::array();
    std::map<std::string, std::size_t> indices_;
};

/// Adds the tokens that the folder lists with their ids.
void addNumbered(const std::filesystem::path& folder, const Json& byId, AddedList& added) {
    std::multimap<TokenId, std::pair<Value, Json>> listed;
    if (byId.exists()) {
        for (const auto& [key, token] : byId.members()) {
            TokenId id = 0;
            const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
            if (error != std::errc{} || end != key.data() + key.size()) token.fail("has a key that is not an id");
            listed.emplace(id, std::pair{describeToken(token, token["special"].boolean(false)), token});
        }
    } else {
        for (const auto& [content, id] : Json::readIfListed(folder / "added_tokens.json").members()) {
            listed.emplace(readTokenId(id), std::pair{Value{{"content", content}, {"special", false}}, id});
        }
    }
    for (const auto& [id, entry] : listed) {
        if (const TokenId given = added.add(entry.first); given != id) {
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
    const Value vocabulary = readLines(path);

    // A configuration that lists its added tokens has replaced the two older files.
    const Json byId = config["added_tokens_decoder"];
    const Json names = byId.exists() ? config : Json::readIfListed(folder / "special_tokens_map.json");
    AddedList added{vocabulary};
    addNumbered(folder, byId, added);

    // Gives the token and its id.
    const auto addSpecial = [&](const char* key, const char* usual) -> Value {
        const Json named = names[key].orElse(config[key]);
        if (named.exists() ? !named.isTruthy() : usual == nullptr) return nullptr;
        const Value token = named.exists() ? describeToken(named, true) : Value{{"content", usual}, {"special", true}};
        return Value::array({token["content"], added.add(token)});
    };
    const auto addNeeded = [&](const char* key, const char* usual) {
        Value token = addSpecial(key, usual);
        if (token.is_null()) names[key].orElse(config[key]).expected("a token");
        if (!vocabulary.contains(token[0].get<std::string>())) {
            fail(path, "lacks " + quote(token[0].get<std::string>()) + ", the " + key);
        }
        return token;
    };
    addSpecial("bos_token", nullptr);
    addSpecial("eos_token", nullptr);
    const Value unknown = addNeeded("unk_token", "[UNK]");
    const Value separator = addNeeded("sep_token", "[SEP]");
    addSpecial("pad_token", "[PAD]");
    const Value start = addNeeded("cls_token", "[CLS]");
    addSpecial("mask_token", "[MASK]");
    for (const char* const key : {"additional_special_tokens", "extra_special_tokens"}) {
        const Json more = names[key].orElse(config[key]);
        if (more.isObject()) {
            for (const auto& [name, token] : more.members()) added.add(describeToken(token, true));
        } else if (more.isTruthy()) {
            for (const Json& token : more.elements()) added.add(describeToken(token, true));
        }
    }

    const bool lowercases = config.optional("do_lower_case").boolean(true);
    const Value description{
        {"added_tokens", added.tokens()},
        {"normalizer",
         {{"type", "BertNormalizer"},
          {"clean_text", true},
          {"handle_chinese_chars", config.optional("tokenize_chinese_chars").boolean(true)},
          {"strip_accents", config.optional("strip_accents").boolean(lowercases)},
          {"lowercase", lowercases}}},
        {"pre_tokenizer", {{"type", "BertPreTokenizer"}}},
        {"model",
         {{"type", "WordPiece"},
          {"vocab", vocabulary},
          {"unk_token", unknown[0]},
          {"continuing_subword_prefix", "##"},
          {"max_input_chars_per_word", 100}}},
        {"post_processor", {{"type", "BertProcessing"}, {"cls", start}, {"sep", separator}}},
        {"decoder", {{"type", "WordPiece"}, {"prefix", "##"}, {"cleanup", true}}},
    };
    return Json::parseStrictly(description.dump(), path);
}

}  // namespace keel::formats
