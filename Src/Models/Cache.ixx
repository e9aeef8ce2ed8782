/// Which pages of the KV cache hold which sequence.
module;

#include <cstdint>
#include <span>
#include <vector>

module Keel.Models:Cache;

import :Generator;
import :ModelFamily;

namespace keel {

/// Layers with a window have pages of their own wherever that saves memory. There a sequence goes round a ring.
struct CacheSizes {
    /// The options must be resolved.
    CacheSizes(const DecoderSpec& decoder, const GeneratorOptions& options);

    bool hasRings() const noexcept { return pagesPerRing > 0; }

    std::int64_t pagesPerSequence = 0;
    std::int64_t pages = 0;
    std::int64_t window = 0;
    std::int64_t pagesPerRing = 0;
    std::int64_t ringPages = 0;   ///< For all rings.
    std::int64_t sparePages = 0;  ///< They follow those, and let a chunk be longer than a ring.
};

/// A sequence's part of the cache.
struct Pages {
    std::vector<std::int32_t> inOrder;
    std::vector<std::int32_t> ring;  ///< The sequence's page i is at i % pagesPerRing.
    std::int64_t firstInRing = 0;    ///< The ring has lost the positions before this.
};

class Cache {
public:
    explicit Cache(const CacheSizes& sizes);

    /// Whether the free pages are enough for a sequence to grow to this length.
    bool hasRoom(const Pages& pages, std::int64_t tokens) const noexcept;
    /// Takes free pages or gives them back, until the sequence has just enough for these tokens.
    void resize(Pages& pages, std::int64_t tokens);
    std::int64_t heldPages() const noexcept;
    std::int64_t heldRingPages() const noexcept;

    /// The sequence has been written, or is about to be, up to this position.
    void noteWritten(Pages& pages, std::int64_t position) const noexcept;
    /// How many of a sequence's first `tokens` can be gone on from: all, or none if its ring has moved on too far.
    std::int64_t rewind(Pages& pages, std::int64_t tokens) const noexcept;

    /// These fill a sequence's row of a page table. No entry leads into another sequence's pages.
    static void fillTable(std::span<std::int32_t> row, const Pages& pages);
    void fillRingTable(std::span<std::int32_t> row, const Pages& pages) const;
    /// The same for a chunk that writes from position `first` up to `end`. It still reads the pages that it would
    /// overwrite, so those are exchanged for spare ones.
    void fillRingTable(std::span<std::int32_t> row, Pages& pages, std::int64_t first, std::int64_t end);

private:
    CacheSizes sizes_;
    std::vector<std::int32_t> free_;
    std::vector<std::int32_t> freeForRings_;
    std::vector<std::int32_t> spare_;
};

}  // namespace keel
