#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string_view>

#include "Formats/JsonValue.h"
#include "Formats/TokenizerFolder/FolderFiles.h"

namespace keel::formats {

/// What one of transformers' tokenizer classes does. All but the generic one take only the tables and the template
/// from tokenizer.json, and bring their own rules.
struct TokenizerClass {
    /// Where the tables are if there is no tokenizer.json.
    enum class Source : std::uint8_t { SentencePiece, VocabAndMerges, VocabLines };
    /// What goes around a text.
    enum class Frame : std::uint8_t {
        FileOrFlags,  ///< The template in tokenizer.json, or without that file, as Flags.
        Flags,        ///< What add_bos_token and add_eos_token ask for. A tokenizer.json hides them.
        Bert,
        Roberta,     ///< It also trims offsets, if the settings say so.
        Mpnet,       ///< The same, whatever they say.
        XlmRoberta,  ///< RoBERTa's, of the start and end tokens, with nothing trimmed. Its pieces are renumbered.
        T5           ///< The end token after each text. It also has sentinels: "<extra_id_0>" and so on.
    };

    /// The class that AutoTokenizer picks. Fails if Keel does not know it.
    static const TokenizerClass& of(const FolderFiles& files);

    bool isGeneric() const noexcept { return rules == nullptr; }

    std::string_view name;
    /// A tokenizer.json without tables, given tokenizer_config.json and the unknown token.
    nlohmann::json (*rules)(const JsonValue& config, std::string_view unknown) = nullptr;
    std::string_view defaultTokens = "{}";         ///< As in tokenizer_config.json.
    std::span<const std::string_view> ownRoles{};  ///< Those of its default tokens that other classes lack, in order.
    Source source = Source::SentencePiece;
    std::string_view piecesFile = "tokenizer.model";
    Frame frame = Frame::FileOrFlags;
    bool addsStart = false;  ///< The default of add_bos_token.
    bool sendsSegments = false;
    bool resetsSpecialTokens = false;  ///< It adds every special token again, with no flags.
    bool maskStripsLeft = false;       ///< If only a string names it.
};

}  // namespace keel::formats
