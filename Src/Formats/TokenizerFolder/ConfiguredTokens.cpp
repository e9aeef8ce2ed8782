#include "Formats/TokenizerFolder/ConfiguredTokens.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <filesystem>
#include <set>
#include <system_error>
#include <utility>

#include "Formats/Support/JsonDocument.h"
#include "Formats/Support/JsonFile.h"

namespace keel::formats {
namespace {

using Members = std::vector<std::pair<std::string_view, JsonValue>>;

constexpr std::array<std::string_view, 7> usualRoles{"bos_token", "eos_token", "unk_token", "sep_token",
                                                     "pad_token", "cls_token", "mask_token"};

constexpr std::size_t mostRoles = 1024;  // They are searched one by one.

JsonValue readOlderNames(const FolderFiles& files) {
    const std::filesystem::path path = files.folder / "special_tokens_map.json";
    return files.config["added_tokens_decoder"].exists() ? parseJson("{}", path) : readJsonIfListed(path);
}

/// The tokens for the roles that no configuration mentions.
JsonValue defaultsOf(const FolderFiles& files, const TokenizerClass& kind,
                     const std::optional<SentencePieceFile>& pieces) {
    return makeJson(files.folder, [&](nlohmann::json& tokens) {
        tokens = nlohmann::json::parse(kind.defaultTokens);
        const JsonValue padding = files.tokenizer.optional("padding")["pad_token"];
        if (padding.exists()) tokens.emplace("pad_token", padding.text());
        if (!pieces || !kind.isGeneric()) return;
        if (pieces->start) tokens["bos_token"] = *pieces->start;
        if (pieces->end) tokens["eos_token"] = *pieces->end;
        if (pieces->unknown) tokens["unk_token"] = *pieces->unknown;
    });
}

/// The roles in a file that a model has made up, such as "image_token". Their order numbers the tokens that are new.
struct MadeUpRoles {
    MadeUpRoles(const JsonValue& file, const std::filesystem::path& path) {
        for (const auto& [key, value] : file.members()) {
            if (!key.ends_with("_token") || std::ranges::count(usualRoles, key) > 0) continue;
            if (value.isText()) strings.emplace_back(key, value);
            if (value.isObject() && value["content"].exists()) objects.emplace_back(key, value);
        }
        JsonValue group = file["extra_special_tokens"];
        if (!group.isObject()) group = file["additional_special_tokens"];
        if (!group.isObject() && strings.empty()) group = file["model_specific_special_tokens"];
        if (group.isObject()) grouped = group.members();

        if (strings.size() + objects.size() + grouped.size() < 2) return;
        KeyOrder order = readKeyOrder(path);
        for (Members* const roles : {&strings, &objects, &grouped}) {
            std::ranges::sort(*roles, {}, [&](const auto& role) { return order[std::string{role.first}]; });
        }
    }

