module;

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Compute/Arithmetic.h"

module Keel.Models;

import Keel.Operations;
import :Cache;
import :PagePool;
import :PrefixIndex;

namespace keel {
namespace {

std::int64_t pagesFor(std::int64_t tokens) {
    return ceilDiv(tokens, cachePageTokens);
}

}  // namespace

std::vector<CacheGroup> CacheGroup::of(const DecoderSpec& decoder, const GeneratorOptions& options) {
    const CacheGroup whole{pagesFor(options.cacheTokens.value()), pagesFor(options.context.value()),
                           std::numeric_limits<std::int64_t>::max()};
    if (!decoder.window) return {whole};
    // The keys before the latest, the page being written, and one more so that a short rewind is cheap.
    const std::int64_t kept = pagesFor(*decoder.window - 1) + 2;
    const std::int64_t sequences = std::max<std::int64_t>(options.sequences, ceilDiv(whole.pages, whole.pagesKept));
    const CacheGroup sliding{sequences * kept + pagesFor(options.chunk.value()), kept, *decoder.window};
    if (sliding.pages >= whole.pages) return {whole};
    return {whole, sliding};
}

std::int64_t Cache::Group::firstSeenFrom(std::int64_t position) const {
    return std::max<std::int64_t>(position - sizes.window + 1, 0) / cachePageTokens;
}

Cache::Cache(const std::vector<CacheGroup>& groups, bool sharesPrefixes) : sharesPrefixes_(sharesPrefixes) {
    for (const CacheGroup& sizes : groups) groups_.push_back({sizes});
}

std::int64_t Cache::capacity() const noexcept {
    return groups_.front().sizes.pages * cachePageTokens;
}

std::string Cache::describeHeld() const {
    const auto heldIn = [](const PagePool& pool) {
        return formatted("{} of the {}", (pool.size() - pool.available()) * cachePageTokens,
                         pool.size() * cachePageTokens);
    };
    const std::string whole = heldIn(groups_.front().pool);
    return groups_.size() == 1 ? whole : formatted("{}, and {} in sliding layers", whole, heldIn(groups_.back().pool));
}

void Cache::clear() {
    for (Group& group : groups_) group.pool = PagePool{group.sizes.pages};
    index_ = {};
}

bool Cache::hasRoom(const Pages& pages, std::int64_t tokens, std::int64_t pagesToLeave) const {
    for (std::size_t g = 0; g < groups_.size(); ++g) {
        const auto& [sizes, pool] = groups_[g];
        const auto& [inOrder, first] = pages.groups[g];
        // Sliding past a page frees it only if no other sequence holds it.
        const auto own = std::count_if(inOrder.begin() + first, inOrder.end(),
                                       [&pool = pool](std::int32_t page) { return !pool.isShared(page); });
        const std::int64_t needed = std::min(pagesFor(tokens) - std::ssize(inOrder), sizes.pagesKept - own);
        if (needed + (g == 0 ? pagesToLeave : 0) > pool.available()) return false;
    }
    return true;
}

std::int64_t Cache::reach(const Pages& pages) const {
    std::int64_t most = groups_.front().sizes.pagesKept;
    for (std::size_t g = 0; g < groups_.size(); ++g) {
        most = std::min(most, std::ssize(pages.groups[g].inOrder) + groups_[g].pool.available());
    }
    return most * cachePageTokens;
}

void Cache::grow(Pages& pages, std::int64_t tokens) {
    for (std::size_t g = 0; g < groups_.size(); ++g) {
        std::vector<std::int32_t>& inOrder = pages.groups[g].inOrder;
        while (std::ssize(inOrder) < pagesFor(tokens)) {
            const auto [page, evicted] = groups_[g].pool.take();
            noteLost(g, evicted);
            inOrder.push_back(page);
        }
    }
}

// From the end, so that a text's tail is evicted before the start that it depends on.
void Cache::shrink(Pages& pages, std::int64_t tokens) {
    for (std::size_t g = 0; g < groups_.size(); ++g) {
        auto& [inOrder, first] = pages.groups[g];
        for (; std::ssize(inOrder) > pagesFor(tokens); inOrder.pop_back()) {
            if (inOrder.back() != PageList::none) groups_[g].pool.release(inOrder.back());
        }
        first = std::min(first, std::ssize(inOrder));
    }
    pages.published.resize(std::min(std::ssize(pages.published), tokens / cachePageTokens));
}

void Cache::slide(Pages& pages, std::int64_t position) {
    if (groups_.size() == 1) return;
    auto& [sizes, pool] = groups_.back();
    auto& [inOrder, first] = pages.groups.back();
    for (; first <= position / cachePageTokens - sizes.pagesKept; ++first) {
        pool.release(std::exchange(inOrder[first], PageList::none));
    }
}

std::int64_t Cache::rewind(Pages& pages, std::int64_t tokens) {
    const auto inAnyGroup = [this](const auto& holds) {
        for (std::size_t g = 0; g < groups_.size(); ++g) {
            if (holds(g)) return true;
        }
        return false;
    };
    const std::int64_t page = tokens / cachePageTokens;
    const auto isShared = [&](std::size_t g) {
        return page >= pages.groups[g].first && groups_[g].pool.isShared(pages.groups[g].inOrder[page]);
    };
    // The page that is written next must be the sequence's own.
    if (tokens % cachePageTokens != 0 && inAnyGroup(isShared)) tokens = page * cachePageTokens;
    if (inAnyGroup([&](std::size_t g) { return pages.groups[g].first > groups_[g].firstSeenFrom(tokens); })) tokens = 0;
    shrink(pages, tokens);
    if (tokens % cachePageTokens == 0) return tokens;
    for (std::size_t g = 0; g < groups_.size(); ++g)
        noteLost(g, groups_[g].pool.unlabel(pages.groups[g].inOrder[page]));
    return tokens;
}

std::int64_t Cache::share(Pages& pages, std::span<const std::int32_t> text, std::int64_t tokens) {
    std::vector<PrefixId> known = index_.find(pages.scope, text);
    // Sliding layers need only the pages that the next row sees, but may have lost any.
    const Group& last = groups_.back();
    std::int64_t usable = 0;
    for (std::int64_t page = 0, firstPresent = 0; page < std::ssize(known); ++page) {
        if (!last.pool.find(known[page])) firstPresent = page + 1;
        if (firstPresent <= last.firstSeenFrom((page + 1) * cachePageTokens)) usable = page + 1;
    }
    if (usable * cachePageTokens <= tokens) return tokens;

    shrink(pages, 0);
    known.resize(usable);
    for (std::size_t g = 0; g < groups_.size(); ++g) {
        auto& [inOrder, first] = pages.groups[g];
        first = groups_[g].firstSeenFrom(usable * cachePageTokens);
        inOrder.assign(usable, PageList::none);
        for (std::int64_t page = first; page < usable; ++page) {
            inOrder[page] = groups_[g].pool.find(known[page]).value();
            groups_[g].pool.hold(inOrder[page]);
        }
    }
    pages.published = std::move(known);
    return usable * cachePageTokens;
}

void Cache::publish(Pages& pages, std::span<const std::int32_t> text) {
    if (!sharesPrefixes_) return;
    for (std::size_t page = pages.published.size(); page < text.size() / cachePageTokens; ++page) {
        pages.published.push_back(index_.add(pages.scope, text, pages.published));
        for (std::size_t g = 0; g < groups_.size(); ++g) {
            groups_[g].pool.label(pages.groups[g].inOrder[page], pages.published.back());
        }
    }
}

void Cache::noteLost(std::size_t group, std::optional<PrefixId> prefix) {
    if (group == 0 && prefix) index_.erase(*prefix);
}

}  // namespace keel
