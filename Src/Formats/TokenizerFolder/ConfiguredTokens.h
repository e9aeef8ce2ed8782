#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/AddedTokens.h"
#include "Formats/Tokenizer/TokenizerParts.h"
#include "Formats/TokenizerFolder/FolderFiles.h"
#include "Formats/TokenizerFolder/SentencePieceFile.h"
#include "Formats/TokenizerFolder/TokenizerClass.h"

namespace keel::formats {

/// The tokens that transformers adds to a folder's tokenizer. They are in tokenizer_config.json, and if that has no
/// added_tokens_decoder, also in special_tokens_map.json, added_tokens.json and tokenizer.json.
class ConfiguredTokens {
public:
    /// `pieces` is the folder's tokenizer.model, if that is what is read.
    ConfiguredTokens(const FolderFiles& files, const TokenizerClass& kind,
                     const std::optional<SentencePieceFile>& pieces);

    /// The token for a role, such as "bos_token".
    std::optional<std::string_view> find(std::string_view role) const;
    /// The same, where the class cannot do without one.
    std::string_view require(std::string_view role) const;
    /// Those that are listed with an id. It orders them, but transformers gives out the ids afresh.
    const std::map<TokenId, AddedToken>& numbered() const noexcept { return numbered_; }

    /// Those of a class that has them, from "<extra_id_0>" on.
    std::vector<std::string> sentinels() const;

    void addTo(TokenizerParts& parts) const;

private:
    struct Role {
        std::string name;
        AddedToken token;
    };

    JsonValue setting(std::string_view role) const;
    bool hasRole(std::string_view content) const;
    void assign(std::string_view role, const JsonValue& token);
    void readRoles(const FolderFiles& files);
    void readExtras();
    void readNumbered(const FolderFiles& files);
    void addSentinels();
    void readPieces(const SentencePieceFile& pieces);

    const TokenizerClass& kind_;
    JsonValue config_;
    JsonValue older_;  ///< special_tokens_map.json, or nothing where it is not read.
    JsonValue defaults_;
    std::map<TokenId, AddedToken> numbered_;
    std::vector<Role> roles_;
    std::vector<AddedToken> extras_;  ///< Special tokens that have no role.
    bool listsExtras_ = false;        ///< A list of them, even an empty one, hides those of a tokenizer.model.
};

}  // namespace keel::formats
