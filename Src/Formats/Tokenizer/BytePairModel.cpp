#include "Formats/Tokenizer/BytePairModel.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <queue>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "Formats/Support/File.h"
#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

/// Both numbers are below 2^24, and the size is a power of two.
std::size_t hashPair(std::uint64_t left, std::uint64_t right, std::size_t size) {
    constexpr std::uint64_t goldenRatio = 0x9E3779B97F4A7C15;
    return (left << 24 | right) * goldenRatio >> 36 & (size - 1);
}

/// A merge is a list of two tokens or, in older files, one string with a space between them.
std::pair<std::string_view, std::string_view> readPair(const JsonValue& merge) {
    if (merge.isArray()) {
        if (const std::vector<JsonValue> pair = merge.elements(); pair.size() == 2)
            return {pair[0].text(), pair[1].text()};
    } else if (const std::string_view text = merge.text(); std::ranges::count(text, ' ') == 1) {
        return {text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1)};
    }
    merge.expected("two tokens");
}

}  // namespace

/// One piece as a linked list of tokens, with a queue of the merges open to them. Its memory serves piece after piece.
class BytePairModel::Word {
public:
    Word(const BytePairModel& model, Tokens& tokens) : model_(model), tokens_(tokens) {}

    void encode(std::string_view piece) {
        if (piece.size() >= std::numeric_limits<Index>::max()) throw std::invalid_argument("a word is 4 GiB or more");
        spelt_ = 0;
        char32_t previous = notInVocabulary;
        while (!piece.empty()) {
            const Utf8Character character = firstCharacter(piece);
            const char32_t code = character.code;
            if (const TokenId id = code < model_.characterIds_.size() ? model_.characterIds_[code] : none; id != none) {
                if (previous != notInVocabulary && !model_.joinable_[model_.bitOf(previous, code)]) merge();
                settleUnknown();
                add(id, character.length);
                previous = code;
            } else {
                addMissing(piece.substr(0, character.length));
                previous = notInVocabulary;
            }
            piece.remove_prefix(character.length);
        }
        settleUnknown();
        merge();
    }

private:
    using Index = std::uint32_t;
    static constexpr char32_t notInVocabulary = 0x110000;

    struct Symbol {
        TokenId id;
        Index length;  ///< In bytes.
        Index previous;
        Index next;
        const Merge* merge = nullptr;  ///< With the next symbol. An entry in the queue that differs is out of date.
    };

    Index end() const noexcept { return static_cast<Index>(symbols_.size()); }

    void add(TokenId id, Index length) {
        symbols_.push_back({.id = id, .length = length, .previous = end() - 1, .next = end() + 1});
    }

    void addMissing(std::string_view character) {
        const auto idOf = [&](unsigned char byte) { return model_.byteIds_[byte]; };
        if (std::ranges::find(character, none, idOf) == character.end()) {
            // As in the tokenizers library, these overtake an unknown token that is still owed.
            for (const char byte : character) add(idOf(byte), 1);
            return;
        }
        if (!model_.fusesUnknown_) settleUnknown();
        if (model_.unknown_ != none) unknownBytes_ += static_cast<Index>(character.size());
    }

    void settleUnknown() {
        if (unknownBytes_ > 0) add(model_.unknown_, std::exchange(unknownBytes_, 0));
    }

    /// Merges the symbols as far as they go, and moves them to the tokens.
    void merge() {
        for (Index i = 0; i < end(); ++i) offer(i);
        while (!queue_.empty()) {
            const std::uint64_t best = queue_.top();
            queue_.pop();
            const auto index = static_cast<Index>(best);
            if (const Merge* const merge = symbols_[index].merge; merge != nullptr && merge->rank == best >> 32) {
                apply(*merge, index);
            }
        }
        for (Index i = 0; i < end(); i = symbols_[i].next) {
            tokens_.add(symbols_[i].id, spelt_, spelt_ + symbols_[i].length);
            spelt_ += symbols_[i].length;
        }
        symbols_.clear();
    }

    void offer(Index index) {
        Symbol& symbol = symbols_[index];
        symbol.merge = nullptr;
        if (symbol.next == end()) return;
        const Merge& merge = model_.merges_[model_.slotOf(symbol.id, symbols_[symbol.next].id)];
        if (merge.merged == none) return;
        symbol.merge = &merge;
        queue_.push(std::uint64_t{merge.rank} << 32 | index);
    }

