#include "Formats/TokenizerFolder/SentencePieceRules.h"

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <functional>
#include <iterator>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "Formats/Support/File.h"
#include "Formats/Support/JsonDocument.h"
#include "Formats/TokenizerFolder/Steps.h"

namespace keel::formats {
namespace {

using nlohmann::json;
using Piece = SentencePieceFile::Piece;

std::vector<Piece> ofKind(const std::vector<Piece>& pieces, Piece::Kind kind) {
    std::vector<Piece> found;
    std::ranges::copy_if(pieces, std::back_inserter(found), [kind](const Piece& piece) { return piece.kind == kind; });
    return found;
}

/// `merging` has the pieces that take part in merges, the earliest first.
void writeTables(const std::vector<Piece>& pieces, const std::vector<Piece>& merging, json& model) {
    json& ids = model["vocab"] = json::object();
    for (TokenId id = 0; const Piece& piece : pieces) ids[piece.text] = id++;

    std::unordered_set<std::string_view> parts(merging.size());
    for (const Piece& piece : merging) parts.insert(piece.text);
    json& merges = model["merges"] = json::array();
    for (const Piece& piece : merging) {
        for (std::size_t cut = 1; cut < piece.text.size(); ++cut) {
            const std::string_view left = std::string_view{piece.text}.substr(0, cut);
            const std::string_view right = std::string_view{piece.text}.substr(cut);
            if (parts.contains(left) && parts.contains(right)) merges.push_back(json::array({left, right}));
        }
    }
}

void writeScores(const std::vector<Piece>& pieces, json& model) {
    json& list = model["vocab"] = json::array();
    for (const Piece& piece : pieces) list.push_back(json::array({piece.text, piece.score}));
}

/// A piece cannot take the name of one that keeps its own.
void rename(std::vector<Piece>& pieces, const std::map<TokenId, AddedToken>& numbered) {
    std::unordered_set<std::string_view> kept(pieces.size());
    for (TokenId id = 0; const Piece& piece : pieces) {
        if (!numbered.contains(id++)) kept.insert(piece.text);
    }
    for (const auto& [id, token] : numbered) {
        const bool mayRename = id < std::ssize(pieces) && !token.content.empty() && !kept.contains(token.content);
        if (mayRename && token.content.size() <= longestPiece) pieces[id].text = token.content;
    }
}

/// A pattern for the longest of the pieces.
std::string anyOf(std::vector<Piece> pieces) {
    std::ranges::sort(pieces, std::greater{}, [](const Piece& piece) { return piece.text.size(); });
    std::string pattern;
    for (const Piece& piece : pieces) {
        if (!pattern.empty()) pattern += '|';
        for (const char byte : piece.text) {
            if (byte > 0 && std::ispunct(byte) != 0) pattern += '\\';
            pattern += byte;
        }
    }
    return pattern;
}

json normalizerOf(const SentencePieceFile& file, bool legacy) {
    std::vector<json> list;
    if (file.characterMap) list.push_back(steps::characterMap(*file.characterMap));
    if (file.collapsesSpaces) {
        list.push_back(steps::replace("Regex", R"(\A +| +\z)", ""));
        list.push_back(steps::replace("Regex", " {2,}", " "));
    }
    if (file.marksSpaces) list.push_back(steps::replace("String", " ", "▁"));
    // SentencePiece adds its prefix even to a text that starts with a space, which Metaspace does not.
    if (file.addsPrefix && legacy) list.push_back(steps::replace("Regex", R"(\A▁)", "▁▁"));
    return steps::sequence("normalizers", list);
}

}  // namespace

ModelTables tablesOf(const SentencePieceFile& file) {
    return ModelTables::of(makeJson(file.path, [&](json& model) {
        file.isUnigram ? writeScores(file.pieces, model) : writeTables(file.pieces, file.pieces, model);
    }));
}

JsonValue describe(SentencePieceFile file, const std::map<TokenId, AddedToken>& numbered, bool legacy) {
    if (!file.isUnigram) rename(file.pieces, numbered);

    // A piece that the user defined is cut out, and then found whole.
    const std::vector<Piece> defined = ofKind(file.pieces, Piece::Kind::UserDefined);
    std::vector<json> cuts;
    if (file.addsPrefix) cuts.push_back(steps::metaspace(legacy ? "always" : "first"));
    if (!defined.empty()) cuts.push_back(steps::isolate(anyOf(defined)));

    return makeJson(file.path, [&](json& root) {
        root = {{"normalizer", normalizerOf(file, legacy)},
                {"pre_tokenizer", steps::sequence("pretokenizers", cuts)},
                {"decoder", steps::sentencePieceDecoder(file.fallsBackOnBytes, file.addsPrefix)}};
        if (file.isUnigram) {
            root["model"] = steps::unigramModel(file.unknownId, file.fallsBackOnBytes);
            return writeScores(file.pieces, root["model"]);
        }
        root["model"] = steps::sentencePieceModel(file.unknown.value_or("<unk>"), file.fallsBackOnBytes);
        root["model"]["ignore_merges"] = !defined.empty();
        std::vector<Piece> merging = ofKind(file.pieces, Piece::Kind::Normal);
        std::ranges::stable_sort(merging, std::greater{}, &Piece::score);
        writeTables(file.pieces, merging, root["model"]);
    });
}

}  // namespace keel::formats
