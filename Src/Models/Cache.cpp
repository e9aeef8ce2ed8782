module;

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "Compute/Arithmetic.h"

module Keel.Models;

import Keel.Operations;
import :Cache;

namespace keel {
namespace {

using PageList = std::vector<std::int32_t>;

std::int64_t pagesFor(std::int64_t tokens) {
    return ceilDiv(tokens, cachePageTokens);
}

/// The lowest is last, and so is taken first.
PageList numbered(std::int64_t first, std::int64_t count) {
    PageList pages(count);
    std::iota(pages.rbegin(), pages.rend(), static_cast<std::int32_t>(first));
    return pages;
}

void resizeFrom(PageList& pool, PageList& pages, std::int64_t count) {
    const auto move = [](PageList& from, PageList& to) {
        to.push_back(from.back());
        from.pop_back();
    };
    while (std::ssize(pages) < count) move(pool, pages);
    while (std::ssize(pages) > count) move(pages, pool);
}

}  // namespace

CacheSizes::CacheSizes(const DecoderSpec& decoder, const GeneratorOptions& options)
    : pagesPerSequence(pagesFor(options.context.value())), pages(pagesFor(options.cacheTokens.value())) {
    if (!decoder.window) return;
    // The keys before the latest, the page being written, and one more so that a short rewind is always cheap.
    const std::int64_t ring = pagesFor(*decoder.window - 1) + 2;
    const std::int64_t rings = std::max<std::int64_t>(options.sequences, ceilDiv(pages, pagesPerSequence));
    const std::int64_t spare = pagesFor(options.chunk.value());
    if (rings * ring + spare >= pages) return;
    window = *decoder.window;
    pagesPerRing = ring;
    ringPages = rings * ring;
    sparePages = spare;
}

Cache::Cache(const CacheSizes& sizes)
    : sizes_(sizes),
      free_(numbered(0, sizes.pages)),
      freeForRings_(numbered(0, sizes.ringPages)),
      spare_(numbered(sizes.ringPages, sizes.sparePages)) {}

bool Cache::hasRoom(const Pages& pages, std::int64_t tokens) const noexcept {
    return pagesFor(tokens) <= std::ssize(pages.inOrder) + std::ssize(free_) &&
           std::min(pagesFor(tokens), sizes_.pagesPerRing) <= std::ssize(pages.ring) + std::ssize(freeForRings_);
}

void Cache::resize(Pages& pages, std::int64_t tokens) {
    resizeFrom(free_, pages.inOrder, pagesFor(tokens));
    resizeFrom(freeForRings_, pages.ring, std::min(pagesFor(tokens), sizes_.pagesPerRing));
}

std::int64_t Cache::heldPages() const noexcept {
    return sizes_.pages - std::ssize(free_);
}

std::int64_t Cache::heldRingPages() const noexcept {
    return sizes_.ringPages - std::ssize(freeForRings_);
}

void Cache::noteWritten(Pages& pages, std::int64_t position) const noexcept {
    if (!sizes_.hasRings()) return;
    pages.firstInRing =
        std::max(pages.firstInRing, (position / cachePageTokens - sizes_.pagesPerRing + 1) * cachePageTokens);
}

std::int64_t Cache::rewind(Pages& pages, std::int64_t tokens) const noexcept {
    if (pages.firstInRing <= std::max<std::int64_t>(tokens - sizes_.window + 1, 0)) return tokens;
    pages.firstInRing = 0;
    return 0;
}

void Cache::fillTable(std::span<std::int32_t> row, const Pages& pages) {
    std::fill(std::ranges::copy(pages.inOrder, row.begin()).out, row.end(), pages.inOrder.back());
}

void Cache::fillRingTable(std::span<std::int32_t> row, const Pages& pages) const {
    for (std::int64_t page = 0; page < std::ssize(row); ++page) {
        row[page] = pages.ring[std::min(page % sizes_.pagesPerRing, std::ssize(pages.ring) - 1)];
    }
}

void Cache::fillRingTable(std::span<std::int32_t> row, Pages& pages, std::int64_t first, std::int64_t end) {
    fillRingTable(row, pages);
    auto spare = spare_.begin();
    for (std::int64_t page = std::max(pagesFor(first), sizes_.pagesPerRing); page < pagesFor(end); ++page, ++spare) {
        row[page] = *spare;
        std::swap(*spare, pages.ring[page % sizes_.pagesPerRing]);
    }
}

}  // namespace keel