    void apply(const Merge& merge, Index index) {
        Symbol& left = symbols_[index];
        Symbol& right = symbols_[left.next];
        right.merge = nullptr;
        left.id = merge.merged;
        left.length += right.length;
        left.next = right.next;
        if (left.next != end()) symbols_[left.next].previous = index;
        offer(index);
        if (index > 0) offer(left.previous);
    }

    const BytePairModel& model_;
    Tokens& tokens_;
    std::vector<Symbol> symbols_;
    Index spelt_ = 0;  ///< The bytes that tokens stand for so far. As in the library, dropped characters do not count.
    Index unknownBytes_ = 0;  ///< Those for which an unknown token is owed.
    /// Rank above index, so the earliest merge comes first, and of equals the leftmost.
    std::priority_queue<std::uint64_t, std::vector<std::uint64_t>, std::greater<>> queue_;
};

BytePairModel::BytePairModel(const JsonValue& settings, const ModelTables& tables)
    : vocabulary_(tables.vocabulary),
      byteIds_(findByteTokens(vocabulary_, settings)),
      fusesUnknown_(settings.optional("fuse_unk").boolean(false)),
      prefersWholePieces_(settings.optional("ignore_merges").boolean(false)) {
    for (const char* const key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
        if (settings[key].isTruthy()) settings[key].unsupported();
    }
    const bool fallsBackOnBytes = settings.optional("byte_fallback").boolean(false);
    for (TokenId id = 0; id < vocabulary_.idLimit(); ++id) {
        const std::string_view token = vocabulary_.token(id).value_or("");
        if (!isOneCharacter(token)) continue;
        const std::size_t code = firstCharacter(token).code;
        characterIds_.resize(std::max(characterIds_.size(), code + 1), none);
        characterIds_[code] = id;
    }
    if (const JsonValue unknown = settings.optional("unk_token"); unknown.exists()) {
        unknown_ = vocabulary_.find(unknown.text()).value_or(none);
        // A vocabulary that has every byte never needs it, and some files name one that they lack.
        const auto characters = std::ranges::count_if(characterIds_, [](TokenId id) { return id != none; });
        const bool hasEveryByte = fallsBackOnBytes ? std::ranges::count(byteIds_, none) == 0 : characters >= 256;
        if (unknown_ == none && !hasEveryByte) unknown.expected("a token in the vocabulary");
    }
    readMerges(tables.merges);
}

void BytePairModel::readMerges(const JsonValue& list) {
    const std::vector<JsonValue> entries = list.elements();
    merges_.resize(std::bit_ceil(2 * entries.size() + 1));
    joinable_.resize(4 * merges_.size());
    std::uint32_t rank = 0;
    std::string joined;
    for (const JsonValue& entry : entries) {
        if (!entry.isArray() && entry.text().starts_with("#version")) continue;
        const auto idOf = [&](std::string_view token) {
            const auto id = vocabulary_.find(token);
            if (!id) entry.fail("needs the token " + quote(token) + ", which is not in the vocabulary");
            return *id;
        };
        const auto [left, right] = readPair(entry);
        const Merge merge{idOf(left), idOf(right), idOf(joined.assign(left).append(right)), rank++};
        merges_[slotOf(merge.left, merge.right)] = merge;
        if (!left.empty() && !right.empty())
            joinable_[bitOf(lastCharacter(left).code, firstCharacter(right).code)] = true;
    }
}

std::size_t BytePairModel::slotOf(TokenId left, TokenId right) const noexcept {
    for (std::size_t slot = hashPair(left, right, merges_.size());; slot = (slot + 1) & (merges_.size() - 1)) {
        const Merge& merge = merges_[slot];
        if (merge.merged == none || (merge.left == left && merge.right == right)) return slot;
    }
}

std::size_t BytePairModel::bitOf(char32_t left, char32_t right) const noexcept {
    return hashPair(left, right, joinable_.size());
}

void BytePairModel::encode(const Pieces& pieces, Tokens& tokens) const {
    Word word{*this, tokens};
    for (std::size_t i = 0; i < pieces.size(); ++i) {
        const TracedView piece = pieces[i];
        tokens.startWord(piece);
        if (const auto whole = prefersWholePieces_ ? vocabulary_.find(piece.text) : std::nullopt) {
            tokens.add(*whole, 0, piece.text.size());
        } else {
            word.encode(piece.text);
        }
    }
}

}  // namespace keel::formats
