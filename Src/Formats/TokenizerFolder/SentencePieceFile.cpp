#include "Formats/TokenizerFolder/SentencePieceFile.h"

#include <simdutf.h>

#include <cmath>
#include <span>
#include <string_view>

#include "Formats/Support/File.h"
#include "Formats/Support/MessageArena.h"
#include "Formats/Support/Text.h"
#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/Vocabulary.h"

// The generated C is also C++. Compiled here, it asks no C compiler of Keel or of a project that contains Keel.
#include "TokenizerFolder/SentencePiece.pb-c.c"

namespace keel::formats {
namespace {

using Kind = SentencePieceFile::Piece::Kind;

/// Each of its lines is a token in base64 and that token's rank.
bool isTiktoken(std::string_view bytes) {
    const std::string_view line = bytes.substr(0, bytes.find_first_of("\r\n"));
    return line.ends_with("== 0");
}

std::string toBase64(std::string_view bytes) {
    std::string text(simdutf::base64_length_from_binary(bytes.size()), ' ');
    simdutf::binary_to_base64(bytes.data(), bytes.size(), text.data());
    return text;
}

Kind kindOf(int number) {
    switch (number) {
        case 1: return Kind::Normal;
        case 3: return Kind::Control;
        case 4: return Kind::UserDefined;
        default: return Kind::Other;
    }
}

std::string readPiece(const std::filesystem::path& path, const ProtobufCBinaryData& bytes) {
    const std::string_view text = textOf(bytes);
    if (text.empty() || findInvalidUtf8(text)) fail(path, "has the piece " + quote(text) + ", which is not text");
    if (text.size() > longestPiece) {
        fail(path, "has a piece of " + std::to_string(text.size()) + " bytes, and the limit is " +
                       std::to_string(longestPiece));
    }
    return std::string{text};
}

}  // namespace

SentencePieceFile SentencePieceFile::read(const std::filesystem::path& path) {
    const std::string bytes = File{path}.readToEnd(maxDescriptionBytes);
    requireRealFile(path, bytes);
    if (isTiktoken(bytes)) {
        fail(path, "is a tiktoken file, which lacks the pattern and the special tokens; download tokenizer.json");
    }
    MessageArena arena;
    const auto* const model = arena.unpack<KeelPieces__Model>(keel_pieces__model__descriptor, bytes);
    // The settings come last, so a file that ends between two pieces lacks them.
    if (model == nullptr || model->training == nullptr || model->normalizing == nullptr) {
        fail(path, "is not a SentencePiece model, or is a download that was cut off");
    }
    const KeelPieces__Training& training = *model->training;
    const KeelPieces__Normalizing& normalizing = *model->normalizing;
    constexpr int unigram = 1;
    constexpr int bpe = 2;
    if (training.algorithm != unigram && training.algorithm != bpe) {
        fail(path, "is a word or character model, which Keel does not support; it has BPE and Unigram");
    }

    SentencePieceFile file;
    file.path = path;
    for (const KeelPieces__Piece* const piece : std::span{model->pieces, model->n_pieces}) {
        file.pieces.push_back({readPiece(path, piece->text), piece->score, kindOf(piece->kind)});
        if (std::isnan(piece->score)) fail(path, "has no score for the piece " + quote(textOf(piece->text)));
    }
    if (training.unknown_id >= 0) file.unknown = readPiece(path, training.unknown_text);
    if (training.start_id >= 0) file.start = readPiece(path, training.start_text);
    if (training.end_id >= 0) file.end = readPiece(path, training.end_text);
    if (normalizing.character_map.len > 0) file.characterMap = toBase64(textOf(normalizing.character_map));
    file.unknownId = training.unknown_id;
    file.isUnigram = training.algorithm == unigram;
    file.fallsBackOnBytes = training.byte_fallback != 0;
    file.addsPrefix = normalizing.adds_prefix != 0;
    file.collapsesSpaces = normalizing.collapses_spaces != 0;
    file.marksSpaces = normalizing.marks_spaces != 0;
    return file;
}

}  // namespace keel::formats
