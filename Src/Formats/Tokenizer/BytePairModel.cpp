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

/// Gives the model back once it is known to be plain BPE. Old files leave the type out, but only BPE has merges.
Json requirePlainBpe(const Json& json) {
    if (json["type"].text(json["merges"].exists() ? "BPE" : "") != "BPE") json["type"].refuse("it has BPE");
    for (const char* const key : {"dropout", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix"}) {
        if (json[key].isTruthy()) json[key].refuse();
    }
    return json;
}

/// A merge is a list of two tokens or, in older files, one string with a space between them.
std::pair<std::string_view, std::string_view> readPair(const Json& merge) {
    if (merge.isArray()) {
        if (const std::vector<Json> pair = merge.elements(); pair.size() == 2) return {pair[0].text(), pair[1].text()};
    } else if (const std::string_view text = merge.text(); std::ranges::count(text, ' ') == 1) {
        return {text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1)};
    }
    merge.expected("two tokens");
}

}  // namespace

/// One piece as a linked list of tokens, with a queue of the merges open to them. Its memory serves piece after piece.
class BytePairModel::Word {
public:
    explicit Word(const BytePairModel& model) : model_(model) {}

    void encode(std::string_view piece, std::vector<TokenId>& ids) {
        start(piece);
        for (Index i = 0; i < end(); ++i) offer(i);
        while (!queue_.empty()) {
            const std::uint64_t best = queue_.top();
            queue_.pop();
            const auto index = static_cast<Index>(best);
            if (const Merge* const merge = symbols_[index].merge; merge != nullptr && merge->rank == best >> 32) {
                apply(*merge, index);
            }
        }
        for (Index i = 0; i < end(); i = symbols_[i].next) ids.push_back(symbols_[i].id);
    }

private:
    using Index = std::uint32_t;

    struct Symbol {
        TokenId id;
        Index previous;
        Index next;
        const Merge* merge = nullptr;  ///< With the next symbol. An entry in the queue that differs is out of date.
    };

    Index end() const noexcept { return static_cast<Index>(symbols_.size()); }

    void start(std::string_view piece) {
        if (piece.size() >= std::numeric_limits<Index>::max()) throw std::invalid_argument("a word is 4 GiB or more");
        symbols_.clear();
        bool afterUnknown = false;
        while (!piece.empty()) {
            const Utf8Character character = firstCharacter(piece);
            piece.remove_prefix(character.length);
            TokenId id = character.code < model_.characterIds_.size() ? model_.characterIds_[character.code] : none;
            const bool isUnknown = id == none;
            if (isUnknown && !(afterUnknown && model_.fusesUnknown_)) id = model_.unknown_;
            afterUnknown = isUnknown;
            if (id != none) symbols_.push_back({.id = id, .previous = end() - 1, .next = end() + 1});
        }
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
        left.next = right.next;
        if (left.next != end()) symbols_[left.next].previous = index;
        offer(index);
        if (index > 0) offer(left.previous);
    }

    const BytePairModel& model_;
    std::vector<Symbol> symbols_;
    /// Rank above index, so the earliest merge comes first, and of equals the leftmost.
    std::priority_queue<std::uint64_t, std::vector<std::uint64_t>, std::greater<>> queue_;
};

BytePairModel::BytePairModel(const Json& json)
    : vocabulary_(requirePlainBpe(json)["vocab"]),
      fusesUnknown_(json.optional("fuse_unk").boolean(false)),
      prefersWholePieces_(json.optional("ignore_merges").boolean(false)) {
    for (const auto& [token, id] : vocabulary_) {
        if (token.empty() || firstCharacter(token).length != token.size()) continue;
        const std::size_t code = firstCharacter(token).code;
        characterIds_.resize(std::max(characterIds_.size(), code + 1), none);
        characterIds_[code] = id;
    }
    if (const Json unknown = json.optional("unk_token"); unknown.exists()) {
        unknown_ = vocabulary_.find(unknown.text()).value_or(none);
        // A vocabulary that has every byte never needs it, and some files name one that they lack.
        const auto characters = std::ranges::count_if(characterIds_, [](TokenId id) { return id != none; });
        if (unknown_ == none && characters < 256) unknown.expected("a token in the vocabulary");
    }
    readMerges(json["merges"]);
}

void BytePairModel::readMerges(const Json& list) {
    const std::vector<Json> entries = list.elements();
    merges_.resize(std::bit_ceil(2 * entries.size() + 1));
    std::uint32_t rank = 0;
    std::string joined;
    for (const Json& entry : entries) {
        if (!entry.isArray() && entry.text().starts_with("#version")) continue;
        const auto idOf = [&](std::string_view token) {
            const auto id = vocabulary_.find(token);
            if (!id) entry.fail("needs the token " + quote(token) + ", which is not in the vocabulary");
            return *id;
        };
        const auto [left, right] = readPair(entry);
        const Merge merge{idOf(left), idOf(right), idOf(joined.assign(left).append(right)), rank++};
        merges_[slotOf(merge.left, merge.right)] = merge;
    }
}

std::size_t BytePairModel::slotOf(TokenId left, TokenId right) const noexcept {
    constexpr std::uint64_t goldenRatio = 0x9E3779B97F4A7C15;
    const std::uint64_t pair = static_cast<std::uint64_t>(left) << 24 | static_cast<std::uint64_t>(right);
    const std::size_t mask = merges_.size() - 1;
    for (std::size_t slot = pair * goldenRatio >> 40 & mask;; slot = (slot + 1) & mask) {
        const Merge& merge = merges_[slot];
        if (merge.merged == none || (merge.left == left && merge.right == right)) return slot;
    }
}

void BytePairModel::encode(const Pieces& pieces, std::vector<TokenId>& ids) const {
    Word word{*this};
    for (std::size_t i = 0; i < pieces.size(); ++i) {
        if (const auto whole = prefersWholePieces_ ? vocabulary_.find(pieces[i]) : std::nullopt) {
            ids.push_back(*whole);
        } else {
            word.encode(pieces[i], ids);
        }
    }
}

}  // namespace keel::formats
