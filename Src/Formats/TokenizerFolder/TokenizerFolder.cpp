#include "Formats/TokenizerFolder/TokenizerFolder.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "Formats/Support/Advice.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonDocument.h"
#include "Formats/TokenizerFolder/ConfiguredTokens.h"
#include "Formats/TokenizerFolder/FolderFiles.h"
#include "Formats/TokenizerFolder/MistralPattern.h"
#include "Formats/TokenizerFolder/SentencePieceFile.h"
#include "Formats/TokenizerFolder/SentencePieceRules.h"
#include "Formats/TokenizerFolder/Steps.h"
#include "Formats/TokenizerFolder/TokenizerClass.h"
#include "Formats/TokenizerFolder/VocabularyFiles.h"

namespace keel::formats {
namespace {

using Frame = TokenizerClass::Frame;
using Source = TokenizerClass::Source;

/// The file that holds the vocabulary.
std::filesystem::path findVocabulary(const FolderFiles& files, const TokenizerClass& kind) {
    if (files.hasTokenizer) return files.folder / "tokenizer.json";
    std::string own{kind.piecesFile};
    if (kind.source != Source::SentencePiece) own = kind.source == Source::VocabLines ? "vocab.txt" : "vocab.json";
    if (files.has(own)) return files.folder / own;

    const std::string problem = "has no tokenizer.json or " + own;
    for (const char* const other : {"tekken.json", "tiktoken.model"}) {
        if (files.has(other)) fail(files.folder, problem + ", and Keel does not read the vocabulary in " + other);
    }
    for (const char* const other :
         {"tokenizer.model", "sentencepiece.bpe.model", "spiece.model", "vocab.json", "vocab.txt"}) {
        if (!files.has(other)) continue;
        fail(files.folder, problem + ", and " + std::string{kind.name} + " does not read " + other +
                               "; name the right tokenizer_class in tokenizer_config.json");
    }
    fail(files.folder, problem + adviceOnForm(files.folder));
}

/// A tokenizer.json, and the tables that go with it.
struct Description {
    JsonValue rules;
    ModelTables tables;
};

Description describeGeneric(const FolderFiles& files, const std::optional<SentencePieceFile>& pieces,
                            const ConfiguredTokens& tokens) {
    const bool legacy = !files.config["legacy"].exists() || files.config["legacy"].isTruthy();
    const JsonValue file = pieces ? describe(*pieces, tokens.numbered(), legacy) : files.tokenizer;
    return {file, ModelTables::of(file["model"])};
}

/// The first table of replacements in a tokenizer.json, or that of a SentencePiece file.
std::optional<std::string_view> findCharacterMap(const FolderFiles& files,
                                                 const std::optional<SentencePieceFile>& pieces) {
    if (pieces) return pieces->characterMap;
    const JsonValue whole = files.tokenizer.optional("normalizer");
    for (const JsonValue& step : whole["normalizers"].exists() ? whole["normalizers"].elements() : std::vector{whole}) {
        if (step["type"].text("") == "Precompiled") return step["precompiled_charsmap"].text();
    }
    return std::nullopt;
}

/// Two classes give their models' ids to more tokens than their SentencePiece files have.
SentencePieceFile withOwnTokens(SentencePieceFile file, const TokenizerClass& kind, const ConfiguredTokens& tokens) {
    auto& pieces = file.pieces;
    if (kind.frame == Frame::XlmRoberta) {
        const auto of = [&](std::string_view role) {
            return SentencePieceFile::Piece{std::string{tokens.require(role)}};
        };
        pieces.erase(pieces.begin(), pieces.begin() + std::min<std::ptrdiff_t>(3, std::ssize(pieces)));
        pieces.insert(pieces.begin(), {of("bos_token"), of("pad_token"), of("eos_token"), of("unk_token")});
        pieces.push_back(of("mask_token"));
    }
    const std::vector<std::string> sentinels = tokens.sentinels();
    for (const std::string& sentinel : std::views::reverse(sentinels)) pieces.push_back({sentinel});
    return file;
}

Description describeClass(const FolderFiles& files, const TokenizerClass& kind, const std::filesystem::path& vocabulary,
                          const std::optional<SentencePieceFile>& pieces, const ConfiguredTokens& tokens) {
    const bool isWordPiece = kind.source == Source::VocabLines;
    const std::string_view unknown = isWordPiece ? tokens.require("unk_token") : tokens.find("unk_token").value_or("");
    const JsonValue rules = makeJson(vocabulary, [&](nlohmann::json& root) {
        root = kind.rules(files.config, unknown);
        if (root["model"]["type"] != "Unigram") return;
        if (const auto table = findCharacterMap(files, pieces)) root["normalizer"] = steps::characterMap(*table);
    });
    if (!files.hasTokenizer && !pieces) {
        return {rules,
                isWordPiece ? readVocabLines(vocabulary) : readVocabAndMerges(vocabulary, files.folder / "merges.txt")};
    }

    const JsonValue model = files.tokenizer["model"];
    const std::string_view ofPieces = pieces && pieces->isUnigram ? "Unigram" : "BPE";
    if (const std::string type{pieces ? ofPieces : modelType(model)}; type != modelType(rules["model"])) {
        const std::string problem = "is " + type + ", which " + std::string{kind.name} +
                                    " cannot use; name the right tokenizer_class in tokenizer_config.json";
        pieces ? fail(vocabulary, problem) : model.fail(problem);
    }
    ModelTables tables = pieces ? tablesOf(withOwnTokens(*pieces, kind, tokens)) : ModelTables::of(model);
    tables.hasExactScores = true;
    return {rules, tables};
}

PostProcessor frameOf(const FolderFiles& files, const TokenizerClass& kind, const ConfiguredTokens& tokens,
                      const AddedTokenList& added) {
    const auto idOf = [&](std::string_view role) { return added.find(tokens.require(role)).value_or(0); };
    if (kind.frame == Frame::Bert) return PostProcessor::bert(idOf("cls_token"), idOf("sep_token"));
    if (kind.frame == Frame::XlmRoberta) return PostProcessor::roberta(idOf("bos_token"), idOf("eos_token"));
    if (kind.frame == Frame::T5) return PostProcessor::t5(idOf("eos_token"));
    if (kind.frame == Frame::Roberta || kind.frame == Frame::Mpnet) {
        PostProcessor frame = PostProcessor::roberta(idOf("cls_token"), idOf("sep_token"));
        if (kind.frame == Frame::Mpnet) {
            frame.trimSpaces(false);
        } else if (files.config.optional("trim_offsets").boolean(true)) {
            frame.trimSpaces(files.config["add_prefix_space"].isTruthy());
        }
        return frame;
    }
    if (kind.frame == Frame::FileOrFlags && files.hasTokenizer) {
        return PostProcessor{files.tokenizer.optional("post_processor")};
    }

    const auto idIfAsked = [&](const std::string& role, bool byDefault) {
        const JsonValue flag = files.config["add_" + role];
        const bool isAsked = flag.exists() && !files.hasTokenizer ? flag.isTruthy() : byDefault;
        return isAsked && tokens.find(role) ? std::optional{idOf(role)} : std::nullopt;
    };
    return PostProcessor::enclosing(idIfAsked("bos_token", kind.addsStart), idIfAsked("eos_token", false));
}

void applyCleanUp(const JsonValue& config, TokenizerParts& parts) {
    JsonValue setting = config["clean_up_tokenization_spaces"];
    if (setting.isTruthy() && std::holds_alternative<BytePairModel>(parts.model)) {
        setting = config["clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"];
    }
    if (setting.isTruthy()) parts.decoder.tidySpaces(setting);
}

}  // namespace

TokenizerParts readTokenizerFolder(const std::filesystem::path& folder) {
    const FolderFiles files{folder};
    for (const char* const key : {"fast_tokenizer_files", "init_inputs"}) {
        if (files.config[key].isTruthy()) files.config[key].unsupported();
    }
    const TokenizerClass& kind = TokenizerClass::of(files);
    const std::filesystem::path vocabulary = findVocabulary(files, kind);
    std::optional<SentencePieceFile> pieces;
    if (!files.hasTokenizer && kind.source == Source::SentencePiece) pieces = SentencePieceFile::read(vocabulary);
    const ConfiguredTokens tokens{files, kind, pieces};

    const auto [rules, tables] = kind.isGeneric() ? describeGeneric(files, pieces, tokens)
                                                  : describeClass(files, kind, vocabulary, pieces, tokens);
    TokenizerParts parts{rules, tables};
    tokens.addTo(parts);
    parts.postProcessor = frameOf(files, kind, tokens, parts.addedList);
    parts.matchesSpecialTokens = !files.config["split_special_tokens"].isTruthy();
    mendMistralPattern(files, rules, parts);
    applyCleanUp(files.config, parts);
    return parts;
}

}  // namespace keel::formats