    Members strings;  ///< Keys of the file whose token is a string.
    Members objects;  ///< Those whose token has flags.
    Members grouped;  ///< Keys of one object in the file.
};

TokenId readIdKey(std::string_view key, const JsonValue& token) {
    TokenId id = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
    if (error != std::errc{} || end != key.data() + key.size() || id < 0) token.fail("has a key that is not an id");
    return id;
}

}  // namespace

ConfiguredTokens::ConfiguredTokens(const FolderFiles& files, const TokenizerClass& kind,
                                   const std::optional<SentencePieceFile>& pieces)
    : kind_(kind), config_(files.config), older_(readOlderNames(files)), defaults_(defaultsOf(files, kind, pieces)) {
    readRoles(files);
    readExtras();
    readNumbered(files);
    if (pieces) readPieces(*pieces);
    addSentinels();
}

std::vector<std::string> ConfiguredTokens::sentinels() const {
    constexpr int usual = 100;
    constexpr int most = 1 << 16;
    if (kind_.frame != TokenizerClass::Frame::T5) return {};
    std::vector<std::string> tokens(config_["extra_ids"].integer(0, most, usual));
    for (std::size_t i = 0; i < tokens.size(); ++i) tokens[i] = "<extra_id_" + std::to_string(i) + ">";
    return tokens;
}

void ConfiguredTokens::addSentinels() {
    const auto isSentinel = [](const AddedToken& token) { return token.content.starts_with("<extra_id_"); };
    if (std::ranges::any_of(extras_, isSentinel)) return;
    for (std::string& content : sentinels()) extras_.push_back({.content = std::move(content), .special = true});
}

JsonValue ConfiguredTokens::setting(std::string_view role) const {
    return older_[role].orElse(config_[role]).orElse(defaults_[role]);
}

std::optional<std::string_view> ConfiguredTokens::find(std::string_view role) const {
    const auto found = std::ranges::find(roles_, role, &Role::name);
    return found != roles_.end() ? std::optional<std::string_view>{found->token.content} : std::nullopt;
}

std::string_view ConfiguredTokens::require(std::string_view role) const {
    const auto content = find(role);
    if (!content) setting(role).expected("a token");
    return *content;
}

bool ConfiguredTokens::hasRole(std::string_view content) const {
    return std::ranges::any_of(roles_, [&](const Role& role) { return role.token.content == content; });
}

void ConfiguredTokens::assign(std::string_view role, const JsonValue& token) {
    if (!token.isTruthy()) return;
    if (roles_.size() == mostRoles) token.fail("is past the limit of " + std::to_string(mostRoles) + " named tokens");
    const auto found = std::ranges::find(roles_, role, &Role::name);
    Role& entry = found != roles_.end() ? *found : roles_.emplace_back();
    entry = {std::string{role}, readAddedToken(token, true)};
    entry.token.stripsLeft |= kind_.maskStripsLeft && role == "mask_token" && !token.isObject();
}

void ConfiguredTokens::readRoles(const FolderFiles& files) {
    for (const std::string_view role : usualRoles) assign(role, setting(role));
    for (const std::string_view role : kind_.ownRoles) assign(role, setting(role));

    const MadeUpRoles newer{config_, files.folder / "tokenizer_config.json"};
    const MadeUpRoles older{older_, files.folder / "special_tokens_map.json"};
    // The order in which transformers comes across them.
    for (const Members* const roles :
         {&newer.objects, &older.objects, &older.strings, &newer.strings, &newer.grouped, &older.grouped}) {
        for (const auto& [role, token] : *roles) assign(role, token);
    }
}

void ConfiguredTokens::readExtras() {
    const auto append = [&](const JsonValue& list, bool allSpecial) {
        if (!list.isTruthy() || list.isObject()) return;
        for (const JsonValue& token : list.elements()) {
            extras_.push_back(readAddedToken(token, allSpecial || !token.isObject()));
        }
    };
    // additional_special_tokens is the older name, and counts only where the newer one has no list.
    const JsonValue newer = config_["extra_special_tokens"];
    const JsonValue additional = config_["additional_special_tokens"];
    const JsonValue list = additional.exists() && !newer.isTruthy() ? additional : newer;
    const JsonValue more = older_["extra_special_tokens"];
    listsExtras_ = (list.exists() && !list.isObject()) || more.isArray();
    if (listsExtras_) {
        append(list, false);
        append(more, true);
    } else {
        const JsonValue older = older_["additional_special_tokens"];
        append(older.orElse(additional), older.exists());
    }
}

void ConfiguredTokens::readNumbered(const FolderFiles& files) {
    const auto read = [&](const JsonValue& token) { return readAddedToken(token, hasRole(token["content"].text())); };
    if (const JsonValue byId = config_["added_tokens_decoder"]; byId.exists()) {
        for (const auto& [key, token] : byId.members()) numbered_[readIdKey(key, token)] = read(token);
        return;
    }

    // added_tokens.json has no flags. A token is normalized unless a configuration has called it special by now.
    std::set<std::string_view> special;
    for (const std::string_view role : usualRoles) {
        if (older_[role].isTruthy() || config_[role].isText()) special.insert(find(role).value_or(""));
    }
    if (listsExtras_) {
        for (const AddedToken& token : extras_) special.insert(token.content);
    }
    for (const auto& [content, id] : readJsonIfListed(files.folder / "added_tokens.json").members()) {
        numbered_[readTokenId(id)] = {.content = std::string{content},
                                      .special = special.contains(content) || hasRole(content),
                                      .normalized = !special.contains(content)};
    }
    if (const JsonValue list = files.tokenizer.optional("added_tokens"); list.exists()) {
        for (const JsonValue& token : list.elements()) numbered_[readTokenId(token["id"])] = read(token);
    }
}

void ConfiguredTokens::readPieces(const SentencePieceFile& pieces) {
    using enum SentencePieceFile::Piece::Kind;
    // Matched ahead of the normalizer, they leave each stretch of text a prefix of its own.
    if (kind_.isGeneric() && pieces.addsPrefix) {
        for (auto& [id, token] : numbered_) token.normalized = false;
    }
    if (listsExtras_) return;
    extras_.clear();
    for (const SentencePieceFile::Piece& piece : pieces.pieces) {
        if (piece.kind == Control || (piece.kind == UserDefined && !kind_.isGeneric() && !pieces.isUnigram)) {
            extras_.push_back({.content = piece.text, .special = piece.kind == Control});
        }
    }
}

void ConfiguredTokens::addTo(TokenizerParts& parts) const {
    AddedTokenList& list = parts.addedList;
    for (const auto& [id, token] : numbered_) list.add(token, parts.vocabulary());

    std::vector<AddedToken> special;
    special.reserve(roles_.size() + extras_.size());
    for (const Role& role : roles_) special.push_back(role.token);
    special.insert(special.end(), extras_.begin(), extras_.end());
    if (kind_.resetsSpecialTokens) {
        for (AddedToken& token : special) token = {.content = token.content, .special = true};
    } else {
        std::erase_if(special, [&](const AddedToken& token) { return list.find(token.content).has_value(); });
    }
    for (const AddedToken& token : special) list.add(token, parts.vocabulary());
}

}  // namespace keel::formats
