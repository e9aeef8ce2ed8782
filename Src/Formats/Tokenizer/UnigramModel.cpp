#include "Formats/Tokenizer/UnigramModel.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>

#include "Formats/Limits.h"
#include "Formats/Support/File.h"
#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

/// The library reads a number as its digits over a power of ten, which can be a bit away from the nearest double. That
/// bit decides between spellings that would otherwise tie, such as "w ww" and "ww w".
double asLibraryReads(double score) {
    std::array<char, 32> buffer{};
    const char* const end =
        std::to_chars(buffer.data(), buffer.data() + buffer.size(), std::abs(score), std::chars_format::scientific).ptr;
    const std::string_view text{buffer.data(), end};  // As "3.25e+00".
    const std::size_t mark = text.find('e');
    int exponent = 0;
    std::from_chars(&text[text[mark + 1] == '+' ? mark + 2 : mark + 1], end, exponent);
    std::uint64_t digits = 0;
    for (const char digit : text.substr(0, mark)) {
        if (digit != '.') digits = 10 * digits + (digit - '0');
    }
    const int decimals = (mark > 1 ? static_cast<int>(mark) - 2 : 0) - exponent;
    return decimals > 0 ? std::copysign(static_cast<double>(digits) / std::pow(10.0, decimals), score) : score;
}

}  // namespace

struct UnigramModel::Entries {
    explicit Entries(const ModelTables& tables) {
        constexpr double largest = std::numeric_limits<float>::max();  // No sum of these overflows a double.
        const std::vector<JsonValue> list = tables.vocabulary.elements();
        if (list.empty() || std::ssize(list) > maxVocabulary) {
            tables.vocabulary.fail("has " + std::to_string(list.size()) + " tokens; expected 1 to " +
                                   std::to_string(maxVocabulary));
        }
        tokens.reserve(list.size());
        scores.reserve(list.size());
        for (const JsonValue& entry : list) {
            const std::vector<JsonValue> pair = entry.elements();
            if (pair.size() != 2) entry.expected("a token and its score");
            if (tokens.emplace_back(pair[0].text()).size() > longestPiece) {
                pair[0].fail("is past the limit of " + std::to_string(longestPiece) + " bytes");
            }
            const double score = pair[1].number(-largest, largest);
            scores.push_back(tables.hasExactScores ? score : asLibraryReads(score));
        }
    }

    std::vector<std::string_view> tokens;
    std::vector<double> scores;
};

UnigramModel::UnigramModel(const JsonValue& settings, const ModelTables& tables)
    : UnigramModel(settings, Entries{tables}) {}

UnigramModel::UnigramModel(const JsonValue& settings, const Entries& entries)
    : vocabulary_(entries.tokens),
      scores_(entries.scores),
      tree_(vocabulary_),
      unknown_(static_cast<TokenId>(settings.optional("unk_id").integer(0, vocabulary_.idLimit() - 1, none))),
      unknownScore_(std::ranges::min(scores_) - unknownPenalty),
      byteIds_(findByteTokens(vocabulary_, settings)) {}

void UnigramModel::findPaths(std::string_view piece, std::vector<Path>& paths) const {
    paths.assign(piece.size() + 1, {});
    for (std::size_t at = 0; at < piece.size();) {
        const auto offer = [&](TokenId id, std::size_t length, double score) {
            Path& best = paths[at + length];
            score += paths[at].score;
            if (best.length == 0 || score > best.score) best = {score, id, static_cast<std::uint32_t>(length)};
        };
        const std::size_t character = firstCharacter(piece.substr(at)).length;
        bool isKnown = false;
        tree_.forEachPrefix(piece.substr(at), [&](TokenId id, std::size_t length) {
            offer(id, length, scores_[id]);
            isKnown |= length == character;
        });
        if (!isKnown) offer(unknown_, character, unknownScore_);
        at += character;
    }
}

void UnigramModel::addUnknown(std::string_view piece, std::size_t begin, std::size_t end, Tokens& tokens) const {
    const std::string_view run = piece.substr(begin, end - begin);
    const auto idOf = [&](unsigned char byte) { return byteIds_[byte]; };
    if (const auto id = vocabulary_.find(run)) {
        tokens.add(*id, begin, end);
    } else if (std::ranges::find(run, none, idOf) == run.end()) {
        for (const char byte : run) tokens.add(idOf(byte), begin, end);
    } else if (unknown_ != none) {
        tokens.addVerbatim(unknown_, begin, end);
    } else {
        throw std::invalid_argument("the tokenizer has no token for " + quote(run) + ", and none for unknown text");
    }
}

void UnigramModel::encode(const Pieces& pieces, Tokens& tokens) const {
    std::vector<Path> paths;
    std::vector<std::size_t> ends;  // Of the likeliest path's tokens, the last first.
    for (std::size_t i = 0; i < pieces.size(); ++i) {
        const std::string_view piece = pieces[i].text;
        tokens.startWord(pieces[i]);
        findPaths(piece, paths);
        for (std::size_t end = piece.size(); end > 0; end -= paths[end].length) {
            const bool isFused = paths[end].id == unknown_ && end < piece.size() && paths[ends.back()].id == unknown_;
            if (!isFused) ends.push_back(end);
        }
        for (std::size_t begin = 0; !ends.empty(); ends.pop_back()) {
            const std::size_t end = ends.back();
            if (paths[end].id == unknown_) {
                addUnknown(piece, begin, end, tokens);
            } else {
                tokens.add(paths[end].id, begin, end);
            }
            begin = end;
        }
    }
}

}  // namespace keel::formats
