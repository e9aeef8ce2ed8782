module;

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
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
import :StateCache;
import :StatePool;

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

Cache::Cache(const std::vector<CacheGroup>& groups, const StateSizes& states, bool sharesPrefixes)
    : sharesPrefixes_(sharesPrefixes) {
    for (const CacheGroup& sizes : groups) groups_.push_back({sizes});
    if (states.slots > 0) states_.emplace(states);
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
    if (states_) states_->pool().clear();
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

bool Cache::canResume(const Pages& pages, std::int64_t position) const {
    return !states_ || states_->canResume(pages.states, pages.published, position);
}

void Cache::open(Pages& pages, std::int64_t promptTokens, bool isKept) const {
    pages.states.promptTokens = promptTokens;
    pages.states.takesSnapshots = isKept || sharesPrefixes_;
    pages.states.start.reset();
    pages.states.forks.clear();
}

void Cache::reserveDrafts(Pages& pages, std::int64_t tokens, std::int64_t drafts) {
    if (states_) states_->reserveDrafts(pages.states, tokens, drafts);
    grow(pages, tokens + drafts);
}

// States come first, since taking a page can evict a prefix, and with it the snapshot to start from.
void Cache::advance(Pages& pages, std::int64_t first, std::int64_t end) {
    if (states_) states_->advance(pages.states, pages.published, first, end);
    grow(pages, end);
}

void Cache::endPass() noexcept {
    if (states_) states_->pool().endPass();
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
    if (states_) states_->shrink(pages.states, tokens);
}

void Cache::slide(Pages& pages, std::int64_t position) {
    if (states_) states_->tidy(pages.states, position);
    if (groups_.size() == 1) return;
    auto& [sizes, pool] = groups_.back();
    auto& [inOrder, first] = pages.groups.back();
    for (; first <= position / cachePageTokens - sizes.pagesKept; ++first) {
        pool.release(std::exchange(inOrder[first], PageList::none));
    }
}

std::int64_t Cache::latestInPages(const Pages& pages, std::int64_t tokens) const {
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
    const auto hasLostKeys = [&](std::size_t g) { return pages.groups[g].first > groups_[g].firstSeenFrom(tokens); };
    return inAnyGroup(hasLostKeys) ? 0 : tokens;
}

std::int64_t Cache::rewind(Pages& pages, std::int64_t tokens) {
    const std::int64_t wanted = std::exchange(tokens, latestInPages(pages, tokens));
    if (states_) {
        for (std::int64_t before = -1; before != tokens;)
            before =
                std::exchange(tokens, latestInPages(pages, states_->latest(pages.states, pages.published, tokens)));
        StateCache::noteFork(pages.states, tokens, wanted);
    }
    shrink(pages, tokens);
    if (tokens % cachePageTokens == 0) return tokens;
    for (std::size_t g = 0; g < groups_.size(); ++g)
        noteLost(g, groups_[g].pool.unlabel(pages.groups[g].inOrder[tokens / cachePageTokens]));
    return tokens;
}

std::int64_t Cache::share(Pages& pages, std::span<const std::int32_t> text, std::int64_t tokens) {
    std::vector<PrefixId> known = index_.find(pages.scope, text);
    // Sliding layers need only the pages that the next row sees, but may have lost any.
    const Group& last = groups_.back();
    std::int64_t usable = 0;
    for (std::int64_t page = 0, firstPresent = 0; page < std::ssize(known); ++page) {
        if (!last.pool.find(known[page])) firstPresent = page + 1;
        const bool hasState = !states_ || states_->pool().find(known[page]);
        if (hasState && firstPresent <= last.firstSeenFrom((page + 1) * cachePageTokens)) usable = page + 1;
    }
    // Where an earlier text went another way, this one leaves a snapshot for the next that comes.
    if (states_ && !known.empty() && index_.goesOn(known.back()))
        StateCache::noteFork(pages.states, std::max(tokens, usable * cachePageTokens),
                             std::ssize(known) * cachePageTokens);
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
        if (states_) states_->publish(pages.states, pages.published);
    }
}

// Most texts that have this much in common part at once, so what lies behind is compared last.
void Cache::noteFork(Pages& pages, std::span<const std::int32_t> text, std::int64_t position,
                     std::span<const std::int32_t> otherText) {
    if (std::ssize(otherText) <= position) return;
    const std::int64_t common =
        std::ranges::mismatch(text.subspan(position), otherText.subspan(position)).in1 - text.begin();
    if (common >= roundUp(position + 1, cachePageTokens) &&
        std::ranges::equal(text.first(position), otherText.first(position)))
        StateCache::noteFork(pages.states, position, common);
}

void Cache::noteLost(std::size_t group, std::optional<PrefixId> prefix) {
    if (group != 0 || !prefix) return;
    index_.erase(*prefix);
    if (states_) states_->pool().unlabel(*prefix);
}

}  // namespace keel
