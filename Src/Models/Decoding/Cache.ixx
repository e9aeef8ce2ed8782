/// Which pages of the KV cache, and which recurrent states, hold which sequence.
module;

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

module Keel.Models:Cache;

import :Generator;
import :ModelFamily;
import :PagePool;
import :PrefixIndex;
import :StateCache;

namespace keel {

/// Layers whose caches are laid out alike, and so go by one page table.
struct CacheGroup {
    /// The options must be resolved. The first group holds whole sequences. Layers with a sliding window are a second,
    /// wherever that saves memory.
    static std::vector<CacheGroup> of(const DecoderSpec& decoder, const GeneratorOptions& options);

    std::int64_t pages = 0;
    std::int64_t pagesKept = 0;  ///< The most that a sequence holds between passes: its latest.
    std::int64_t window = 0;     ///< The most keys that a row sees.
};

inline constexpr std::size_t mostCacheGroups = 2;

/// A sequence's pages in one group.
struct PageList {
    static constexpr std::int32_t none = -1;

    std::vector<std::int32_t> inOrder;
    std::int64_t first = 0;  ///< Those before it have left the window, and are `none`.
};

/// A sequence's part of the cache.
struct Pages {
    std::array<PageList, mostCacheGroups> groups;
    States states;
    Scope scope;
    std::vector<PrefixId> published;  ///< For each page that others can find.
};

/// A page that is full never changes, so any sequence with the same tokens up to its end can hold it too.
/// With recurrent layers it must also find a snapshot of their state there.
class Cache {
public:
    Cache(const std::vector<CacheGroup>& groups, const StateSizes& states, bool sharesPrefixes);

    /// The tokens of the longest sequence that an empty cache has room for.
    std::int64_t capacity() const noexcept;
    /// Says how much is held, for an error.
    std::string describeHeld() const;
    /// Forgets every prefix. No page may be held.
    void clear();

    /// Whether the sequence could get to this length, sliding as it goes, and leave some pages for others.
    bool hasRoom(const Pages& pages, std::int64_t tokens, std::int64_t pagesToLeave = 0) const;
    /// The length that the sequence can grow to at once.
    std::int64_t reach(const Pages& pages) const;
    /// Whether the states let a sequence that is not running go on from here in this pass. They do if none is running.
    bool canResume(const Pages& pages, std::int64_t position) const;

    /// Readies the sequence for a request.
    void open(Pages& pages, std::int64_t promptTokens, bool isKept) const;
    /// Takes the pages up to this length.
    void grow(Pages& pages, std::int64_t tokens);
    /// Makes room for the drafts that follow this many tokens. It comes before the pass's spans.
    void reserveDrafts(Pages& pages, std::int64_t tokens, std::int64_t drafts);
    /// Makes room for a span's rows, apart from any drafts.
    void advance(Pages& pages, std::int64_t first, std::int64_t end);
    /// Follows the last span of a pass.
    void endPass() noexcept;
    /// The sequence has stopped, and gives back what is past this length.
    void shrink(Pages& pages, std::int64_t tokens);
    /// Gives back what a sequence at this position has left behind: pages outside its window, and spent states.
    void slide(Pages& pages, std::int64_t position);

    /// Readies the sequence to go on from `tokens`, or from as near before as it can, and returns where that is.
    std::int64_t rewind(Pages& pages, std::int64_t tokens);
    /// Exchanges the sequence's pages for those of the text's longest known prefix, if that has more than `tokens`.
    /// Returns the tokens that it then holds.
    std::int64_t share(Pages& pages, std::span<const std::int32_t> text, std::int64_t tokens);
    /// Lets others find the full pages of this text. Passes that write them must run no later than any that reads them.
    void publish(Pages& pages, std::span<const std::int32_t> text);
    /// Whether a prompt must know where later ones part from it, if they are to share it.
    bool needsForks() const noexcept { return states_ && sharesPrefixes_; }
    /// Tells a sequence at this position of its text that another will want as much of it as they have in common.
    static void noteFork(Pages& pages, std::span<const std::int32_t> text, std::int64_t position,
                         std::span<const std::int32_t> otherText);

private:
    struct Group {
        /// The first page that the row at this position reads.
        std::int64_t firstSeenFrom(std::int64_t position) const;

        CacheGroup sizes;
        PagePool pool{sizes.pages};
    };

    /// The latest position up to `tokens` from which the sequence's pages let it go on.
    std::int64_t latestInPages(const Pages& pages, std::int64_t tokens) const;
    /// A prefix is known for as long as it has a page in the first group.
    void noteLost(std::size_t group, std::optional<PrefixId> prefix);

    std::vector<Group> groups_;
    std::optional<StateCache> states_;
    bool sharesPrefixes_;
    PrefixIndex index_;
};

}  // namespace keel
