module;

#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

module Keel.Models:PagePool;

import :PrefixIndex;

namespace keel {

/// Pages counted by reference. One that is labelled with a prefix outlasts its holders, until its memory is needed.
class PagePool {
public:
    struct Taken {
        std::int32_t page = 0;
        std::optional<PrefixId> evicted;
    };

    explicit PagePool(std::int64_t size) noexcept : size_(size) {}

    std::int64_t size() const noexcept { return size_; }
    /// Those that nobody holds.
    std::int64_t available() const noexcept { return size_ - held_; }
    bool isShared(std::int32_t page) const noexcept { return pages_[page].holders > 1; }

    /// Holds an available page: one with no label, or else the least recently used.
    Taken take();
    void hold(std::int32_t page);
    void release(std::int32_t page);

    std::optional<std::int32_t> find(PrefixId prefix) const;
    /// Labels a page that is held, unless another that is held has that label.
    void label(std::int32_t page, PrefixId prefix);
    /// Returns the label that a held page had.
    std::optional<PrefixId> unlabel(std::int32_t page);

private:
    struct Page {
        int holders = 0;
        std::optional<PrefixId> prefix;
        std::uint64_t releasedAt = 0;
    };

    std::int64_t size_;
    std::int64_t held_ = 0;
    std::vector<Page> pages_;  ///< Only those that have ever been used.
    std::vector<std::int32_t> free_;
    std::map<std::uint64_t, std::int32_t> evictable_;  ///< By releasedAt.
    std::uint64_t releases_ = 0;
    std::unordered_map<PrefixId, std::int32_t> labelled_;
};

}  // namespace keel
