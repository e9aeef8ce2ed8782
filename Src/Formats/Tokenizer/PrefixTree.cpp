#include "Formats/Tokenizer/PrefixTree.h"

#include <algorithm>
#include <span>
#include <utility>

namespace keel::formats {
namespace {

struct Entry {
    static constexpr std::size_t headBytes = 8;

    Entry(std::string_view text, TokenId itsId) : token(text), id(itsId) {
        for (std::size_t i = 0; i < headBytes; ++i) {
            head = head << 8 | (i < token.size() ? static_cast<unsigned char>(token[i]) : 0U);
        }
    }

    char at(std::size_t i) const {
        return i < headBytes ? static_cast<char>(head >> 8 * (headBytes - 1 - i)) : token[i];
    }
    /// Of equal tokens, the one with the larger id comes later.
    bool isBefore(const Entry& other) const {
        if (head != other.head) return head < other.head;
        return token != other.token ? token < other.token : id < other.id;
    }

    std::uint64_t head = 0;  ///< The first bytes, which spare most comparisons a look at the text.
    std::string_view token;
    TokenId id;
};

std::vector<Entry> sortedEntries(const Vocabulary& vocabulary) {
    std::vector<Entry> entries;
    entries.reserve(vocabulary.size());
    for (TokenId id = 0; id < vocabulary.idLimit(); ++id) {
        if (const auto token = vocabulary.token(id)) entries.emplace_back(*token, id);
    }
    std::ranges::sort(entries, [](const Entry& a, const Entry& b) { return a.isBefore(b); });
    return entries;
}

}  // namespace

// A node stands for the run of sorted tokens that start with its bytes.
PrefixTree::PrefixTree(const Vocabulary& vocabulary) : labels_(1, '\0') {
    const std::vector<Entry> entries = sortedEntries(vocabulary);
    std::vector<std::span<const Entry>> level{entries};
    std::vector<std::span<const Entry>> nextLevel;
    for (std::size_t depth = 0; !level.empty(); ++depth) {
        for (std::span<const Entry> run : level) {
            Node& node = nodes_.emplace_back(Node{static_cast<std::uint32_t>(labels_.size())});
            for (; !run.empty() && run.front().token.size() == depth; run = run.subspan(1)) node.id = run.front().id;
            while (!run.empty()) {
                const char label = run.front().at(depth);
                const auto end = std::ranges::find_if(run, [&](const Entry& e) { return e.at(depth) != label; });
                labels_ += label;
                nextLevel.emplace_back(run.begin(), end);
                run = {end, run.end()};
            }
        }
        std::swap(level, nextLevel);
        nextLevel.clear();
    }
    nodes_.push_back({static_cast<std::uint32_t>(labels_.size())});
}

}  // namespace keel::formats
